"""Update rules, samplers, learners and combiners that are written outside the package."""

import dataclasses
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from experiments.own_parts import RmsProp, with_columns
from jaxboost import functional as F
from tests.support import assert_same_trees, constant, regression, squared

X, Y = regression()
SHORT = {"n_estimators": 8, "max_depth": 3}


def test_a_rule_with_state_matches_a_plain_loop():
    assert len(inspect.getsourcelines(RmsProp)[0]) < 40
    params = {"update": RmsProp(0.7), "base_score": 5, "learning_rate": 0.5, "reg_lambda": 2}
    model = jb.train(squared, constant(500), Y, n_estimators=6, **params)
    margin, mean_square, steps = 5.0, (5.0 - Y) ** 2, []
    for _ in range(6):
        mean_square = 0.7 * mean_square + 0.3 * (margin - Y) ** 2
        steps.append(-0.5 * (margin - Y).sum() / ((np.sqrt(mean_square) + 1e-6).sum() + 2))
        margin += steps[-1]
    np.testing.assert_allclose(model.predict(constant(1)), margin, rtol=1e-5)
    np.testing.assert_allclose(model.history["update"]["longest"], np.abs(steps), rtol=1e-4)


def test_it_resumes_and_continues(tmp_path):
    params = {**SHORT, "update": RmsProp()}
    expected = jb.train(squared, X, Y, **params)

    def crash(progress):
        if progress.round == 4:
            raise InterruptedError

    saving = {"checkpoint": tmp_path / "fit", "checkpoint_seconds": 0}
    with pytest.raises(InterruptedError):
        jb.train(squared, X, Y, **params, **saving, callbacks=crash)
    with pytest.raises(ValueError, match="no checkpoint of this fit"):
        jb.train(squared, X, Y, **params | {"update": RmsProp(0.5)}, **saving)
    assert_same_trees(jb.train(squared, X, Y, **params, **saving), expected)

    half = params | {"n_estimators": 4}
    jb.train(squared, X, Y, **half).save(tmp_path / "half")
    assert_same_trees(
        jb.train(squared, X, Y, **half, init_model=jb.load(tmp_path / "half")), expected
    )


def test_it_sweeps_and_is_differentiated():
    splits = [(np.arange(400), np.arange(400, 500))]
    rules = [RmsProp(0.5), RmsProp()]
    plain = {**SHORT, "early_stopping_rounds": None}
    table = jb.sweep(squared, X, Y, grid={"update": rules}, cv=splits, **plain).table
    data = jb.Dataset(X, Y)
    for rule, score in zip(rules, table["score"], strict=True):
        model = jb.train(squared, data.subset(splits[0][0]), update=rule, **SHORT)
        assert score == pytest.approx(squared(model.predict(X[400:]), Y[400:]).mean(), rel=1e-4)

    task = F.prepare(squared, data, update=RmsProp(), n_estimators=2, max_depth=1)
    last_loss = jax.jit(
        jax.value_and_grad(lambda rate: F.fit(task.replace(learning_rate=rate)).losses[-1])
    )
    difference = (last_loss(0.101)[0] - last_loss(0.099)[0]) / 0.002
    assert last_loss(0.1)[1] == pytest.approx(float(difference), rel=0.01)


SHRINKAGE = 1.0


class Shrunk(RmsProp):
    def choose_step(self, loss, margins, fitted, state, hyper):
        return jb.Step(SHRINKAGE * fitted.values), state


def test_an_edited_rule_is_never_stale(monkeypatch):
    def move():
        return jb.train(squared, X, Y, update=Shrunk(), n_estimators=1, base_score=0).predict(X)

    whole_step = move()
    monkeypatch.setitem(globals(), "SHRINKAGE", 0.25)
    np.testing.assert_array_equal(move(), whole_step / 4)


def counting_rule(name):
    """Each call defines its classes anew, as running a notebook's cell again does."""

    class Count(NamedTuple):
        rounds: int

    class Counting:
        def init(self, loss, margins):
            return Count(0)

        def approximate(self, loss, margins, state, hyper):
            # It anneals the loss through its `hyper`.
            annealed = loss.with_rows(loss.rows._replace(hyper={"goal": 1.0 + state.rounds}))
            quadratic = jb.Quadratic(annealed.gradient(margins), jnp.ones_like(margins))
            return quadratic, Count(state.rounds + 1)

        def choose_step(self, loss, margins, fitted, state, hyper):
            return jb.Step(fitted.values, {name: state.rounds}), state

    return Counting()


def test_a_rule_can_be_defined_again_and_renamed():
    objective = jb.Objective(lambda pred, y, goal: squared(pred, goal), hyper={"goal": 0.0})
    for name in ("count", "count", "tally"):
        model = jb.train(objective, X, Y, update=counting_rule(name), n_estimators=3, reg_lambda=0)
        assert model.history["update"][name].tolist() == [1, 2, 3]
        np.testing.assert_allclose(model.predict(X), 3, rtol=1e-5)


class Differentiating(RmsProp):
    """It looks inside the loss, so its round cannot be cut into stages."""

    def approximate(self, loss, margins, state, hyper):
        gradient, curvature = jax.jvp(loss.gradient, (margins,), (jnp.ones_like(margins),))
        return jb.Quadratic(gradient, curvature), state


def test_a_rule_may_differentiate_the_loss():
    model = jb.train(squared, X, Y, update=Differentiating(), **SHORT)
    assert_same_trees(model, jb.train(squared, X, Y, update="newton", **SHORT))


