"""Figures of sweeps and ablations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxboost.model.figures import as_text, panels, styles, tidy

_CURVE_POINTS = 200


def plot_sweep(summary: Any, names: Sequence[str], metric: str, sign: int) -> Figure:
    varied = [name for name in names if summary[name].nunique(dropna=False) > 1]
    if not varied:
        raise ValueError("the grid varies nothing, so there is nothing to plot")
    axes, style = panels(len(varied), 2.6, sharey=True), next(styles())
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


def _mean_curve(curves: Any, x: str) -> tuple[np.ndarray, np.ndarray]:
    """A run that has stopped keeps its last score."""
    runs = [run for _, run in curves.groupby(["fold", "seed"])]
    places = np.geomspace(max(run[x].min() for run in runs), curves[x].max(), _CURVE_POINTS)
    scores = [np.interp(np.log(places), np.log(run[x]), run["score"]) for run in runs]
    return places, np.mean(scores, axis=0)


def _plot_differences(axis: Any, ablation: Any) -> None:
    table = ablation.table
    for place, ((arm, own), style) in enumerate(zip(table.iterrows(), styles(), strict=False)):
        if np.isnan(own["score"]):
            where = {"transform": axis.get_yaxis_transform(), "va": "center", "ha": "center"}
            axis.text(0.5, place, "diverged", color=style["color"], **where)
            continue
        by_fold = ablation.runs.groupby(["arm", "fold"])["score"].mean()
        if arm != ablation.baseline and np.isfinite(own["difference"]):
            gaps = by_fold[arm] - by_fold[ablation.baseline]
            axis.plot(gaps, np.full(len(gaps), place + 0.2), "|", color="0.55", markersize=5)
        axis.plot([own["low"], own["high"]], [place, place], color=style["color"], linewidth=2)
        axis.plot(own["difference"], place, "o", color=style["color"])
    axis.axvline(0, color="0.4", linewidth=0.8, zorder=0)
    axis.set_yticks(range(len(table)), list(map(as_text, table.index)))
    axis.set_ylim(len(table) - 0.4, -0.5)
    axis.locator_params(axis="x", nbins=3, steps=[1, 2, 5, 10])
    tidy(axis, f"{ablation.metric} minus {ablation.baseline}'s, {100 * ablation.confidence:g}% CI")


def plot_ablation(ablation: Any, axes: Any) -> Figure:
    differences, *others = panels(3) if axes is None else axes
    _plot_differences(differences, ablation)
    for axis, x in zip(others, ("round", "seconds"), strict=True):
        lines, arms = [], []
        for arm, style in zip(ablation.table.index, styles(), strict=False):
            if len(own := ablation.curves[ablation.curves["arm"] == arm]):
                lines += axis.plot(*_mean_curve(own, x), linewidth=1.8, **style)
                arms.append(as_text(arm))
        axis.set_xscale("log")
        axis.tick_params(axis="x", which="minor", labelbottom=False)
        tidy(axis, "rounds" if x == "round" else x, f"test {ablation.metric}")
    others[0].legend(lines, arms, frameon=False, fontsize="small")
    return differences.figure
