"""Friedman 2001: random target functions; shrinkage, robust losses, TreeBoost and LogitBoost."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxboost as jb
from experiments.runs import Run, mean_and_error, plot_points

SEEDS = "target t is drawn from default_rng(t)"
TRAIN, VALIDATION, TEST = slice(5000), slice(5000, 7500), slice(7500, 12_500)
TREES = {"grow_policy": "lossguide", "max_leaves": 11, "reg_lambda": 0, "min_child_weight": 0}


def random_target(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Ten normal inputs, and a sum of twenty Gaussian bumps in a few of them each."""
    X, total = rng.normal(size=(TEST.stop, 10)), np.zeros(TEST.stop)
    for _ in range(20):
        size = min(int(1.5 + rng.exponential(2)), 10)
        rotation = stats.ortho_group.rvs(size, random_state=rng) if size > 1 else np.eye(1)
        z = X[:, rng.permutation(10)[:size]] - rng.normal(size=size)
        total += rng.uniform(-1, 1) * np.exp(
            -(((z @ rotation) * rng.uniform(0.1, 2, size)) ** 2).sum(1) / 2
        )
    return X, total


def huber(pred, y, params):
    size, delta = jnp.abs(pred - y), params["delta"]
    return jnp.where(size < delta, size**2 / 2, delta * (size - delta / 2))


def ninth_decile(params, pred, y):
    return {"delta": jnp.quantile(jnp.abs(pred - y), 0.9)}


SEARCHED = {"update": "gradient", "line_search": "leaf", "early_stopping_metric": "mae"}
LOSSES = {
    "least squares": (jb.objectives.squared_error(), {"update": "gradient"}),
    "Huber": (jb.Objective(huber, params={"delta": 1.0}, params_update=ninth_decile), SEARCHED),
    "absolute": (jb.objectives.absolute_error(), SEARCHED),
}


def one_against_rest(pred, y):
    return jnp.exp(jnp.where(jnp.arange(5) == y, -pred, pred)).sum()


def half_log_odds(leaves):
    positive, negative = leaves.curvature - leaves.gradient, leaves.curvature + leaves.gradient
    return jnp.log((positive + 1e-3 * leaves.curvature) / (negative + 1e-3 * leaves.curvature)) / 2


# His steps for five classes are 4/5 of Newton's.
CLASSIFIERS = {
    "LogitBoost": (jb.objectives.softmax(5), {"update": "newton", "learning_rate": 0.08}),
    "TreeBoost": (jb.objectives.softmax(5), {"update": "hybrid", "learning_rate": 0.08}),
    "AdaBoost.MH": (
        jb.Objective(one_against_rest, n_outputs=5, inverse_link=jnp.argmax),
        {"update": "newton", "leaf_solver": half_log_odds},
    ),
}
# Wins in 100 targets, and mean excess over the best.
PUBLISHED = {
    "normal noise": {"least squares": (73, 0.2), "Huber": (27, 0.9), "absolute": (0, 7.4)},
    "slash noise": {"least squares": (0, 364.6), "Huber": (68, 1.0), "absolute": (32, 4.1)},
    "five classes": {"LogitBoost": ("", 0.5), "TreeBoost": ("", 2.3), "AdaBoost.MH": ("", 3.9)},
}
RATES = {1.0: "0.48", 0.5: "", 0.25: "0.34", 0.125: "0.32", 0.06: "0.32", 0.03: "0.32"}


def margins(objective, X: np.ndarray, y: np.ndarray, rounds: int, **params) -> np.ndarray:
    watching = {
        "eval_set": (X[VALIDATION], y[VALIDATION]),
        "early_stopping_rounds": 100,
        "metrics": [],
    }
    model = jb.train(
        objective,
        X[TRAIN],
        y[TRAIN],
        n_estimators=rounds,
        verbose=False,
        **watching,
        **TREES,
        **params,
    )
    return model.predict(X[TEST], output_margin=True)


def errors(study: str, target: int, rounds: int) -> list[float]:
    rng = np.random.default_rng(target)
    X, truth = random_target(rng)
    if study == "five classes":
        y = np.digitize(truth, np.quantile(truth, [0.2, 0.4, 0.6, 0.8]))
        found = (
            margins(own, X, y, rounds, early_stopping_metric="error", **params)
            for own, params in CLASSIFIERS.values()
        )
        return [np.mean(own.argmax(axis=1) != y[TEST]) for own in found]
    noise = rng.normal(size=len(X)) / (rng.uniform(size=len(X)) if study == "slash noise" else 1)
    signal = np.abs(truth - np.median(truth)).mean()
    y = truth + noise * signal / np.abs(noise).mean()
    by_rate = [
        (LOSSES["least squares"][0], {"update": "gradient", "learning_rate": own}) for own in RATES
    ]
    methods = by_rate if study == "shrinkage" else LOSSES.values()
    return [
        np.abs(margins(own, X, y, rounds, **params) - truth[TEST]).mean() / signal
        for own, params in methods
    ]


def main(run: Run) -> None:
    rows, excesses, rounds = [], {}, 5 if run.quick else 2000
    n_targets = 2 if run.quick else run.repetitions(100)
    for study, published in PUBLISHED.items():
        found = np.array(run.map(errors, [(study, own, rounds) for own in range(n_targets)], study))
        excess = 100 * (found / found.min(axis=1, keepdims=True) - 1)
        excesses[study] = dict(zip(published, excess.T, strict=True))
        for method, (wins, mean) in published.items():
            own = excesses[study][method]
            row = {
                "Study": study,
                "Method": method,
                "Wins, %: paper": wins,
                "ours": f"{100 * np.mean(own == 0):.0f}",
            }
            rows.append(
                row
                | {
                    "Excess, %: paper": mean,
                    f"ours, on {n_targets} targets": mean_and_error(own, 1),
                }
            )
    run.save_table(pd.DataFrame(rows))
    run.save_figure(plot_points(excesses, "error above the best method's, %"))
    found = np.array(
        run.map(
            errors, [("shrinkage", own, rounds) for own in range(min(n_targets, 10))], "shrinkage"
        )
    )
    ours = [mean_and_error(own, 2) for own in found.T]
    run.save_table(
        pd.DataFrame({"Rate": list(RATES), "A, paper": list(RATES.values()), "A, ours": ours}),
        "shrinkage",
    )
