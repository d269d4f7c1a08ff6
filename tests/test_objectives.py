"""The library's losses against SciPy and finite differences, and losses with several outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats

import jaxboost as jb
from jaxboost import objectives as losses
from tests.support import classification, constant, regression, squared

X, REAL = regression()
REAL = REAL.astype(np.float64)
BINARY, CLASSES, POSITIVE = (REAL > 0) * 1, classification(n_classes=3)[1], np.exp(REAL)
COUNTS, SIGN = np.random.default_rng(0).poisson(POSITIVE), 2 * BINARY - 1
BOUNDS = POSITIVE[:, None] * np.array([[1, 1], [1, np.inf], [0, 1], [0.5, 2]])[np.arange(500) % 4]


def pinball(f, y, alpha):
    return np.maximum(alpha * (y - f), (alpha - 1) * (y - f))


def censored(noise):
    def loss(f, y):
        with np.errstate(divide="ignore"):
            low, high = (np.log(y.T) - f) / 1.5
            exact = noise.logpdf(low) - np.log(1.5 * y[:, 0].clip(1e-300))
            return -np.where(low == high, exact, np.log(noise.cdf(high) - noise.cdf(low)))

    return loss


def proportional_odds(f, y):
    cuts = np.array([-np.inf, 0, 1, np.inf])
    return -np.log(special.expit(cuts[y + 1] - f) - special.expit(cuts[y] - f))


# Each objective, labels for it, and the same loss, up to a constant per row, from NumPy and SciPy.
CASES = {
    "squared": (losses.squared_error(), REAL, lambda f, y: -stats.norm.logpdf(y, f)),
    "absolute": (losses.absolute_error(), REAL, lambda f, y: -stats.laplace.logpdf(y, f)),
    "huber": (losses.huber(0.7), REAL, lambda f, y: special.huber(0.7, f - y)),
    "pseudo_huber": (losses.pseudo_huber(0.7), REAL, lambda f, y: special.pseudo_huber(0.7, f - y)),
    "log_cosh": (losses.log_cosh(), REAL, lambda f, y: np.log(np.cosh(f - y))),
    "squared_log": (
        losses.squared_log_error(),
        POSITIVE,
        lambda f, y: (f - np.log(1 + y)) ** 2 / 2,
    ),
    "quantiles": (
        losses.quantile([0.2, 0.6]),
        REAL,
        lambda f, y: pinball(f, y[:, None], np.array([0.2, 0.6])).mean(1),
    ),
    "expectile": (losses.expectile(0.8), REAL, lambda f, y: pinball(f, y, 0.8) * np.abs(f - y)),
    "cauchy": (losses.cauchy(2), REAL, lambda f, y: -stats.cauchy.logpdf(y, f, 2)),
    "tukey": (losses.tukey(3), REAL, lambda f, y: -1.5 * np.maximum(1 - (f - y) ** 2 / 9, 0) ** 3),
    "poisson": (losses.poisson(), COUNTS, lambda f, y: -stats.poisson.logpmf(y, np.exp(f))),
    "gamma": (losses.gamma(), POSITIVE, lambda f, y: -stats.expon.logpdf(y, scale=np.exp(f))),
    "tweedie": (
        losses.tweedie(1.3),
        COUNTS,
        lambda f, y: np.exp(f) ** 0.7 / 0.7 + y * np.exp(f) ** -0.3 / 0.3,
    ),
    "negative_binomial": (
        losses.negative_binomial(),
        COUNTS,
        lambda f, y: -stats.nbinom.logpmf(y, 1, special.expit(-f)),
    ),
    "logistic": (
        losses.logistic(),
        BINARY,
        lambda f, y: -stats.bernoulli.logpmf(y, special.expit(f)),
    ),
    "focal": (
        losses.focal(1.5, 0.25),
        BINARY,
        lambda f, y: (
            -(0.75 - y / 2) * special.expit(-SIGN * f) ** 1.5 * special.log_expit(SIGN * f)
        ),
    ),
    "hinge": (losses.hinge(), BINARY, lambda f, y: np.maximum(1 - SIGN * f, 0)),
    "exponential": (losses.exponential(), BINARY, lambda f, y: np.exp(-SIGN * f)),
    "multilabel": (
        losses.multilabel(2),
        np.column_stack([BINARY, np.where(CLASSES == 1, np.nan, X[:, 0] > 0)]),
        lambda f, y: -np.nansum(stats.bernoulli.logpmf(y, special.expit(f)), 1),
    ),
    "softmax": (
        losses.softmax(3),
        CLASSES,
        lambda f, y: -special.log_softmax(f, 1)[np.arange(500), y],
    ),
    "ordinal": (losses.ordinal(3), CLASSES, proportional_odds),
    "normal": (losses.normal(), REAL, lambda f, y: -stats.norm.logpdf(y, f[:, 0], np.exp(f[:, 1]))),
    "lognormal": (
        losses.lognormal(),
        POSITIVE,
        lambda f, y: -stats.lognorm.logpdf(y, np.exp(f[:, 1]), scale=np.exp(f[:, 0])),
    ),
    "student_t": (
        losses.student_t(3),
        REAL,
        lambda f, y: -stats.t.logpdf(y, 3, f[:, 0], np.exp(f[:, 1])),
    ),
    "aft": (losses.aft("normal", 1.5), BOUNDS, censored(stats.norm)),
    "aft_logistic": (losses.aft("logistic", 1.5), BOUNDS, censored(stats.logistic)),
    "aft_extreme": (
        losses.aft("extreme", 1.5),
        BOUNDS.clip(max=20, where=np.isfinite(BOUNDS), out=BOUNDS.copy()),
        censored(stats.gumbel_l),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_against_finite_differences(name):
    objective, y, reference = CASES[name]
    pred = np.random.default_rng(1).uniform(-0.5, 1.2, (500, objective.n_outputs))
    g, h = jb.derivatives(objective, pred, y)
    for output, shift in enumerate(np.eye(objective.n_outputs) * 1e-4):
        below, at, above = (reference((pred + own * shift).squeeze(), y) for own in (-1, 0, 1))
        is_smooth = np.abs(above - 2 * at + below) < 1e-5
        np.testing.assert_allclose(
            g[is_smooth, output], (above - below)[is_smooth] / 2e-4, rtol=1e-3, atol=1e-4
        )
        np.testing.assert_allclose(
            h[is_smooth, output], (above - 2 * at + below)[is_smooth] / 1e-8, rtol=2e-3, atol=2e-3
        )
        assert is_smooth.mean() > 0.98


@pytest.mark.parametrize(
    "name",
    [
        "huber",
        "quantiles",
        "tukey",
        "tweedie",
        "hinge",
        "multilabel",
        "ordinal",
        "lognormal",
        "squared_log",
        "aft_logistic",
    ],
)
def test_starts_at_the_best_constant_learns_and_reloads(name, tmp_path):
    objective, y, reference = CASES[name]
    model = jb.train(objective, X, y, eval_set=(X, y), n_estimators=30)

    def at_constant(margin):
        return reference(np.tile(margin, (500, 1)).squeeze(), y).mean()

    best = optimize.minimize(
        at_constant, np.full(objective.n_outputs, 0.1), method="Powell", tol=1e-9
    ).fun
    assert at_constant(model.intercept.astype(float)) == pytest.approx(best, abs=1e-4)
    assert (np.diff(model.history["train"]["loss"]) < 0).all()
    assert reference(model.predict(X, output_margin=True), y).mean() < best - 0.15
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(jb.load(tmp_path / "model").predict(X), model.predict(X))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_intercepts_at_any_scale(scale):
    def found(objective, y):
        return jb.train(objective, X, y, n_estimators=0).intercept

    y = scale * (REAL + 3)
    np.testing.assert_allclose(found(losses.normal(), y), [y.mean(), np.log(y.std())], rtol=2e-4)
    np.testing.assert_allclose(
        found(losses.gamma(), scale * POSITIVE), np.log(scale * POSITIVE.mean()), rtol=1e-5
    )
    np.testing.assert_allclose(
        found(losses.quantile([0.201, 0.601]), y), np.sort(y)[[100, 300]], rtol=1e-4
    )


def test_the_intercept_is_found_from_where_the_curvature_overflows():
    model = jb.train(losses.normal(), X, 450 + REAL, curvature="fisher", n_estimators=0)
    np.testing.assert_allclose(model.intercept, [450 + REAL.mean(), np.log(REAL.std())], rtol=1e-3)


def test_quantiles_never_cross():
    model = jb.train(losses.quantile([0.45, 0.5]), X, REAL)
    new = regression(seed=1)[0]
    assert (np.diff(model.predict(new, output_margin=True)) < 0).any()
    assert (np.diff(model.predict(new)) >= 0).all()


@pytest.mark.parametrize(
    ("name", "options", "same"),
    [
        ("reg:pseudohubererror", {"huber_slope": 0.7}, "pseudo_huber"),
        ("reg:quantileerror", {"quantile_alpha": [0.2, 0.6]}, "quantiles"),
        ("reg:tweedie", {"tweedie_variance_power": 1.3}, "tweedie"),
        (
            "survival:aft",
            {"aft_loss_distribution": "logistic", "aft_loss_distribution_scale": 1.5},
            "aft_logistic",
        ),
        ("binary:logistic", {}, "multilabel"),
    ],
)
def test_xgboost_names(name, options, same):
    objective, y, _ = CASES[same]
    named, built = (
        jb.train(name, X, y, n_estimators=0, **options),
        jb.train(objective, X, y, n_estimators=0),
    )
    np.testing.assert_array_equal(named.predict(X), built.predict(X))


@pytest.mark.parametrize(
    ("objective", "y", "message"),
    [
        ("binary:logistic", SIGN, "y is -1 in row .*from 0 to 1"),
        (losses.softmax(3), CLASSES + 1, "from 0 to 2"),
        ("multi:softprob", POSITIVE, "whole-number"),
        ("reg:gamma", COUNTS, "above 0"),
        ("survival:aft", POSITIVE, "lower and an upper bound"),
        ("binary:logistc", BINARY, "did you mean 'binary:logistic'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_a_loss_cannot_take(objective, y, message):
    with pytest.raises(ValueError, match=message):
        jb.train(objective, X, y)


@pytest.mark.parametrize(
    ("theirs", "name"),
    [
        (optax.l2_loss, "squared"),
        (optax.sigmoid_binary_cross_entropy, "logistic"),
        (optax.softmax_cross_entropy_with_integer_labels, "softmax"),
    ],
)
def test_optax_losses_work_as_they_are(theirs, name):
    ours, y, _ = CASES[name]
    found, expected = (
        jb.train(own, X, y, n_outputs=ours.n_outputs, n_estimators=10).history["train"]["loss"]
        for own in (theirs, ours)
    )
    np.testing.assert_allclose(found, expected, rtol=0.02)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_outputs_whose_scales_differ_by_1e8(strategy):
    y = np.column_stack([1e4 * X[:, 0], 1e-4 * X[:, 1]])
    model = jb.train(losses.squared_error(2), X, y, multi_strategy=strategy)
    assert ((model.predict(X) - y).std(axis=0) < 0.05 * y.std(axis=0)).all()


def test_the_full_hessian_chooses_splits_and_leaves():
    A, rng = np.array([[2, 1.2, 0.3], [1.2, 1, 0.1], [0.3, 0.1, 0.5]]), np.random.default_rng(0)
    features = rng.integers(0, 2, (400, 4)).astype(np.float32)
    y = features @ rng.normal(size=(4, 3))

    def leaf(rows):
        gradient = -y[rows].sum(0) @ A
        step = -np.linalg.solve(rows.sum() * A + 3 * np.eye(3), gradient)
        return step, -gradient @ step

    gains = [leaf(own == 0)[1] + leaf(own == 1)[1] - leaf(own >= 0)[1] for own in features.T]
    best = features[:, np.argmax(gains)]
    model = jb.train(
        lambda pred, y: (pred - y) @ A @ (pred - y) / 2,
        features,
        y,
        n_outputs=3,
        curvature="full",
        update="newton",
        base_score=0,
        learning_rate=1,
        max_depth=1,
        n_estimators=1,
        reg_lambda=3,
    )
    assert (model.forest.feature[0], model.forest.gain[0]) == (
        np.argmax(gains),
        pytest.approx(max(gains), rel=1e-4),
    )
    np.testing.assert_allclose(
        model.forest.value[1:], [leaf(best == 0)[0], leaf(best == 1)[0]], rtol=1e-4
    )


def test_fisher_information_is_derived_from_samples():
    def laplace(pred, y):
        return pred[1] + jnp.abs(y - pred[0]) * jnp.exp(-pred[1])

    def sample(key, pred):
        return pred[0] + jnp.exp(pred[1]) * jax.random.laplace(key)

    objective = jb.Objective(laplace, n_outputs=2, sample=sample, curvature="fisher")
    fisher = jb.derivatives(objective, [[0.0, 0.0], [5, np.log(0.5)]], [1.0, 2.0])[1]
    np.testing.assert_allclose(fisher, [np.eye(2), np.diag([4, 1])], atol=0.25)


def test_natural_gradient_step():
    def fisher(pred, y):
        return jnp.diag(jnp.array([jnp.exp(-2 * pred[1]), 2]))

    options = {"update": "natural", "base_score": [0, 1], "n_estimators": 1, "reg_lambda": 0}
    step = jb.train(
        losses.normal(), constant(500), REAL + 2, curvature=fisher, **options
    ).forest.value[:, 0]
    expected = np.array([np.mean(REAL + 2), (np.mean((REAL + 2) ** 2) / np.e**2 - 1) / 2])
    np.testing.assert_allclose(step / step[0], expected / expected[0], rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"update": "natural"}, {"curvature": "fisher"}, {"curvature": "full"}], ids=str
)
def test_a_normal_learns_its_scale(options):
    features = regression(4000)[0]
    y = np.random.default_rng(0).normal(features[:, 0], np.exp(features[:, 1] / 2))
    mean, scale = jb.train(losses.normal(), features, y, max_depth=2, **options).predict(features).T
    assert np.corrcoef(mean, features[:, 0])[0, 1] > 0.95
    assert np.corrcoef(np.log(scale), features[:, 1])[0, 1] > 0.9


def test_a_dispersion_is_trained_and_restored_with_its_round(tmp_path):
    features = regression(4000)[0]
    y = np.random.default_rng(0).negative_binomial(4, 4 / (4 + np.exp(2 + features[:, 0] / 2)))

    def variance(pred, params):
        return jnp.exp(params["log_dispersion"] + 2 * pred)

    options = {"inverse_link": variance, "eval_set": (features[3000:], y[3000:]), "max_depth": 2}
    data = jb.Dataset(features[:3000], y[:3000])
    model = jb.train(
        losses.negative_binomial(), data, early_stopping_rounds=30, n_estimators=500, **options
    )
    assert np.exp(model.loss_params["log_dispersion"]) == pytest.approx(0.25, abs=0.04)
    shorter = jb.train(
        losses.negative_binomial(), data, n_estimators=model.best_iteration + 1, **options
    )
    assert shorter.loss_params == model.loss_params != model.loss_params_after(model.n_rounds)
    np.testing.assert_array_equal(model.predict(features), shorter.predict(features))

    jb.train(losses.negative_binomial(), data, n_estimators=5, **options).save(tmp_path / "model")
    first = jb.load(tmp_path / "model", jb.Objective(squared, inverse_link=variance))
    np.testing.assert_array_equal(
        first.predict(features), model.predict(features, iteration_range=(0, 5))
    )
    continued = jb.train(
        losses.negative_binomial(), data, n_estimators=5, init_model=first, **options
    )
    assert continued.loss_params == model.loss_params_after(10)


def test_params_follow_an_optimiser_or_a_function():
    def loss(pred, y, params):
        return squared(pred, y) + jnp.sum((params[0] - jnp.array([1.0, 2.0])) ** 2) / 2

    descended = jb.train(
        jb.Objective(loss, params=[np.zeros(2)], params_update=optax.sgd(0.5)),
        X,
        REAL,
        n_estimators=2,
    )
    np.testing.assert_allclose(descended.loss_params[0], [0.75, 1.5], rtol=1e-6)

    def spread(params, pred, y):
        return [jnp.quantile(jnp.abs(pred - y), jnp.array([0.5, 0.9]))]

    replaced = jb.train(
        jb.Objective(loss, params=[np.zeros(2)], params_update=spread), X, REAL, n_estimators=3
    )
    residuals = np.abs(replaced.predict(X, iteration_range=(0, 2)) - REAL)
    np.testing.assert_allclose(
        replaced.loss_params[0], np.quantile(residuals, [0.5, 0.9]), rtol=1e-4
    )
