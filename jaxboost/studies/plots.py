"""Figures of sweeps and ablations. Importing this imports matplotlib."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from pandas import DataFrame

from jaxboost.model.figures import as_text, panels, styles, tidy
from jaxboost.studies.ablation import Ablation

_CURVE_POINTS = 200


def plot_sweep(summary: DataFrame, names: Sequence[str], metric: str, sign: int) -> Figure:
    """Draw the scores against each parameter that varies, with a line through the best."""
    varied = [name for name in names if summary[name].nunique(dropna=False) > 1]
    if not varied:
        raise ValueError("the grid varies nothing, so there is nothing to plot")
    axes = panels(len(varied), 2.6, sharey=True)
    style = next(styles())
    for axis, name in zip(axes, varied, strict=True):
        in_order = summary.sort_index()
        places, values = in_order[name].factorize(use_na_sentinel=False)
        best = sign * (sign * in_order["score"]).groupby(places).min()
        axis.plot(places, in_order["score"], ".", color="0.65", label="a setting")
        axis.plot(best.index, best, marker="o", label="the best", **style)
        axis.set_xticks(range(len(values)), list(map(as_text, values)))
        axis.margins(x=0.12)
        tidy(axis, name, f"mean test {metric}" if axis is axes[0] else "")
    axes[0].legend(frameon=False, fontsize="small")
    return axes[0].figure


def _mean_curve(
    curves: DataFrame, x: str
) -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Average the runs' scores along the column `x`. A run that has stopped keeps its last."""
    runs = [run for _, run in curves.groupby(["fold", "seed"])]
    places = np.geomspace(max(run[x].min() for run in runs), curves[x].max(), _CURVE_POINTS)
    scores = [np.interp(np.log(places), np.log(run[x]), run["score"]) for run in runs]
    return places, np.mean(scores, axis=0)


def _plot_differences(axis: Axes, ablation: Ablation) -> None:
    """Draw each arm's difference from the baseline, with its interval and a tick for each fold."""
    table = ablation.table
    for place, ((arm, row), style) in enumerate(zip(table.iterrows(), styles(), strict=False)):
        if np.isnan(row["score"]):
            across = axis.get_yaxis_transform()  # in which x runs from 0 to 1
            axis.text(
                0.5,
                place,
                "diverged",
                color=style["color"],
                transform=across,
                va="center",
                ha="center",
            )
            continue
        by_fold = ablation.runs.groupby(["arm", "fold"])["score"].mean()
        if arm != ablation.baseline and np.isfinite(row["difference"]):
            gaps = by_fold[arm] - by_fold[ablation.baseline]
            axis.plot(gaps, np.full(len(gaps), place + 0.2), "|", color="0.55", markersize=5)
        axis.plot([row["low"], row["high"]], [place, place], color=style["color"], linewidth=2)
        axis.plot(row["difference"], place, "o", color=style["color"])
    axis.axvline(0, color="0.4", linewidth=0.8, zorder=0)
    axis.set_yticks(range(len(table)), list(map(as_text, table.index)))
    axis.set_ylim(len(table) - 0.4, -0.5)
    axis.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
    tidy(axis, f"{ablation.metric} minus {ablation.baseline}'s, {100 * ablation.confidence:g}% CI")


def plot_ablation(ablation: Ablation, axes: Sequence[Axes] | None) -> Figure:
    """Draw the differences, and the test score against rounds and against seconds."""
    differences, *others = panels(3) if axes is None else axes
    _plot_differences(differences, ablation)
    for axis, x in zip(others, ("round", "seconds"), strict=True):
        lines: list[Line2D] = []
        arms = []
        for arm, style in zip(ablation.table.index, styles(), strict=False):
            curves = ablation.curves[ablation.curves["arm"] == arm]
            if len(curves):
                lines += axis.plot(*_mean_curve(curves, x), linewidth=1.8, **style)
                arms.append(as_text(arm))
        axis.set_xscale("log")
        axis.tick_params(axis="x", which="minor", labelbottom=False)
        tidy(axis, "rounds" if x == "round" else x, f"test {ablation.metric}")
    others[0].legend(lines, arms, frameon=False, fontsize="small")
    return cast(Figure, differences.figure)
