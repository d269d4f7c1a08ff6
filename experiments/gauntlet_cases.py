"""The gauntlet's losses, written as a user would, and their data."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, softplus
from jax.scipy.special import gammaln, log_ndtr

from experiments import datasets

ROWS = 12_000  # a third each to train, validate and test

_NOISE = {
    "normal": lambda rng, f: rng.normal(f, 0.5),
    "heavy tails": lambda rng, f: f + 0.7 * rng.standard_t(2, len(f)),
    "outliers": lambda rng, f: np.where(
        rng.random(len(f)) < 0.2, rng.normal(10, 10, len(f)), rng.normal(f, 0.3)
    ),
    "amounts": lambda rng, f: np.exp(0.6 * f) * rng.gamma(3, 1 / 3, len(f)),
    "wide counts": lambda rng, f: rng.poisson(np.exp(np.minimum(1.2 * f, 8))),
    "low counts": lambda rng, f: rng.poisson(np.exp(0.6 * f - 1.5)),
    "claims": lambda rng, f: rng.gamma(2.0 * rng.poisson(np.exp(0.5 * f - 1))),
    "shares": lambda rng, f: rng.beta(10 / (1 + np.exp(-f / 2)), 10 / (1 + np.exp(f / 2))),
    "binary": lambda rng, f: 2 * f > rng.logistic(size=len(f)),
    "rare": lambda rng, f: 1.5 * f - 7 > rng.logistic(size=len(f)),
    "flipped": lambda rng, f: (f > 0.2) ^ (rng.random(len(f)) < 0.15),
}


def is_real(data: str) -> bool:
    return data not in _NOISE


def draw(data: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    if is_real(data):
        X, y = datasets.labelled(data)
        rows = rng.permutation(len(y))[:ROWS]
        return X[rows], y[rows]
    X = rng.normal(size=(ROWS, 10)).astype(np.float32)
    f = (
        1.2 * np.sin(2 * X[:, 0])
        + 0.8 * X[:, 1] * X[:, 2]
        + abs(X[:, 3])
        - 0.8
        + 0.7 * X[:, 4]
        + (X[:, 5] > 0.5)
    )
    return X, np.asarray(_NOISE[data](rng, f), np.float64)


class Entry(NamedTuple):
    loss: Callable
    data: tuple[str, ...]
    label_scales: tuple[float, ...] = (1,)
    xgboost: dict | None = None  # the built-in's parameters


SCALES = (1, 1e-6, 1e6)


def of_residual(rho: Callable) -> Callable:
    return lambda pred, y: rho(pred - y)


def of_margin(phi: Callable) -> Callable:
    return lambda pred, y: phi((2 * y - 1) * pred)


def built_in(name: str, **params: float) -> dict:
    return {"objective": name, **params}


# The default update was developed on these, though with other seeds. Some losses that have a
# scale of their own, such as Tukey's, are tried at fewer scales of the labels.
TUNED = {
    "squared": Entry(
        of_residual(lambda r: r**2 / 2),
        ("normal", "california"),
        SCALES,
        built_in("reg:squarederror"),
    ),
    "absolute": Entry(
        of_residual(jnp.abs), ("heavy tails", "california"), SCALES, built_in("reg:absoluteerror")
    ),
    "pinball 0.9": Entry(
        of_residual(lambda r: jnp.maximum(-0.9 * r, 0.1 * r)),
        ("heavy tails", "uci_concrete"),
        SCALES,
        built_in("reg:quantileerror", quantile_alpha=0.9),
    ),
    "expectile 0.9": Entry(
        of_residual(lambda r: jnp.where(r < 0, 0.9, 0.1) * r**2), ("normal",), SCALES
    ),
    "quartic": Entry(of_residual(lambda r: r**4), ("normal",), SCALES),
    "power 1.5": Entry(of_residual(lambda r: jnp.abs(r) ** 1.5), ("heavy tails",), SCALES),
    "Huber": Entry(
        of_residual(lambda r: jnp.where(abs(r) < 1, r**2 / 2, abs(r) - 0.5)), ("outliers",), SCALES
    ),
    "pseudo-Huber": Entry(
        of_residual(lambda r: r**2 / (1 + jnp.sqrt(1 + r**2))),
        ("heavy tails",),
        SCALES,
        built_in("reg:pseudohubererror"),
    ),
    "log-cosh": Entry(of_residual(lambda r: jnp.logaddexp(r, -r)), ("heavy tails",), (1, 10, 1e6)),
    "insensitive": Entry(
        of_residual(lambda r: jnp.maximum(abs(r) - 0.5, 0)), ("heavy tails",), (1, 1e6)
    ),
    "Cauchy": Entry(
        of_residual(lambda r: jnp.log1p(r**2)),
        ("heavy tails", "outliers", "uci_concrete"),
        (1, 100, 1e-6, 1e6),
    ),
    "Welsch": Entry(of_residual(lambda r: -jnp.expm1(-(r**2) / 2)), ("outliers",), (1, 1e-6)),
    "Tukey": Entry(of_residual(lambda r: 1 - (1 - jnp.minimum(r**2 / 9, 1)) ** 3), ("outliers",)),
    "absolute percentage": Entry(lambda pred, y: jnp.abs(pred - y) / y, ("amounts",), SCALES),
    "squared log": Entry(lambda pred, y: (pred - jnp.log(y)) ** 2, ("amounts",), SCALES),
    "Poisson": Entry(
        lambda pred, y: jnp.exp(pred) - y * pred,
        ("wide counts", "low counts"),
        SCALES,
        built_in("count:poisson"),
    ),
    "gamma": Entry(
        lambda pred, y: pred + y * jnp.exp(-pred),
        ("amounts", "california"),
        SCALES,
        built_in("reg:gamma"),
    ),
    "Tweedie": Entry(
        lambda pred, y: y * jnp.exp(-pred / 2) + jnp.exp(pred / 2),
        ("claims",),
        SCALES,
        built_in("reg:tweedie"),
    ),
    "negative binomial": Entry(
        lambda pred, y: y * softplus(-pred) + softplus(pred), ("low counts",)
    ),
    "logistic": Entry(
        of_margin(lambda m: softplus(-m)),
        ("binary", "rare", "flipped", "spambase", "mammography"),
        xgboost=built_in("binary:logistic"),
    ),
    "focal": Entry(of_margin(lambda m: sigmoid(-m) ** 2 * softplus(-m)), ("binary", "rare")),
    "sigmoid": Entry(of_margin(lambda m: sigmoid(-m)), ("binary", "flipped")),
    "hinge": Entry(
        of_margin(lambda m: jnp.maximum(1 - m, 0)),
        ("binary", "spambase"),
        xgboost=built_in("binary:hinge"),
    ),
    "squared hinge": Entry(of_margin(lambda m: jnp.maximum(1 - m, 0) ** 2), ("binary",)),
    "exponential": Entry(of_margin(lambda m: jnp.exp(-m)), ("binary",)),
}


def _beta(pred, y):
    a, b = 10 * sigmoid(pred), 10 * sigmoid(-pred)
    return gammaln(a) + gammaln(b) - a * jnp.log(y) - b * jnp.log1p(-y)


# These were first run once the default update was settled.
UNSEEN = {
    "Geman-McClure": Entry(of_residual(lambda r: r**2 / (1 + r**2)), ("outliers", "uci_wine")),
    "LINEX": Entry(of_residual(lambda r: jnp.expm1(r) - r), ("normal", "uci_kin8nm")),
    "square root": Entry(
        of_residual(lambda r: jnp.sqrt(abs(r) + 0.01)), ("heavy tails", "uci_power")
    ),
    "symmetric percentage": Entry(
        lambda pred, y: abs(pred - y) / (abs(pred) + y), ("amounts", "california")
    ),
    "inverse Gaussian": Entry(
        lambda pred, y: y * jnp.exp(-2 * pred) / 2 - jnp.exp(-pred), ("amounts", "uci_energy")
    ),
    "beta": Entry(_beta, ("shares",)),
    "probit": Entry(of_margin(lambda m: -log_ndtr(m)), ("binary", "adult")),
    "Brier": Entry(lambda pred, y: (sigmoid(pred) - y) ** 2, ("binary", "mammography")),
    "ramp": Entry(of_margin(lambda m: jnp.clip(1 - m, 0, 2)), ("flipped", "spambase")),
    "generalised cross-entropy": Entry(
        of_margin(lambda m: 1 - jnp.exp(-0.7 * softplus(-m))), ("flipped", "higgs_sample")
    ),
}
