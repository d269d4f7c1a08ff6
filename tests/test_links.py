"""A model's inverse link never changes unasked."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.model import link_trace
from jaxboost.model.link import Link, apply_in_numpy
from jaxboost.objectives.links import NAMED_LINKS
from jaxboost.objectives.objective import call_with
from tests.support import classification, log_loss, regression, run_python, squared

X, Y = regression()
CLASSES = classification()[1]
SCALE = 2.0


def scaled(margin):
    """Pickled by its name, and so without the global that it reads."""
    return SCALE * margin


def fit(link, **options):
    return jb.train(squared, X, Y, inverse_link=link, n_estimators=3, **options)


def margins_of(model):
    return model.predict(X, output_margin=True)


def repickled(model):
    return pickle.loads(pickle.dumps(model))


COPIERS = [copy.copy, copy.deepcopy, repickled, lambda model: repickled(repickled(model))]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_ignores_edits_to_a_closure_or_a_global(copier, monkeypatch):
    scale = [2.0]
    models = [fit(lambda margin: margin * scale[0]), fit(scaled)]
    early_copies = [copier(model) for model in models]
    scale[0] = 100.0
    monkeypatch.setitem(globals(), "SCALE", 100.0)
    for model in [*early_copies, *map(copier, models)]:
        np.testing.assert_allclose(model.predict(X), 2 * margins_of(model), rtol=1e-6)
        np.testing.assert_allclose(jax.jit(model.as_jax())(X), model.predict(X), atol=1e-6)


def test_two_restored_links_are_kept_apart_and_pickle_again(monkeypatch):
    double = fit(scaled)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    triple = fit(scaled)
    monkeypatch.delitem(globals(), "SCALE")
    for factor, model in ((2, repickled(double)), (3, repickled(triple))):
        np.testing.assert_allclose(model.predict(X), factor * margins_of(model), rtol=1e-6)
        np.testing.assert_array_equal(repickled(model).predict(X), model.predict(X))


def test_a_pickle_keeps_its_link_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 5.0)  # the other process imports it as 2
    (tmp_path / "model").write_bytes(pickle.dumps(fit(scaled)))
    code = """
        import pickle, sys
        model, row = pickle.load(open(sys.argv[1], "rb")), [[0.5, 0.5, 0.5, 0.5]]
        print(model.predict(row)[0] / model.predict(row, output_margin=True)[0])
    """
    assert float(run_python(code, tmp_path / "model")[0]) == pytest.approx(5)


def test_under_another_jax_a_pickle_works_or_names_the_change(monkeypatch):
    model = fit(scaled)
    pickled = pickle.dumps(model)
    monkeypatch.setattr(link_trace, "_jax_in_use", lambda: "another")
    monkeypatch.setitem(globals(), "SCALE", np.float32([2])[0] * jnp.ones(()))  # another jaxpr
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X), model.predict(X))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(ValueError, match="a variable that it reads has changed"):
        pickle.loads(pickled).predict(X)


def test_loading_refuses_another_link_for_a_named_one(tmp_path):
    model = fit(jax.nn.sigmoid)
    model.save(tmp_path / "model")
    for other in (jb.objectives.poisson(), jb.Objective(squared, inverse_link=scaled)):
        with pytest.raises(ValueError, match="trained with the inverse link 'sigmoid'"):
            jb.load(tmp_path / "model", other)
    rewritten = jb.Objective(squared, inverse_link=lambda margin: 1 / (1 + jnp.exp(-margin)))
    for same in (jb.objectives.logistic(), rewritten, jb.Objective(squared)):
        np.testing.assert_array_equal(
            jb.load(tmp_path / "model", same).predict(X), model.predict(X)
        )


def test_loading_knows_a_users_link_again(tmp_path, monkeypatch):
    def link(margin, exposure):
        return exposure * jnp.minimum(SCALE * margin, 500)

    extras = {"exposure": 1 + X[:, 0] ** 2}
    model = fit(link, extras=extras)
    model.save(tmp_path / "first")
    jb.load(tmp_path / "first").save(tmp_path / "model")  # saved again without the function
    others = [
        jnp.exp,
        scaled,
        lambda margin, exposure: exposure * jnp.minimum(SCALE * margin, 400),
        lambda margin, offset: margin + offset,
    ]
    for other in others:
        with pytest.raises(ValueError, match="not the one that the model was trained with"):
            jb.load(tmp_path / "model", jb.Objective(squared, inverse_link=other))

    objective = jb.Objective(squared, inverse_link=link)
    loaded = jb.load(tmp_path / "model", objective)
    monkeypatch.setitem(globals(), "SCALE", 2.1)
    np.testing.assert_array_equal(loaded.predict(X, extras=extras), model.predict(X, extras=extras))
    with pytest.raises(ValueError, match="a variable that it reads has changed"):
        jb.load(tmp_path / "model", objective)


def test_a_bare_loss_continues_with_the_models_link():
    first = jb.train(log_loss, X, CLASSES, inverse_link=jax.nn.sigmoid, n_estimators=3)
    whole = jb.train(log_loss, X, CLASSES, inverse_link=jax.nn.sigmoid, n_estimators=6)
    for loss in (log_loss, jb.Objective(log_loss)):
        continued = jb.train(loss, X, CLASSES, init_model=first, n_estimators=3)
        np.testing.assert_array_equal(continued.predict(X), whole.predict(X))
    # These two ask for another.
    raw = jb.train("binary:logitraw", X, CLASSES, init_model=first, n_estimators=0)
    np.testing.assert_array_equal(raw.predict(X), margins_of(first))
    other = jb.train(log_loss, X, CLASSES, init_model=first, n_estimators=0, inverse_link=scaled)
    np.testing.assert_array_equal(other.predict(X), 2 * margins_of(first))


def test_a_users_link_is_continued_as_it_was(monkeypatch):
    extras = {"exposure": 1 + X[:, 0] ** 2}
    first = fit(lambda margin, exposure: exposure * scaled(margin), extras=extras)
    monkeypatch.setitem(globals(), "SCALE", 100.0)
    for is_wide, earlier in ((False, first), (False, repickled(first)), (True, first)):
        with jax.enable_x64(is_wide):
            model = jb.train(squared, X, Y, extras=extras, init_model=earlier, n_estimators=0)
        expected = 2 * extras["exposure"] * margins_of(model)
        np.testing.assert_allclose(model.predict(X, extras=extras), expected, rtol=1e-5)


def test_a_link_with_two_sums_that_share_a_factor():
    """JAX 0.10, left to itself, gives about 1e31 here."""

    def link(margin, first, second):
        factor = jnp.stack([margin, 2 * margin])[:, None, None]
        return (factor * first).sum(axis=0) + (factor * second).sum(axis=0)

    first, second = np.random.default_rng(0).random((2, len(X), 2, 1, 64), np.float32)
    extras = {"first": first, "second": second}
    model = fit(link, extras=extras)
    both = first + second
    expected = margins_of(model)[:, None, None] * (both[:, 0] + 2 * both[:, 1])
    np.testing.assert_allclose(model.predict(X, extras=extras), expected, atol=1e-5)
    for predict in (model.as_jax(), jax.jit(model.as_jax())):
        np.testing.assert_allclose(predict(X, extras=extras), expected, atol=1e-5)


@pytest.mark.parametrize("name", NAMED_LINKS)
def test_each_named_link_is_the_same_in_numpy(name):
    n_outputs = 2 if name in ("argmax", "location_and_scale", "softmax", "sort") else 1
    margins = np.random.default_rng(0).normal(0, 3, (n_outputs, 50)).astype(np.float32)
    params = {"log_gaps": np.float32([0.3, -1])}
    expected = jax.jit(
        jax.vmap(lambda row: call_with(NAMED_LINKS[name], (row,), {"params": params}))
    )(margins.T.squeeze())
    found = apply_in_numpy(Link(NAMED_LINKS[name], {}, {}), margins, params, params["log_gaps"])
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
