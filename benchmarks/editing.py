"""From an edited loss to predictions, beside XGBoost given the same loss through `jax.grad`.

Compilation counts on both sides. Run as a module, this is a whole small script, to be timed.
"""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Loss = Callable[[Any, Any], Any]

JOBS = ("one output", "two outputs", "early stopping")
ROUNDS, DEPTH, RATE, PATIENCE = 100, 6, 0.1, 20
N_ROWS, N_HELD_OUT, N_FEATURES = 5000, 1000, 20

# Each is a function of the residual and of one number. No two are the same program.
SHAPES: list[Callable[[Any, float], Any]] = [
    lambda r, c: jnp.log1p(r**2 / c),
    lambda r, c: jnp.sqrt(1 + r**2 / c),
    lambda r, c: jnp.logaddexp(r / c, -r / c),
    lambda r, c: r**2 / c,
    lambda r, c: jnp.where(r > 0, 0.6, 0.4) * r**2 / c,
    lambda r, c: jnp.exp(r / c / 4) - r / c / 4,
    lambda r, c: jnp.abs(r) / c - jnp.log1p(jnp.abs(r) / c),
    lambda r, c: (1 + r**2 / c) ** 0.7,
]


def make_loss(job: str, shape: int, number: float) -> Loss:
    def of_location(pred: Any, y: Any) -> Any:
        return SHAPES[shape](pred - y, number)

    def of_location_and_scale(pred: Any, y: Any) -> Any:
        return SHAPES[shape]((pred[0] - y) * jnp.exp(-pred[1]), number) + pred[1]

    return of_location_and_scale if job == "two outputs" else of_location


def make_data() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS + N_HELD_OUT, N_FEATURES), np.float32)
    y = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + rng.standard_normal(len(X), np.float32)
    return X, y


def with_jaxboost(job: str, loss: Loss, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    import jaxboost as jb

    params: dict[str, Any] = {"n_outputs": 2 if job == "two outputs" else 1, "verbose": False}
    if job == "early stopping":
        params |= {"eval_set": (X[N_ROWS:], y[N_ROWS:]), "early_stopping_rounds": PATIENCE}
    return jb.train(loss, X[:N_ROWS], y[:N_ROWS], **params).predict(X[N_ROWS:])


def with_xgboost(job: str, loss: Loss, X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """It starts from 0, and its curvature has a floor of |g|, as jaxboost's has one."""
    import xgboost as xgb

    n_outputs = 2 if job == "two outputs" else 1

    @jax.jit
    @jax.vmap
    def derivatives(pred: Any, label: Any) -> tuple[Any, Any]:
        g, h = jax.grad(loss)(pred, label), jax.hessian(loss)(pred, label)
        if n_outputs > 1:
            h = jnp.abs(jnp.diag(h)) + 0.5  # without which the scale diverges
        return g, jnp.maximum(h, jnp.abs(g))

    def objective(pred: np.ndarray, _: Any) -> tuple[np.ndarray, ...]:
        return tuple(map(np.asarray, derivatives(pred, y[:N_ROWS])))

    mean_loss = jax.jit(lambda pred, labels: jax.vmap(loss)(pred, labels).mean())
    params = {"eta": RATE, "max_depth": DEPTH, "base_score": 0, "num_target": n_outputs}
    training, watching = xgb.QuantileDMatrix(X[:N_ROWS]), {}
    if job == "early stopping":
        params["disable_default_eval_metric"] = True
        watching = {
            "evals": [(xgb.QuantileDMatrix(X[N_ROWS:], ref=training), "validation")],
            "custom_metric": lambda pred, _: ("loss", float(mean_loss(pred, y[N_ROWS:]))),
            "early_stopping_rounds": PATIENCE,
            "verbose_eval": False,
        }
    booster = xgb.train(params, training, ROUNDS, obj=objective, **watching)
    n_used = booster.best_iteration + 1 if watching else ROUNDS
    return booster.inplace_predict(X[N_ROWS:], iteration_range=(0, n_used))


LIBRARIES = {"jaxboost": with_jaxboost, "xgboost": with_xgboost}


def edit(_: object, job: str, library: str) -> dict[str, float]:
    """Time a first fit, each further shape of loss, and then the last with other numbers."""
    X, y = make_data()
    seconds, predictions = [], []
    losses = [make_loss(job, shape, 2.0) for shape in range(len(SHAPES))]
    losses += [make_loss(job, len(SHAPES) - 1, number) for number in (2.5, 3.0, 3.5)]
    for loss in losses:
        began = time.perf_counter()
        predictions.append(LIBRARIES[library](job, loss, X, y))
        seconds.append(time.perf_counter() - began)
    scores = [
        float(jax.vmap(loss)(pred, y[N_ROWS:]).mean())
        for loss, pred in zip(losses, predictions, strict=True)
    ]
    return {
        "new loss": median(seconds[1 : len(SHAPES)]),
        "new number": median(seconds[len(SHAPES) :]),
        "loss": median(scores),
    }


if __name__ == "__main__":
    library, path = sys.argv[1:]
    table = np.loadtxt(path, np.float32, delimiter=",")
    LIBRARIES[library](JOBS[0], make_loss(JOBS[0], 0, 2.0), table[:, 1:], table[:, 0])
