"""Figures of a model."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from jaxboost.data.schema import Schema
from jaxboost.model.contents import History
from jaxboost.model.describe import NodeRow, question
from jaxboost.model.figures import Panel, as_text, panels, styles, tidy

_MAX_DRAWN_LEAVES = 128


def plot_history(history: History, best_iteration: int | None) -> Figure:
    """Draw a panel for each metric, with a line for each data set."""
    sets = {name: curves for name, curves in history.items() if name != "update"}
    metrics = list(dict.fromkeys(metric for curves in sets.values() for metric in curves))
    if not metrics:
        raise ValueError("the model has no history")
    axes = panels(len(metrics), 3.6)
    for axis, metric in zip(axes, metrics, strict=True):
        lines = []
        names = []
        for (name, curves), style in zip(sets.items(), styles(), strict=False):
            if metric in curves:
                lines += axis.plot(curves[metric], **style)
                names.append(as_text(name))
        if best_iteration is not None:
            axis.axvline(best_iteration, color="0.5", linewidth=0.8)
        axis.legend(lines, names, frameon=False, fontsize="small")
        tidy(axis, "round", metric)
    return axes[0].figure


def plot_importance(
    importance: Float[np.ndarray, " features"], schema: Schema, kind: str, top: int
) -> Figure:
    """Draw a bar for each of the most important features, the greatest at the top."""
    order = np.argsort(-importance, kind="stable")[:top]
    (axis,) = panels(1, 5.5, 0.8 + 0.22 * len(order))
    axis.barh(range(len(order)), importance[order], color=next(styles())["color"])
    axis.set_yticks(range(len(order)), [as_text(schema.name(index)) for index in order])
    axis.set_ylim(len(order) - 0.4, -0.6)
    tidy(axis, kind.replace("_", " "))
    return axis.figure


class _Point(NamedTuple):
    """Where a node is drawn. The root is on the left, and y runs downwards."""

    x: int  # its depth
    y: float


def _lay_out(rows: Sequence[NodeRow], max_depth: int) -> dict[int, _Point]:
    """Place the nodes that are drawn: the last ones evenly, and others between their children."""
    points: dict[int, _Point] = {}
    n_ends = 0

    def place(node: int, depth: int) -> float:
        nonlocal n_ends
        if "value" in rows[node] or depth == max_depth:
            y = float(n_ends)
            n_ends += 1
            if n_ends > _MAX_DRAWN_LEAVES:
                raise ValueError(f"that is over {_MAX_DRAWN_LEAVES} leaves; lower max_depth")
        else:
            y = sum(place(rows[node][answer], depth + 1) for answer in ("yes", "no")) / 2
        points[node] = _Point(x=depth, y=y)
        return y

    place(0, 0)
    return points


def _draw_node(axis: Panel, row: NodeRow, point: _Point, is_deepest: bool) -> None:
    """Draw a box with a leaf's value, or with a split's question."""
    if "value" in row:
        text = np.array2string(np.asarray(row["value"]), precision=4, threshold=4, edgeitems=2)
        colour = "#FCF0D8"
    else:
        text = textwrap.fill(question(row, max_categories=2), 26, max_lines=3)
        text += " …" if is_deepest else ""
        colour = "#E3F0F9"
    box = {"boxstyle": "round", "fc": colour, "ec": "0.6"}
    axis.text(point.x, point.y, as_text(text), ha="center", va="center", fontsize=8, bbox=box)


def _draw_branch(axis: Panel, row: NodeRow, answer: str, parent: _Point, child: _Point) -> None:
    """Draw and label the line from a split to its child for "yes" or for "no"."""
    xs = [parent.x, parent.x, child.x]
    ys = [parent.y, child.y, child.y]
    axis.plot(xs, ys, color="0.6", linewidth=0.8, zorder=0)
    label = f"{answer}, missing" if row[answer] == row["missing"] else answer
    alignment = "bottom" if answer == "yes" else "top"
    y = child.y if answer == "yes" else child.y + 0.04
    axis.text(parent.x + 0.03, y, label, va=alignment, fontsize=7, color="0.3")


def plot_tree(rows: Sequence[NodeRow], max_depth: int) -> Figure:
    """Draw one tree from left to right, down to some depth."""
    points = _lay_out(rows, max_depth)
    width = max(point.x for point in points.values()) + 1
    height = max(point.y for point in points.values()) + 1
    (axis,) = panels(1, 2.3 * width, 0.3 + 0.5 * height)
    for node, point in points.items():
        row = rows[node]
        is_deepest = point.x == max_depth
        _draw_node(axis, row, point, is_deepest)
        if "value" not in row and not is_deepest:
            for answer in ("yes", "no"):
                _draw_branch(axis, row, answer, point, points[row[answer]])
    axis.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.4, -0.6))
    axis.axis("off")
    return axis.figure
