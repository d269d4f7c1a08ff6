"""The Elements of Statistical Learning, chapter 10: equation 10.2, spam and California."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxboost as jb
from experiments import datasets
from experiments.friedman import LOSSES, TREES
from experiments.runs import Run, mean_and_error

SEEDS = "repetition r draws from default_rng(r); folds from split_seed=0"
ADABOOST = {
    "update": lambda g, h: (g / h.mean(), h / h.mean()),
    "leaf_solver": lambda leaves: -jnp.sign(leaves.gradient),
    "line_search": "tree",
    "learning_rate": 1,
    "base_score": 0,
    "reg_lambda": 0,
    "min_child_weight": 0,
}


def fewer_mistakes(left, right):
    """A stump's weighted error falls as its leaves' votes grow more lopsided."""
    return jnp.abs(left.gradient) + jnp.abs(right.gradient)


def adaboost_errors(repetition: int, rounds: int) -> list[float]:
    X = np.random.default_rng(repetition).normal(size=(12_000, 10))
    y = (X**2).sum(axis=1) > 9.34
    stumps = {"max_depth": 1, "n_estimators": rounds, "verbose": False}
    curves = []
    real_valued = ADABOOST | {"leaf_solver": None, "line_search": None}
    for params in (ADABOOST, ADABOOST | {"split_criterion": fewer_mistakes}, real_valued):
        model = jb.train(
            jb.objectives.exponential(),
            X[:2000],
            y[:2000],
            **stumps,
            **params,
        )
        curves.append(
            [
                np.mean((own > 0) != y[2000:])
                for own in model.staged_predict(X[2000:], output_margin=True)
            ]
        )
    return curves


def spam_mistakes(n_leaves: int | None, rounds: int) -> list[bool]:
    """For boosted trees with so many leaves, or else a pruned CART."""
    table = datasets.frame("spambase")
    X, y, is_test = (
        datasets.features(table, "target"),
        table["target"].to_numpy(),
        (table["split"] == "test").to_numpy(),
    )
    if n_leaves is None:
        return (
            jb.cart(X[~is_test], y[~is_test], criterion="gini", cv=10).predict(X[is_test])
            != y[is_test]
        )
    data, params = (
        jb.Dataset(X[~is_test], y[~is_test]),
        {**TREES, "max_leaves": n_leaves, "update": "hybrid"},
    )
    params |= {"learning_rate": 0.05, "min_child_samples": 10, "verbose": False}
    tuned = jb.sweep(
        "binary:logistic", data, n_estimators=rounds, early_stopping_rounds=200, **params
    )
    model = jb.train(
        "binary:logistic", data, n_estimators=round(tuned.table["n_rounds"].mean()), **params
    )
    return (model.predict(X[is_test]) > 0.5) != y[is_test]


def california_scores(repetition: int, rounds: int) -> list[float]:
    """The mean absolute error and R²."""
    table = datasets.frame("california")
    y, households = table.pop("target").to_numpy() / 1e5, table.pop("households")
    X = table.assign(occupancy=table["population"] / households)
    X[["totalRooms", "totalBedrooms"]] = X[["totalRooms", "totalBedrooms"]].div(households, axis=0)
    test, train = np.split(np.random.default_rng(repetition).permutation(len(y)), [len(y) // 5])
    params = {
        **TREES,
        "max_leaves": 6,
        "update": "gradient",
        "line_search": "leaf",
        "verbose": False,
    }
    misses = (
        jb.train(
            LOSSES["Huber"][0], X.iloc[train], y[train], n_estimators=rounds, **params
        ).predict(X.iloc[test])
        - y[test]
    )
    return [np.abs(misses).mean(), 1 - np.mean(misses**2) / y[test].var()]


def main(run: Run) -> None:
    count, scale = (2, 0.01) if run.quick else (10, 1)
    curves = 100 * np.array(
        run.map(adaboost_errors, [(own, int(400 * scale)) for own in range(count)], "10.2")
    )
    spam = [100 * np.array(run.once(spam_mistakes, own, int(5000 * scale))) for own in (5, 2, None)]
    houses = np.array(
        run.map(
            california_scores,
            [(own, int(800 * scale)) for own in range(min(count, 5))],
            "California",
        )
    )
    rows = [
        ("10.2: one stump, error in %", 45.8, mean_and_error(curves[:, 0, 0], 1)),
        ("10.2: AdaBoost, stumps by Gini index", 5.8, mean_and_error(curves[:, 0, -1], 1)),
        ("10.2: AdaBoost, stumps by weighted error", 5.8, mean_and_error(curves[:, 1, -1], 1)),
        ("10.2: the same loss, with real-valued leaves", 5.8, mean_and_error(curves[:, 2, -1], 1)),
        ("Spam: five leaves, error in %", 4.5, mean_and_error(spam[0], 1)),
        ("Spam: stumps", 4.7, mean_and_error(spam[1], 1)),
        ("Spam: pruned CART", 8.7, mean_and_error(spam[2], 1)),
        ("California: mean absolute error", 0.31, mean_and_error(houses[:, 0], 3)),
        ("California: R²", 0.84, mean_and_error(houses[:, 1], 3)),
    ]
    run.save_table(pd.DataFrame(rows, columns=["Figure", "Book", "Ours"]))
    figure, axis = plt.subplots(figsize=(5, 3.2), layout="constrained")
    axis.plot(
        1 + np.arange(curves.shape[2]),
        curves.mean(axis=0).T,
        label=["votes, by Gini index", "votes, by weighted error", "real-valued"],
    )
    axis.set(xlabel="rounds", ylabel="test error, %", ylim=(0, 50))
    axis.legend(title="Stumps", frameon=False)
    run.save_figure(figure)
