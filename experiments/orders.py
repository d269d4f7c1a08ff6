"""Does second order help? Gradient, hybrid, Newton and auto, on real data and six losses."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxboost as jb
from experiments import datasets
from experiments.runs import Run

REGRESSION = {
    "squared": jb.objectives.squared_error(),
    "pseudo-Huber": jb.objectives.pseudo_huber(0.3),
    "Cauchy": jb.objectives.cauchy(0.3),
    "absolute": jb.objectives.absolute_error(),
}
CLASSIFICATION = {"logistic": jb.objectives.logistic(), "focal": jb.objectives.focal()}
REGRESSION_SETS = [
    f"uci_{name}" for name in ("yacht", "energy", "concrete", "wine", "kin8nm", "power")
]
CLASSIFICATION_SETS = ["ionosphere", "cancer", "spambase", "mammography"]
SEEDS = "split_seed=0"
TUNE = {"learning_rate": [0.03, 0.1, 0.3, 1, 3], "min_equivalent_samples": [1, 10, 100]}


def load(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels are put in units of their spread, so that one width suits every robust loss."""
    if name in CLASSIFICATION_SETS:
        return datasets.classes(name)
    X, y = datasets.labelled(name)
    return X, y / y.std()


def plot_ratios(found: dict[tuple[str, str], jb.Ablation]) -> plt.Figure:
    losses = list(dict.fromkeys(loss for loss, _ in found))
    columns = min(3, len(losses))
    figure, axes = plt.subplots(
        -(-len(losses) // columns), columns, figsize=(10, 6), layout="constrained", squeeze=False
    )
    for axis, loss in zip(axes.ravel(), losses, strict=False):
        tables = {name: own.table for (its, name), own in found.items() if its == loss}
        styles = {"hybrid": ("#E69F00", "s"), "newton": ("#009E73", "^"), "auto": ("#D55E00", "o")}
        for shift, (arm, (colour, marker)) in zip((-0.22, 0, 0.22), styles.items(), strict=True):
            gap, high = np.transpose(
                [
                    100
                    * own.loc[arm, ["difference", "high"]].astype(float)
                    / own["score"]["gradient"]
                    for own in tables.values()
                ]
            )
            places = np.arange(len(tables)) + shift
            axis.errorbar(gap, places, xerr=high - gap, fmt=marker, ms=4, color=colour, label=arm)
        axis.axvline(0, color="0.4", linewidth=0.8, zorder=0)
        axis.set_xscale("symlog", linthresh=10)
        axis.set_yticks(range(len(tables)), [name.removeprefix("uci_") for name in tables])
        axis.set(title=loss, ylim=(len(tables) - 0.5, -0.5))
        axis.set_xlim(max(min(axis.get_xlim()[0], -5), -150), max(axis.get_xlim()[1], 5))
        axis.xaxis.set_major_formatter(lambda x, _: f"{x / 1000:g}k" if x >= 1000 else f"{x:g}")
        axis.tick_params(axis="x", labelsize=8)
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axis.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.supxlabel("Test loss above gradient boosting's, % (95% interval)", fontsize="medium")
    return figure


def main(run: Run) -> None:
    cases = [
        *itertools.product(REGRESSION, REGRESSION_SETS),
        *itertools.product(CLASSIFICATION, CLASSIFICATION_SETS),
    ]
    found, rows = {}, []
    for loss, name in run.each(cases[:1] if run.quick else cases):
        ablation = found[loss, name] = jb.ablate(
            (REGRESSION | CLASSIFICATION)[loss],
            *load(name),
            tune={"learning_rate": [0.3]} if run.quick else TUNE,
            max_depth=4,
            results=run.results,
            verbose=False,
        )
        run.save_figure(ablation.plot(), f"{loss}-{name}")
        run.log(f"## {loss}, {name}\n\n{ablation.to_markdown()}")
        cells = {arm: marked(own) for arm, own in ablation.table.iterrows()}
        rows.append({"Loss": loss, "Data": name.removeprefix("uci_")} | cells)
    run.save_table(pd.DataFrame(rows))
    run.save_figure(plot_ratios(found))


def marked(arm: pd.Series) -> str:
    """Arrows are for intervals that leave out 0, and daggers for a best value at an edge."""
    if np.isnan(arm["score"]):
        return "diverged"
    arrow = " ↓" if arm["high"] < 0 else " ↑" if arm["low"] > 0 else ""
    is_limited = "at its" in arm["notes"] or "reached" in arm["notes"]
    return f"{arm['score']:#.3g}{arrow}{' †' * is_limited}"
