"""First- against second-order boosting of a non-convex loss, on data that scikit-learn bundles.

A fifth of the diabetes labels used for fitting are replaced by wild ones. Each method's rate and
number of rounds are chosen on validation rows, and it is scored on clean test rows.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxboost as jb
from experiments.tables import print_header, print_row


def cauchy(pred, y):
    """Concave for residuals above 50, where a raw Newton step would go uphill."""
    return 1250 * jnp.log1p(((pred - y) / 50) ** 2)


METHODS = {
    "gradient (first order)": (cauchy, "gradient"),
    "hybrid (first-order splits)": (cauchy, "hybrid"),
    "newton (second order)": (cauchy, "newton"),
    "auto (the default)": (cauchy, "auto"),
    "squared error, for scale": ("reg:squarederror", "auto"),
}
RATES = (0.03, 0.1, 0.3)
ROUNDS = 150


def split(seed):
    X, clean = load_diabetes(return_X_y=True)
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(len(X)) < 0.2, rng.uniform(-500, 1500, len(X)), clean)
    train, validation, test = np.split(rng.permutation(len(X)), [260, 350])
    return jb.Dataset(X[train], y[train]), {
        "validation": (X[validation], y[validation]),
        "test": (X[test], clean[test]),
    }


def error_curve(loss, update, data, held_out):
    """The test error of each round at the rate that validates best, and the best round."""
    options = {
        "update": update,
        "n_estimators": ROUNDS,
        "max_depth": 2,
        "metrics": "mae",
        "verbose": False,
    }
    histories = [
        jb.train(loss, data, eval_set=held_out, learning_rate=rate, **options).history
        for rate in RATES
    ]
    best = min(histories, key=lambda history: history["validation"]["loss"].min())
    return best["test"]["mae"], best["validation"]["loss"].argmin()


def main(plot: Path, n_splits: int) -> None:
    splits = [split(seed) for seed in range(n_splits)]
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    print_header("Method", "Test MAE", "Standard deviation over splits", "Median rounds")
    for name, method in METHODS.items():
        curves, rounds = map(
            np.array, zip(*(error_curve(*method, *own) for own in splits), strict=True)
        )
        errors = curves[np.arange(n_splits), rounds]
        print_row(
            name, f"{errors.mean():.1f}", f"{errors.std(ddof=1):.1f}", int(np.median(rounds)) + 1
        )
        axes.plot(np.arange(1, ROUNDS + 1), curves.mean(axis=0), label=name)
    axes.set(
        xscale="log",
        xlabel="round",
        ylabel="mean absolute error on clean test rows",
        title="Cauchy loss on diabetes, with 20% wild labels",
    )
    axes.legend(frameon=False)
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=130)
    plt.close(figure)
    print(f"\nSaved {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("results/quickstart.png"))
    parser.add_argument("--splits", type=int, default=20)
    arguments = parser.parse_args()
    main(arguments.plot, arguments.splits)