class Scrambled(RmsProp):
    def choose_step(self, loss, margins, fitted, state, hyper):
        return jb.Step(0.1 * fitted.values * (jnp.arange(fitted.values.shape[1]) % 3)[None]), state


def test_a_rule_cannot_break_a_monotone_constraint():
    model = jb.train(squared, X, Y, update=Scrambled(), monotone_constraints=[1, 0, 0, 0], **SHORT)
    line = np.repeat(X[:20, None], 50, axis=1)
    line[:, :, 0] = np.linspace(-3, 3, 50)
    rises = np.diff(model.predict(line.reshape(-1, 4)).reshape(20, 50))
    assert rises.min() >= -1e-6 and rises.max() > 0


def rule_with(**methods):
    return type("Broken", (RmsProp,), methods)()


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (RmsProp, TypeError, r"pass an instance, such as RmsProp\(\)"),
        (
            rule_with(init=lambda *a: 0, approximate=lambda *a: (jb.Quadratic(a[2], a[2]), 0.5)),
            TypeError,
            "from int32 into float32",
        ),
        (object(), TypeError, "init, approximate and choose_step"),
        (rule_with(approximate=lambda *a: (a[2], a[2])), TypeError, "a Quadratic and the state"),
        (
            rule_with(approximate=lambda *a: (jb.Quadratic(a[2][0], a[2]), a[3])),
            ValueError,
            "the gradient must have shape",
        ),
        (
            rule_with(choose_step=lambda *a: (jb.Step(a[2][0]), a[4])),
            ValueError,
            "values must have",
        ),
        (rule_with(choose_step=lambda *a: (jb.Step(a[3].values), 0)), ValueError, "the state"),
    ],
)
def test_mistakes_in_a_rule_are_named(update, error, message):
    with pytest.raises(error, match=message):
        jb.train(squared, X, Y, update=update)


class EvenRows:
    def draw(self, key, loss, margins, quadratic, hyper):
        return jnp.arange(margins.shape[1]) % 2 == 0


def test_a_sampler():
    plain = {**SHORT, "update": "newton", "base_score": 0}
    model = jb.train(squared, X, Y, row_sampler=EvenRows(), **plain)
    expected = jb.train(
        squared, X, Y, row_sampler=lambda key, g, h: jnp.arange(500) % 2 == 0, **plain
    )
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert not np.allclose(model.predict(X), jb.train(squared, X, Y, **plain).predict(X))


def test_columns_for_each_output():
    model = jb.train(jb.objectives.normal(), X, Y, learner=with_columns((0, 1), (3,)), **SHORT)
    margins = model.predict(X, output_margin=True)
    for column, moved_outputs in enumerate(
        [[True, False], [True, False], [False] * 2, [False, True]]
    ):
        shuffled = X.copy()
        shuffled[:, column] = X[::-1, column]
        has_moved = (model.predict(shuffled, output_margin=True) != margins).any(axis=0)
        assert has_moved.tolist() == moved_outputs
    with pytest.raises(ValueError, match="each of a round's 2 trees"):
        jb.train(jb.objectives.normal(), X, Y, learner=with_columns((0, 9), (3,)))


@dataclasses.dataclass
class Halving:
    """Adds half of each step, and says so if it `is_honest`."""

    usual: jb.Combiner
    is_honest: bool

    def __post_init__(self):
        self.moves_margins = True
        self.init, self.start, self.follow = self.usual.init, self.usual.start, self.usual.follow

    def add(self, start, fitted, step, state):
        combined = self.usual.add(start, fitted, jb.Step(step.values / 2), state)
        return combined if self.is_honest else combined._replace(step=step)


def test_a_combiner():
    plain = {**SHORT, "update": "newton", "eval_set": regression(seed=1)}
    model = jb.train(squared, X, Y, combiner=lambda usual: Halving(usual, True), **plain)
    expected = jb.train(squared, X, Y, learning_rate=0.05, **plain)
    assert_same_trees(model, expected)
    assert model.history["validation"]["loss"][-1] == expected.history["validation"]["loss"][-1]
    with pytest.raises(ValueError, match="differ from those of training"):
        jb.train(squared, X, Y, combiner=lambda usual: Halving(usual, False), **plain)
    with pytest.raises(ValueError, match="differ from those of training"):
        jb.train(
            squared, X, Y, combiner=lambda usual: Halving(usual, False), **plain, callbacks=bool
        )

    def standing_still(usual):
        combiner = Halving(usual, True)
        combiner.follow = lambda kernels, columns, held_out, *others: held_out
        return combiner

    curve = jb.train(squared, X, Y, combiner=standing_still, **plain).history["validation"]["loss"]
    assert np.ptp(curve) == 0


def test_auto_can_be_overruled():
    huber = jb.objectives.pseudo_huber()
    default = jb.train(huber, X, Y, **SHORT)
    assert_same_trees(jb.train(huber, X, Y, update=jb.Auto(), **SHORT), default)
    searched = jb.train(huber, X, Y, update=jb.Auto(is_smooth=False), **SHORT)
    assert (default.history["update"]["stretch"] <= 1 + 1e-6).all()
    assert (np.abs(searched.history["update"]["stretch"] - 1) > 0.01).any()
    continued = jb.train(huber, X, Y, update=jb.Auto(is_smooth=False), init_model=default, **SHORT)
    assert (np.abs(continued.history["update"]["stretch"][8:] - 1) > 0.01).any()
    with pytest.raises(ValueError, match="boldness must be a number"):
        jb.Auto(boldness=-1)
