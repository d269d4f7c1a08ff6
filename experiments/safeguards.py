"""Which safeguard wins on non-convex losses, under outliers and label noise?"""

import jax
import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

import jaxboost as jb
from experiments import datasets
from experiments.orders import marked
from experiments.runs import Run, plot_points

SEEDS = "noise and folds are from seed 0"
TUNE = {"learning_rate": [0.01, 0.03, 0.1, 0.3], "min_equivalent_samples": [3, 30]}


def sigmoid_loss(pred, y):
    return jax.nn.sigmoid((1 - 2 * y) * pred)


def savage(pred, y):
    return sigmoid_loss(pred, y) ** 2


LOSSES = {
    "Cauchy": jb.objectives.cauchy(0.3),
    "Tukey": jb.objectives.tukey(2.0),
    "sigmoid": jb.Objective(sigmoid_loss, inverse_link=jax.nn.sigmoid),
    "Savage": jb.Objective(savage, inverse_link=jax.nn.sigmoid),
}
CASES = [(loss, name) for name in ("uci_concrete", "uci_wine") for loss in ("Cauchy", "Tukey")]
CASES += [(loss, "spambase") for loss in ("sigmoid", "Savage")]


def compare(run: Run, loss: str, name: str, share: float) -> jb.Ablation:
    """Training and validation labels are spoilt, and test labels are clean."""
    (X, y), rng, is_binary = datasets.labelled(name), np.random.default_rng(0), name == "spambase"
    y = y if is_binary else y / y.std()
    spoilt = np.where(
        rng.random(len(y)) < share, 1 - y if is_binary else y + rng.uniform(3, 20, len(y)), y
    )
    # The clean rows are a second copy of the table.
    cv = [(train, test + len(y)) for train, test in KFold(5, shuffle=True, random_state=0).split(X)]
    return jb.ablate(
        LOSSES[loss],
        np.vstack([X, X]),
        np.concatenate([spoilt, y]),
        arms="safeguards",
        baseline="auto",
        tune={"learning_rate": [0.3]} if run.quick else TUNE,
        cv=cv,
        metric="error" if is_binary else "mae",
        n_estimators=10 if run.quick else 1000,
        max_depth=4,
        results=run.results,
        verbose=False,
    )


def main(run: Run) -> None:
    cases, rows, ratios = [(*case, share) for case in CASES for share in (0.0, 0.25)], [], {}
    for loss, name, share in run.each(cases[1:2] if run.quick else cases):
        found, label = (
            compare(run, loss, name, share),
            f"{loss}, {name.removeprefix('uci_')}, {share:.0%}",
        )
        run.log(f"## {label}\n\n{found.to_markdown()}")
        rows.append(
            {"Loss, data, spoilt labels": label}
            | {arm: marked(own) for arm, own in found.table.iterrows()}
        )
        scores = found.runs.pivot(index="fold", columns="arm", values="score")
        ratios[label] = {
            arm: 100 * (scores[arm] / scores["auto"] - 1) for arm in scores if arm != "auto"
        }
    run.save_table(pd.DataFrame(rows))
    run.save_figure(plot_points(ratios, "test error above auto's, %"))
