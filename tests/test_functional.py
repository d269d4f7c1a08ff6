"""`jb.functional` against `train`, and its derivatives against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost import functional as F
from tests.support import classification, log_loss, regression, squared

X, y = classification(missing=0.05)
X_new, y_new = classification(300, seed=1, missing=0.05)


def test_fit_and_steps_are_those_of_train():
    params = {"n_estimators": 12, "max_depth": 3, "subsample": 0.8, "momentum": 0.5}
    data, offset = jb.Dataset(X, y, base_margin=0.1 * y), 0.1 * y_new
    model, task = jb.train(log_loss, data, **params), F.prepare(log_loss, data, **params)
    expected, ensemble = model.predict(X_new, base_margin=offset), F.fit(task)
    for features in (X_new, F.binned(data, X_new)):
        found = F.predict(ensemble, features, base_margin=offset)
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(ensemble.losses, model.history["train"]["loss"], rtol=1e-5)
    converted = F.to_model(ensemble, log_loss, data)
    np.testing.assert_array_equal(converted.forest.threshold, model.forest.threshold)
    np.testing.assert_allclose(converted.predict(X_new, base_margin=offset), expected, atol=1e-5)
    with pytest.raises(ValueError, match="base_margin"):
        F.predict(ensemble, X_new)

    state, rounds = F.init(task), []
    for _ in range(12):
        state, made = F.step(task, state)
        rounds.append(made)
    by_hand = F.collect(task, state, jax.tree.map(lambda *own: jnp.stack(own), *rounds))
    np.testing.assert_allclose(by_hand.values, ensemble.values, atol=1e-6)


def test_vmap_gives_each_member_its_own_fit():
    objective, (X, y) = jb.objectives.softmax(3), classification(n_classes=3)
    params = {"n_estimators": 5, "max_depth": 3, "update": "newton", "subsample": 0.7}
    task = F.prepare(objective, X, y, **params)

    def margins(rate, seed):
        return F.predict(F.fit(task.replace(learning_rate=rate, random_state=seed)), X_new)

    batch = jax.jit(jax.vmap(margins))(jnp.array([0.1, 0.5]), jnp.array([3, 4]))
    for found, rate, seed in zip(batch, (0.1, 0.5), (3, 4), strict=True):
        alone = jb.train(objective, X, y, learning_rate=rate, random_state=seed, **params)
        np.testing.assert_allclose(found, alone.predict(X_new, output_margin=True), atol=1e-5)


def paired(pred, y, sample_weight, scale):
    """A stiff penalty on a group's mean, for which the leaves are solved jointly."""
    return (sample_weight * (pred - y) ** 2).sum() + scale * jnp.mean(pred - y) ** 2


CASES = {
    "focal": (jb.objectives.focal(), classification(), {"reg_alpha": 0.01}),
    "cauchy": (jb.objectives.cauchy(0.3), regression(), {"subsample": 0.8}),
    "hybrid": (
        jb.objectives.pseudo_huber(),
        regression(),
        {"update": "hybrid", "max_delta_step": 0.8, "momentum": 0.3},
    ),
    "full": (jb.objectives.student_t(), regression(), {"update": "newton", "curvature": "full"}),
    "coupled": (
        jb.Objective(paired, coupling="group", hyper={"scale": 2000.0}),
        regression(),
        {"group": np.arange(500) % 4},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    objective, data, params = CASES[name]
    rng = np.random.default_rng(0)
    point = {
        "learning_rate": np.float64(0.2),
        "reg_lambda": np.float64(2.0),
        "sample_weight": rng.uniform(1, 2, 500),
        "hyper": {key: np.float64(value) for key, value in objective.hyper.items()},
    }
    point |= {
        key: np.float64(params[key])
        for key in ("reg_alpha", "max_delta_step", "momentum")
        if key in params
    }
    with jax.enable_x64(True):
        task = F.prepare(objective, *data, n_estimators=20, max_depth=2, **params)

        def held_out_loss(point):
            ensemble = F.fit(task.replace(**point))
            margins = F.predict(ensemble, X_new).reshape(300, -1)
            return jnp.mean((margins - y_new[:, None]) ** 2), ensemble.trees.splits

        evaluate = jax.jit(jax.value_and_grad(held_out_loss, has_aux=True))
        (_, splits), gradient = evaluate(point)
        leaves, structure = jax.tree.flatten(point)
        for index, (path, slope) in enumerate(jax.tree.leaves_with_path(gradient)):
            step = 1e-7 * leaves[index] * rng.choice([-1, 1], np.shape(slope))
            moved = (
                [*leaves[:index], leaves[index] + own, *leaves[index + 1 :]]
                for own in (step, -step)
            )
            (above, upper), (below, lower) = (
                evaluate(structure.unflatten(own))[0] for own in moved
            )
            assert (upper == splits).all() and (lower == splits).all()
            assert abs(above - below) > 1e-13, path
            assert float(np.sum(slope * step)) == pytest.approx(
                float(above - below) / 2, rel=2e-4, abs=1e-15
            ), path


def test_a_fit_that_fails_predicts_nan():
    task = F.prepare(squared, *regression(), update="newton", n_estimators=8, max_depth=2)
    ensemble = F.fit(task.replace(learning_rate=1e20))
    assert np.isnan(F.predict(ensemble, X_new)).all()
    with pytest.raises(FloatingPointError):
        F.to_model(ensemble, squared, jb.Dataset(*regression()))


def test_refusals():
    X, y = regression()
    task = F.prepare(squared, X, y, update="newton", n_estimators=8, max_depth=2)
    for error, match, changes in [
        (TypeError, "only in prepare", {"max_depth": 2}),
        (ValueError, "prepared without", {"momentum": 0.5}),
        (ValueError, "learning_rate", {"learning_rate": -1}),
        (ValueError, "shape", {"reg_lambda": np.ones(8)}),
        (ValueError, "hyper", {"hyper": {"gamma": 1.0}}),
        (ValueError, "negative", {"sample_weight": -np.ones(500)}),
    ]:
        with pytest.raises(error, match=match):
            task.replace(**changes)
    with pytest.raises(ValueError, match="x64"):
        F.prepare(squared, X, y.astype(float) + 1.7e9)
    days = 20240100 + np.arange(500)[:, None] % 8 * np.ones((1, 4), int)
    data = jb.Dataset(days, days[:, 0] % 2)
    ensemble = F.fit(F.prepare(squared, data, update="newton", n_estimators=60, learning_rate=0.5))
    with pytest.raises(TypeError, match="binned"):
        F.predict(ensemble, days)
    np.testing.assert_allclose(F.predict(ensemble, F.binned(data, days)), data.y, atol=0.01)


def test_vector_leaves_are_those_of_train():
    data = jb.Dataset(regression()[0], regression()[0][:, :2])
    params = {"n_estimators": 5, "multi_strategy": "multi_output_tree"}
    objective = jb.objectives.squared_error(2)
    found = F.predict(F.fit(F.prepare(objective, data, **params)), data.X)
    np.testing.assert_allclose(
        found, jb.train(objective, data, **params).predict(data.X), atol=1e-5
    )
    assert np.std(found - data.y) < 0.8 * np.std(data.y)
