"""Losses that `jax.grad` accepts but forward mode does not, and curvature from differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxboost as jb
from tests.support import regression

X, REAL = regression()
COUNTS = np.random.default_rng(0).poisson(np.exp(REAL / 2))


@jax.custom_vjp
def exp_with_a_rule(x):
    return jnp.exp(x)


exp_with_a_rule.defvjp(lambda x: (exp_with_a_rule(x),) * 2, lambda value, seed: (value * seed,))


def numpy_exp(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(np.exp, shape, x, vmap_method="expand_dims")


@jax.custom_vjp
def exp_in_numpy(x):
    return numpy_exp(x)


exp_in_numpy.defvjp(lambda x: (numpy_exp(x),) * 2, lambda value, seed: (value * seed,))
EXPONENTIALS = pytest.mark.parametrize("exp", [exp_with_a_rule, exp_in_numpy], ids=["vjp", "numpy"])


@EXPONENTIALS
@pytest.mark.parametrize("curvature", ["diagonal", "full"])
def test_second_derivatives_fall_back(exp, curvature):
    pred, weights = X[:20, :2], np.array([1.0, -2.0])
    objective = jb.Objective(lambda p, y: exp(p @ weights), n_outputs=2, curvature=curvature)
    _, h = jb.derivatives(objective, pred, REAL[:20])
    expected = np.exp(pred @ weights)[:, None, None] * np.outer(weights, weights)
    if curvature == "diagonal":
        expected = expected.diagonal(axis1=1, axis2=2)
    np.testing.assert_allclose(h, expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("exp", "coupling"), [(exp_with_a_rule, "row"), (exp_in_numpy, "all")], ids=["vjp", "numpy"]
)
def test_they_train_as_plain_jax_does(exp, coupling):
    objective = jb.Objective(lambda pred, y: jnp.sum(exp(pred) - y * pred), coupling=coupling)
    found, expected = (
        jb.train(loss, X[:100], COUNTS[:100], n_estimators=5).history["train"]["loss"]
        for loss in (objective, "count:poisson")
    )
    np.testing.assert_allclose(found / (100 if coupling == "all" else 1), expected, atol=0.02)


def test_a_callback_that_was_written_for_one_row():
    @jax.custom_vjp
    def cube(x):
        return jax.pure_callback(lambda x: np.float32(float(x) ** 3), jnp.float32(0), x)

    cube.defvjp(lambda x: (cube(x), x), lambda x, seed: (3 * x**2 * seed,))
    g, h = jb.derivatives(lambda pred, y: y * cube(pred), [1.0, 2], [1.0, 2])
    np.testing.assert_allclose([g, h], [[3, 24], [6, 24]], rtol=1e-3)


def test_check_takes_a_callback():
    assert jb.check(lambda pred, y: exp_in_numpy(pred) - y * pred, COUNTS[:20]).ok


def test_a_function_of_which_jax_has_only_one_derivative():
    shape = np.array([0.5, 2, 7])
    _, h = jb.derivatives(lambda pred, y: jax.scipy.special.gammainc(pred, y), shape, [3.0] * 3)
    values = [special.gammainc(shape + step, 3) for step in (-1e-4, 0, 1e-4)]
    np.testing.assert_allclose(h, np.diff(values, 2, axis=0)[0] / 1e-8, rtol=0.02)


@pytest.mark.parametrize(
    ("loss", "pred", "y", "hessian"),
    [
        (lambda p, y: p - y * jnp.log(p), [1e-6, 1, 1e6], [2e-6, 2, 2e6], [2e6, 2, 2e-6]),
        (lambda p, y: jnp.cosh(p - y), [0, 1e-9, 1000], [1, 1, 1001], [np.cosh(1)] * 3),
    ],
    ids=["scales", "locations"],
)
def test_differences_find_their_own_step(loss, pred, y, hessian):
    _, h = jb.derivatives(jb.Objective(loss, curvature="differences"), pred, y)
    np.testing.assert_allclose(h, hessian, rtol=0.01)


def test_a_first_order_update_asks_for_no_curvature():
    def curvature(pred, y):
        return jax.pure_callback(lambda _: 1 / 0, jax.ShapeDtypeStruct((), pred.dtype), pred)

    objective = jb.Objective(lambda pred, y: (pred - y) ** 2 / 2, curvature=curvature)
    task = jb.functional.prepare(objective, X, REAL, update="gradient")
    assert "callback" not in str(task.loss.function.units[0].traced.jaxpr)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda pred, y: numpy_exp(pred) - y * pred, "jax.grad cannot differentiate the loss"),
        (lambda pred, y: jax.lax.while_loop(lambda x: x < y, jnp.exp, pred), "jax.grad cannot"),
        (lambda pred, y: (pred - y[0]) ** 2, "y of shape"),
        (lambda pred, y, exposure: exposure * pred, "exposure"),
    ],
)
def test_n_outputs_is_not_blamed_for_other_mistakes(loss, message):
    with pytest.raises(ValueError, match=message) as caught:
        jb.train(loss, X, REAL)
    assert "n_outputs" not in str(caught.value)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_curvature_may_be_any_sequence(kind):
    objective = jb.Objective(
        lambda pred, y: ((pred - y) ** 2).sum(),
        n_outputs=2,
        curvature=lambda pred, y: kind([1.5, 2]),
    )
    _, h = jb.derivatives(objective, np.zeros((3, 2)), np.ones(3))
    np.testing.assert_array_equal(h, [[1.5, 2]] * 3)
