"""The search for the intercept: plateaus, saddles, domains and large data, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp
from jax.scipy.stats import norm
from scipy import optimize, special, stats

import jaxboost as jb
from tests.support import log_loss, squared


def start(loss, y, **options):
    return np.atleast_1d(jb.Adapter(loss, y, **options).intercept).astype(float)


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize(
    ("loss", "best"),
    [
        (lambda p, y: y * jnp.exp(-2 * p) - 2 * jnp.exp(-p), np.log),
        (lambda p, y: y * p - jnp.log(p), np.reciprocal),
        (lambda p, y: y * p / 2 - jnp.sqrt(p), lambda mean: mean**-2),
        (lambda p, y: -y * p - jnp.log(-p), lambda mean: -1 / mean),
        (lambda p, y: (jnp.sqrt(p) - y) ** 2, np.square),
    ],
    ids=["plateau", "inverse", "inverse square", "negative domain", "root"],
)
def test_a_mean_under_any_link_and_scale(loss, best, scale):
    y = scale * np.random.default_rng(0).wald(2, 10, 500)
    np.testing.assert_allclose(start(loss, y), best(y.mean()), rtol=1e-4)


def test_a_narrow_domain_far_from_the_guesses_asks_for_base_score():
    def loss(pred, y):
        return squared(pred, y) - jnp.log((pred - 70) * (71 - pred))

    X, y = np.zeros((50, 1)), np.linspace(0, 1, 50)
    with pytest.raises(FloatingPointError, match="base_score") as caught:
        jb.train(loss, X, y)
    assert "label" not in str(caught.value)


def test_bounds_of_the_support_start_beyond_every_label():
    def triangular(pred, y):
        low, high = pred
        return 2 * jnp.log(high - low) - jnp.log(jnp.minimum(y - low, high - y))

    y = np.random.default_rng(0).triangular(40, 45, 50, 500)
    np.testing.assert_allclose(start(triangular, y, n_outputs=2), [40, 50], atol=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_a_singular_shape_and_a_moving_support(seed):
    def extreme_value(p, y):
        t = 1 + p[2] * (y - p[0]) * jnp.exp(-p[1])
        return p[1] + (1 + 1 / p[2]) * jnp.log(t) + t ** (-1 / p[2])

    y = stats.genextreme.rvs(0.3 - 0.2 * seed, 20, 2, 500, random_state=seed)
    shape, location, scale = stats.genextreme.fit(y, 0.1, loc=20, scale=2)
    found = start(extreme_value, y, n_outputs=3)
    np.testing.assert_allclose(found, [location, np.log(scale), -shape], atol=2e-3)


def test_a_formula_that_is_unbounded_outside_its_domain():
    def gamma(pred, y):
        shape, scale = pred
        return y / scale - (shape - 1) * jnp.log(y / scale) + gammaln(shape) + jnp.log(scale)

    y = np.random.default_rng(0).gamma(3, 1e-3, 500)
    shape, _, scale = stats.gamma.fit(y, floc=0)
    np.testing.assert_allclose(start(gamma, y, n_outputs=2), [shape, scale], rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_components_of_a_mixture_part(seed):
    def poissons(pred, y):
        logits, log_rates = pred.reshape(2, 3)
        return -logsumexp(jax.nn.log_softmax(logits) + y * log_rates - jnp.exp(log_rates))

    rng = np.random.default_rng(seed)
    y = rng.poisson(rng.choice([2, 15, 50], 500))
    rates = np.sort(np.exp(start(poissons, y, n_outputs=6)[3:]))
    np.testing.assert_allclose(rates, [2, 15, 50], rtol=0.12)


def test_a_saddle_at_which_both_outputs_have_a_slope():
    y = np.repeat([-3.0, 3], 250) + np.random.default_rng(0).normal(size=500)
    found = start(lambda means, y: -logsumexp(norm.logpdf(y, means)), y, n_outputs=2)
    best = optimize.minimize(
        lambda means: -np.log(stats.norm.pdf(y[:, None], means).sum(axis=1)).sum(), [-3, 3]
    )
    np.testing.assert_allclose(np.sort(found), best.x, atol=1e-3)


def test_the_lower_of_two_minima():
    y = np.repeat([0.0, 40, 41], [200, 100, 200])
    found = start(lambda pred, y: -jnp.exp(-((pred - y) ** 2) / 8), y)
    assert found == pytest.approx(40.7, abs=0.1)


def test_rows_that_a_sample_lacks_still_count():
    n_rows, rare = 100_000, [123, 77_777]
    y = np.zeros(n_rows)
    y[rare] = 1
    assert start(log_loss, y) == pytest.approx(special.logit(y.mean()), rel=1e-5)

    y = 1 + np.random.default_rng(0).random(n_rows)
    y[rare[0]] = 50
    # The margin must be above every label.
    assert 50 < start(lambda pred, y: pred - jnp.log(pred - y), y) < 50.1
