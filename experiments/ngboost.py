"""Duan et al. 2020, NGBoost: a Normal distribution per row on the UCI sets, by four updates."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxboost as jb
from experiments import datasets
from experiments.runs import Run, mean_and_spread, plot_points

SEEDS = "the standard splits, from RandomState(1); the last fifth of each training part validates"
# NLL, NLL with the ordinary gradient, and RMSE.
PUBLISHED = {
    "concrete": ("3.04 (0.17)", "3.94", "5.06 (0.61)"),
    "energy": ("0.60 (0.45)", "3.24", "0.46 (0.06)"),
    "kin8nm": ("-0.49 (0.02)", "-0.52", "0.16"),
    "naval": ("-5.34 (0.04)", "-3.46", "0.00"),
    "power": ("2.79 (0.11)", "3.79", "3.79 (0.18)"),
    "protein": ("2.81 (0.03)", "3.04", "4.33 (0.03)"),
    "wine": ("0.91 (0.06)", "0.93", "0.63 (0.04)"),
    "yacht": ("0.20 (0.26)", "3.29", "0.50 (0.20)"),
}


def fisher(pred, y):
    """For a mean and a log standard deviation. In closed form, it needs no draws."""
    return jnp.stack([jnp.exp(-2 * pred[1]), 2.0])


METHODS = {
    "natural": {"update": "natural", "curvature": fisher, "reg_lambda": 0},
    "gradient": {"update": "gradient", "line_search": "tree", "reg_lambda": 0},
    "auto": {},
    "full Hessian": {"curvature": "full"},
}


def score(data: jb.Dataset, method: str, split: int, most_rounds: int) -> list[float]:
    """Choose the rounds on a fifth of the training rows, refit on all, and give NLL and RMSE."""
    rng = np.random.RandomState(1)
    order = [rng.permutation(len(data)) for _ in range(split + 1)][-1]
    train, test = np.split(order, [round(0.9 * len(order))])
    inner, validation = np.split(train, [round(0.8 * len(train))])
    params = {"max_depth": 3, "learning_rate": 0.01, "verbose": False, **METHODS[method]}
    watching = {"eval_set": data.subset(validation), "early_stopping_rounds": 100}
    normal = jb.objectives.normal()
    best = jb.train(
        normal, data.subset(inner), n_estimators=most_rounds, **watching, **params
    ).best_iteration
    mean, scale = (
        jb.train(normal, data.subset(train), n_estimators=best + 1, **params)
        .predict(data.X[test])
        .T
    )
    y = data.y[test]
    return [-stats.norm.logpdf(y, mean, scale).mean(), np.sqrt(np.mean((mean - y) ** 2))]


def main(run: Run) -> None:
    rows, gaps = [], {}
    for name in ["yacht"] if run.quick else PUBLISHED:
        data = jb.Dataset(*datasets.labelled(f"uci_{name}")).with_max_bin(256)
        n_splits, rounds = (2, 20) if run.quick else (5 if name == "protein" else 20, 2000)
        jobs = [(data, method, split, rounds) for split in range(n_splits) for method in METHODS]
        scores = np.reshape(run.map(score, jobs, name), (n_splits, len(METHODS), 2))
        nll, published = dict(zip(METHODS, scores[..., 0].T, strict=True)), PUBLISHED[name]
        ours = {method: mean_and_spread(own, 2) for method, own in nll.items()}
        rows.append(
            {"Data": name, "Natural, paper": published[0], "Natural": ours["natural"]}
            | {"Gradient, paper": published[1], "Gradient": ours["gradient"], "auto": ours["auto"]}
            | {
                "Full Hessian": ours["full Hessian"],
                "RMSE, paper": published[2],
                "RMSE": mean_and_spread(scores[:, 0, 1], 2),
            }
        )
        gaps[name] = {method: own - float(published[0].split()[0]) for method, own in nll.items()}
    run.save_table(pd.DataFrame(rows))
    run.save_figure(plot_points(gaps, "test NLL minus NGBoost's published one"))
