"""Sigrist 2018: gradient, hybrid and Newton boosting. His small run, and then real sets."""

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

import jaxboost as jb
from experiments import datasets
from experiments.runs import Run, mean_and_spread, plot_points

SEEDS = "repetition r shuffles under RandomState(200 + 10 r)"
ARMS = ("gradient", "hybrid", "newton")
TUNE = {"learning_rate": [1, 0.1, 0.01, 0.001], "min_equivalent_samples": [1, 5, 25, 100]}
PUBLISHED = {
    "optdigits, small": ("0.0784 (0.0067)", "0.0668 (0.0119)", "0.0608 (0.0135)"),
    "simulated, small": ("0.1100 (0.0241)", "0.0964 (0.0264)", "0.0872 (0.0279)"),
}
REPETITIONS = {
    "ionosphere": 100,
    "sonar": 100,
    "glass": 100,
    "cancer": 100,
    "optdigits": 20,
    "satimage": 20,
    "adult": 10,
    "letter": 10,
}


def load(name: str, rng: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    if name == "simulated":
        return make_classification(1500, 10, n_informative=10, n_redundant=0, random_state=rng)
    table = datasets.frame(name).drop(columns="split", errors="ignore")
    y = np.unique(table.pop("target"), return_inverse=True)[1]
    X = pd.get_dummies(table).to_numpy(np.float32)
    is_whole = ~np.isnan(X).any(axis=1)
    return X[is_whole], y[is_whole]


def errors_of(run: Run, case: str, repetition: int) -> list[float]:
    """Each arm's, with its rate, leaf minimum and rounds chosen by the validation error."""
    name, _, is_small = case.partition(", ")
    rng, rounds = np.random.RandomState(200 + 10 * repetition), 10 if run.quick else 1000
    X, y = load(name, rng)
    parts = np.array_split(rng.permutation(len(y))[: 1500 if is_small else 60_000], 3)
    n_classes = y.max() + 1
    found = jb.sweep(
        jb.objectives.logistic() if n_classes == 2 else jb.objectives.softmax(n_classes),
        X,
        y,
        grid=[
            {"update": arm, **TUNE} | ({} if arm == "gradient" else {"hessian_floor": 1e-20})
            for arm in ARMS
        ],
        cv=[parts],
        metric="error",
        early_stopping_metric="error",
        n_estimators=rounds,
        early_stopping_rounds=rounds,
        max_depth=5,
        reg_lambda=0,
        verbose=False,
    ).table
    return found.loc[found.groupby("update")["validation_score"].idxmin(), "score"].tolist()


def main(run: Run) -> None:
    cases = dict.fromkeys(PUBLISHED, 5) | {
        name: run.repetitions(count) for name, count in REPETITIONS.items()
    }
    rows, errors = [], {}
    for case, count in ({"simulated, small": 2} if run.quick else cases).items():
        with run.part("small run" if case in PUBLISHED else "real sets"):
            errors[case] = np.array(
                [run.once(errors_of, run, case, own) for own in run.each(range(count), case)]
            )
        ours = {arm: mean_and_spread(own, 4) for arm, own in zip(ARMS, errors[case].T, strict=True)}
        rows.append({"Data": case, "Repetitions": count, "From": "ours"} | ours)
        if case in PUBLISHED:
            rows.append(
                {"Data": "", "Repetitions": 5, "From": "Sigrist"}
                | dict(zip(ARMS, PUBLISHED[case], strict=True))
            )
    run.save_table(pd.DataFrame(rows))
    gaps = {
        case: dict(zip(ARMS[1:], (own[:, 1:] - own[:, :1]).T, strict=True))
        for case, own in errors.items()
    }
    run.save_figure(plot_points(gaps, "test error minus gradient boosting's"))
