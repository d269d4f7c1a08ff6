"""The default update against a plain NumPy version of it, round by round.

The data have no ties between splits, or between trials of a step. Rounding would break those
differently in the two programs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxboost as jb
from tests import reference_auto
from tests.reference_auto import Loss
from tests.support import log_loss

N_ROWS = 300
RNG = np.random.default_rng(0)
X = RNG.integers(0, 6, (N_ROWS, 3)).astype(float)
SIGNAL = 0.6 * (X[:, 0] - 2.5) + np.sin(2 * X[:, 1]) * (X[:, 2] > 1)
REALS = SIGNAL + 0.5 * RNG.standard_t(2, N_ROWS)
CLASSES = (RNG.random(N_ROWS) < expit(2 * SIGNAL)).astype(float)
COUNTS = RNG.poisson(np.exp(SIGNAL)).astype(float)
WEIGHTS = RNG.uniform(0.2, 2, N_ROWS)


def of_residual(value, gradient, hessian):
    return Loss(
        lambda pred, y: value(pred - y),
        lambda pred, y: gradient(pred - y),
        lambda pred, y: hessian(pred - y),
    )


# Each loss as jaxboost takes it, and with derivatives written out for the reference.
LOSSES = {
    "log loss": (
        log_loss,
        Loss(
            lambda pred, y: np.logaddexp(0, pred) - y * pred,
            lambda pred, y: expit(pred) - y,
            lambda pred, y: expit(pred) * expit(-pred),
        ),
    ),
    "poisson": (
        lambda pred, y: jnp.exp(pred) - y * pred,
        Loss(
            lambda pred, y: np.exp(pred) - y * pred,
            lambda pred, y: np.exp(pred) - y,
            lambda pred, y: np.exp(pred),
        ),
    ),
    "pseudo-huber": (
        lambda pred, y: jnp.sqrt(1 + (pred - y) ** 2),
        of_residual(
            lambda r: np.sqrt(1 + r**2),
            lambda r: r / np.sqrt(1 + r**2),
            lambda r: (1 + r**2) ** -1.5,
        ),
    ),
    "absolute": (
        lambda pred, y: jnp.abs(pred - y),
        of_residual(np.abs, np.sign, np.zeros_like),
    ),
    "quantile": (
        lambda pred, y: jnp.maximum(0.2 * (pred - y), 0.8 * (y - pred)),
        of_residual(
            lambda r: np.maximum(0.2 * r, -0.8 * r),
            lambda r: np.where(r > 0, 0.2, -0.8),
            np.zeros_like,
        ),
    ),
    "cauchy": (
        lambda pred, y: jnp.log1p((pred - y) ** 2),
        of_residual(
            lambda r: np.log1p(r**2),
            lambda r: 2 * r / (1 + r**2),
            lambda r: 2 * (1 - r**2) / (1 + r**2) ** 2,
        ),
    ),
    "partly linear": (
        lambda pred, y: jnp.where(y > 0, 0.5 * (pred - y) ** 2, pred),
        Loss(
            lambda pred, y: np.where(y > 0, 0.5 * (pred - y) ** 2, pred),
            lambda pred, y: np.where(y > 0, pred - y, 1.0),
            lambda pred, y: np.where(y > 0, 1.0, 0.0),
        ),
    ),
}

DEFAULTS = {
    "sample_weight": np.ones(N_ROWS),
    "base_score": 0.1,
    "n_estimators": 20,
    "learning_rate": 0.2,
    "max_depth": 3,
    "reg_lambda": 1.0,
    "min_child_weight": 1.0,
}
# A loss, its labels and the parameters. Cases that share a loss share its compiled code.
CASES = {
    "log loss": ("log loss", CLASSES, {}),
    "poisson, weighted": ("poisson", COUNTS, {"sample_weight": WEIGHTS}),
    "pseudo-huber, overshooting": ("pseudo-huber", REALS, {"learning_rate": 3.0}),
    "absolute": ("absolute", REALS, {}),
    "quantile, lightly weighted": ("quantile", REALS, {"sample_weight": WEIGHTS / 4}),
    "cauchy": ("cauchy", 3 * REALS, {}),
    # These reach the rarer branches, and the limits on the radius's change.
    "linear rows cut the largest radius": ("partly linear", COUNTS, {}),
    "a few linear rows do not": ("pseudo-huber", REALS / 10, {"learning_rate": 10.0}),
    "refused steps cut the radius": (
        "pseudo-huber",
        COUNTS,
        {"learning_rate": 10.0, "reg_lambda": 0.0},
    ),
    "leaves are dropped": ("log loss", CLASSES, {"learning_rate": 5000.0, "reg_lambda": 5.0}),
    "heavy rows on kinks": (
        "quantile",
        30 * REALS,
        {"learning_rate": 1.5, "sample_weight": WEIGHTS**12},
    ),
    "narrow dips, short steps": ("cauchy", 30 * REALS, {"learning_rate": 0.05}),
    "narrow dips, long steps": ("cauchy", 30 * REALS, {"learning_rate": 1.0, "reg_lambda": 0.0}),
}


def fit(loss_name, y, params):
    with jax.enable_x64(True):
        model = jb.train(LOSSES[loss_name][0], X, y, **DEFAULTS | params)
        margins = list(model.staged_predict(X))
    history = {key: np.ravel(curve) for key, curve in model.history["update"].items()}
    return {"margins": np.array(margins), **history}


def fit_reference(loss_name, y, params):
    with np.errstate(over="ignore", invalid="ignore"):  # the probe tries very long steps
        rounds = list(reference_auto.boost(LOSSES[loss_name][1], X, y, **DEFAULTS | params))
    return {key: np.array([entries[key] for entries in rounds]) for key in rounds[0]}


@pytest.mark.parametrize("case", CASES)
def test_every_round_matches_the_reference(case):
    actual = fit(*CASES[case])
    expected = fit_reference(*CASES[case])
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-9, atol=1e-11, err_msg=key)


@pytest.mark.parametrize(
    ("case", "least_halvings"),
    [
        ("pseudo-huber, overshooting", 1),
        ("refused steps cut the radius", 2),
        ("heavy rows on kinks", 1),
        ("leaves are dropped", reference_auto.MAX_HALVINGS + 1),
    ],
)
def test_long_steps_are_backtracked(case, least_halvings):
    assert fit(*CASES[case])["halvings"].max() >= least_halvings


@pytest.mark.parametrize("case", CASES)
def test_cases_cover_smooth_and_nonsmooth_losses(case):
    loss_name, y, params = CASES[case]
    params = DEFAULTS | params
    start = np.full(N_ROWS, params["base_score"])
    with np.errstate(over="ignore", invalid="ignore"):
        *_, is_smooth = reference_auto.probe_loss(
            LOSSES[loss_name][1], y, params["sample_weight"], start
        )
    assert is_smooth == (loss_name not in ("absolute", "quantile", "cauchy"))
