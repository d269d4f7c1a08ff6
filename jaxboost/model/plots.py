"""Figures of a model."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxboost.data.schema import Schema
from jaxboost.model.contents import History
from jaxboost.model.describe import question
from jaxboost.model.figures import as_text, panels, styles, tidy

_MOST_DRAWN_LEAVES = 128


def plot_history(history: History, best_iteration: int | None) -> Figure:
    sets = {name: own for name, own in history.items() if name != "update"}
    metrics = list(dict.fromkeys(metric for own in sets.values() for metric in own))
    if not metrics:
        raise ValueError("the model has no history")
    axes = panels(len(metrics), 3.6)
    for axis, metric in zip(axes, metrics, strict=True):
        lines, names = [], []
        for (name, own), style in zip(sets.items(), styles(), strict=False):
            if metric in own:
                lines += axis.plot(own[metric], **style)
                names.append(as_text(name))
        if best_iteration is not None:
            axis.axvline(best_iteration, color="0.5", linewidth=0.8)
        axis.legend(lines, names, frameon=False, fontsize="small")
        tidy(axis, "round", metric)
    return axes[0].figure


def plot_importance(importance: np.ndarray, schema: Schema, kind: str, top: int) -> Figure:
    order = np.argsort(-importance, kind="stable")[:top]
    (axis,) = panels(1, 5.5, 0.8 + 0.22 * len(order))
    axis.barh(range(len(order)), importance[order], color=next(styles())["color"])
    axis.set_yticks(range(len(order)), [as_text(schema.name(index)) for index in order])
    axis.set_ylim(len(order) - 0.4, -0.6)
    tidy(axis, kind.replace("_", " "))
    return axis.figure


def _lay_out(rows: Sequence[Any], max_depth: int) -> dict[int, tuple[float, int]]:
    """Each drawn node's height and depth. The ends are evenly spaced."""
    places: dict[int, tuple[float, int]] = {}
    ends: list[int] = []

    def place(node: int, depth: int) -> float:
        if "value" in rows[node] or depth == max_depth:
            height = float(len(ends))
            ends.append(node)
            if len(ends) > _MOST_DRAWN_LEAVES:
                raise ValueError(f"that is over {_MOST_DRAWN_LEAVES} leaves; lower max_depth")
        else:
            height = sum(place(rows[node][key], depth + 1) for key in ("yes", "no")) / 2
        places[node] = height, depth
        return height

    place(0, 0)
    return places


def plot_tree(rows: Sequence[Any], max_depth: int) -> Figure:
    places = _lay_out(rows, max_depth)
    height, width = np.max(list(places.values()), axis=0) + 1
    (axis,) = panels(1, 2.3 * width, 0.3 + 0.5 * height)
    for node, (y, x) in places.items():
        row, is_leaf = rows[node], "value" in rows[node]
        if is_leaf:
            text = np.array2string(np.asarray(row["value"]), precision=4, threshold=4, edgeitems=2)
        else:
            text = textwrap.fill(question(row, 2), 26, max_lines=3) + " …" * (x == max_depth)
        box = {"boxstyle": "round", "fc": "#FCF0D8" if is_leaf else "#E3F0F9", "ec": "0.6"}
        axis.text(x, y, as_text(text), ha="center", va="center", fontsize=8, bbox=box)
        for key in () if is_leaf or x == max_depth else ("yes", "no"):
            below, label = places[row[key]][0], key + ", missing" * (row[key] == row["missing"])
            axis.plot([x, x, x + 1], [y, below, below], color="0.6", linewidth=0.8, zorder=0)
            where = {"va": "bottom" if key == "yes" else "top", "fontsize": 7, "color": "0.3"}
            axis.text(x + 0.03, below + (0.04 if key == "no" else 0), label, **where)
    axis.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.4, -0.6))
    axis.axis("off")
    return axis.figure
