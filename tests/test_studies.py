"""Sweeps and ablations against the same fits run alone."""

import dataclasses
import sqlite3
from typing import NamedTuple

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, TimeSeriesSplit

import jaxboost as jb
from jaxboost.studies import tables
from jaxboost.studies.grid import expand, label
from jaxboost.training import chunks
from jaxboost.training.compilation import stages
from jaxboost.training.fit import Fit
from jaxboost.training.prepare import prepare
from tests.support import classification, log_loss, regression, squared

SHORT = {"n_estimators": 40, "early_stopping_rounds": 3, "cv": 3}
QUICK = {**SHORT, "update": "newton", "max_depth": 3}


def alone(objective, data, split, **params):
    params = {name: value for name, value in params.items() if name != "cv"}
    watched = data.subset(split.validation)
    return jb.train(objective, data.subset(split.train), eval_set=watched, **params)


@pytest.mark.parametrize("batch_size", [None, 3], ids=["per core", "vmap"])
def test_members_equal_fits_run_alone(batch_size):
    X, y = classification(missing=0.1)
    weight = np.random.default_rng(0).integers(0, 3, 500)
    data, fixed = jb.Dataset(X, y, sample_weight=weight), {**SHORT, "subsample": 0.7}
    grid = {"loss.gamma": [0.5, 2.0], "max_depth": [2, 4], "learning_rate": 0.4}
    options = {"metric": "auc", "seeds": [1, 2], "batch_size": batch_size}
    found = jb.sweep(jb.objectives.focal(), data, grid=grid, **options, **fixed)
    assert len(found.table) == 24 and found.table["rounds_run"].nunique() > 3
    for row in found.table.to_dict("records"):
        split, objective = found.splits[row["fold"]], jb.objectives.focal(row["loss.gamma"])
        own = {"max_depth": row["max_depth"], "random_state": row["seed"], "learning_rate": 0.4}
        model = alone(objective, data, split, metrics=[], **own, **fixed)
        predictions = model.predict(X[split.test])
        assert (row["n_rounds"], row["rounds_run"]) == (model.best_iteration + 1, model.n_rounds)
        held_out = found.out_of_fold(row["setting"], row["seed"])[split.test]
        np.testing.assert_allclose(held_out, predictions, atol=1e-6 if batch_size else 0, rtol=0)
        auc = roc_auc_score(y[split.test], held_out, sample_weight=weight[split.test])
        assert row["score"] == pytest.approx(auc)
    means = found.table.groupby("setting")["score"].mean()
    assert found.best == found.settings[means.idxmax()] and found.best_score == means.max()
    assert len(found.plot().axes) == 2
    plt.close("all")


def test_one_compile_for_numbers_depths_and_folds(monkeypatch):
    stages.plans.clear()
    traces, step = [], chunks.step
    monkeypatch.setattr(chunks, "step", lambda *arguments: traces.append(1) or step(*arguments))
    objective = jb.Objective(lambda pred, y, k: 0.123 * k * (pred - y) ** 2, hyper={"k": 1})
    grid = {"loss.k": [1, 2], "max_depth": [2, 5], "subsample": [0.5, 1], "reg_lambda": [0, 9]}
    params = {**SHORT, "cv": TimeSeriesSplit(3), "update": "newton"}
    found = jb.sweep(objective, *regression(1500), grid=grid, metric="mae", **params)
    assert len(found.table) == 48 and len(traces) == 1


def grouped(pred, y, mask):
    return jnp.where(mask, pred - y, 0).sum() ** 2 + jnp.where(mask, (pred - y) ** 2, 0).sum()


@pytest.mark.parametrize("name", ["counts", "groups", "risk sets"])
def test_held_out_rows_never_touch_training(name):
    X, y = regression(240)
    objective, params = {
        "counts": (squared, {"min_child_samples": 9}),
        "groups": (jb.Objective(grouped, coupling="group"), {"group": np.arange(240) % 40}),
        "risk sets": (jb.objectives.cox(), {}),
    }[name]
    params |= {**QUICK, "cv": 2, "stratify": False}
    first = jb.sweep(objective, X, y, **params)
    split, spoilt = first.splits[0], y.copy()
    spoilt[split.test] = 7 * y[split.test][::-1]
    second = jb.sweep(objective, X, spoilt, **params)
    np.testing.assert_array_equal(first.out_of_fold()[split.test], second.out_of_fold()[split.test])
    assert first.table["score"][0] != second.table["score"][0]
    assert not np.array_equal(first.out_of_fold(), second.out_of_fold())
    if name == "groups":
        assert sum(len(set(rows % 40)) for rows in split) == 40


def test_extras_and_offsets_stay_with_their_rows():
    X, y = regression()
    shift, offset = np.random.default_rng(0).normal(0, 100, (2, 500)).astype(np.float32)
    objective = jb.Objective(
        lambda pred, y, shift: 0.5 * (pred + shift - y) ** 2,
        inverse_link=lambda pred, shift: pred + shift,
    )
    labels, columns = y + shift + offset, {"extras": {"shift": shift}, "base_margin": offset}
    found = jb.sweep(objective, X, labels, **columns, **QUICK)
    assert np.std(found.out_of_fold() - labels) < 0.6 * y.std()
    assert found.best_score == pytest.approx(
        np.mean(squared(found.out_of_fold(), labels)), rel=0.01
    )


def test_folds():
    X, y = regression()
    rare = np.arange(500) < 15
    splits = jb.sweep(squared, X, rare, **QUICK).splits
    assert [[rare[rows].sum() for rows in split] for split in splits] == [[8, 2, 5]] * 3
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(500))
    in_time = jb.sweep(squared, X, y, **QUICK | {"cv": TimeSeriesSplit(4)})
    assert np.isnan(in_time.out_of_fold()).tolist() == [True] * 100 + [False] * 400
    whole = jb.sweep(squared, X, y, **QUICK | {"early_stopping_rounds": None})
    assert len(whole.splits[0].train) == 333 and set(whole.table["n_rounds"]) == {40}


@pytest.mark.parametrize(
    ("error", "match", "params"),
    [
        (ValueError, "pass a metric", {"grid": {"loss.delta": [1, 2]}}),
        (ValueError, "pass a metric", {"grid": {"objective": [squared, log_loss]}}),
        (ValueError, "did you mean 'delta'", {"grid": {"loss.delt": [1]}}),
        (TypeError, "did you mean 'gamma'", {"grid": {"gama": [1]}}),
        (ValueError, "seeds", {"grid": {"random_state": [1, 2]}}),
        (ValueError, "learning_rate", {"grid": {"learning_rate": [0.1, -1]}}),
        (ValueError, "no values", {"grid": {"gamma": []}}),
        (ValueError, "grid sets it", {"grid": {"gamma": [1]}, "gamma": 2}),
        (ValueError, "direction", {"metric": lambda pred, y: 0}),
        (ValueError, "cv must be", {"cv": 1}),
        (ValueError, "a row in more", {"cv": [(range(400), range(399, 500))]}),
        (
            ValueError,
            "a group in more",
            {"cv": KFold(2).split(range(500)), "group": np.arange(500) % 9},
        ),
    ],
)
def test_refusals(error, match, params):
    with pytest.raises(error, match=match):
        jb.sweep(jb.objectives.huber(), *regression(), **params)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_member_that_diverges_harms_no_other(batch_size):
    data, fixed = regression(), {**QUICK, "batch_size": batch_size}
    found = jb.sweep(squared, *data, grid={"learning_rate": [1e20, 0.3]}, **fixed)
    assert found.table["diverged"].tolist() == [True] * 3 + [False] * 3
    assert "round" in found.table["error"][0] and found.best == {"learning_rate": 0.3}
    sound = jb.sweep(squared, *data, learning_rate=0.3, **QUICK)
    np.testing.assert_allclose(found.out_of_fold(), sound.out_of_fold(), atol=1e-6)
    with pytest.raises(FloatingPointError, match="every setting"):
        _ = jb.sweep(squared, *data, learning_rate=1e20, **QUICK).best


def test_resuming(tmp_path, monkeypatch):
    (X, y), path, fits, scale = regression(), tmp_path / "results", [], 0.5

    def run(X=X, y=y, most=99, **changes):
        fits.clear()

        def counted(*arguments):
            if len(fits) == most:
                raise KeyboardInterrupt
            fits.append(Fit(*arguments))
            return fits[-1]

        monkeypatch.setattr("jaxboost.studies.running.Fit", counted)
        params = {"grid": {"gamma": [0, 1]}, "results": path, "n_jobs": 1, **QUICK, **changes}
        return jb.sweep(lambda pred, y: scale * (pred - y) ** 2, X, y, **params), len(fits)

    with pytest.raises(KeyboardInterrupt):
        run(most=4)
    (resumed, n_fits), fresh = run(), run(results=None)[0]
    assert n_fits == 2 and resumed.table.drop(columns="seconds").equals(
        fresh.table.drop(columns="seconds")
    )
    assert run(metric="mae")[1] == 0 and run(grid={"gamma": [1, 2, 0]})[1] == 3
    assert run(y=y + (np.arange(500) == 7))[1] == 4  # in one fold the row is only scored
    assert run(X=X[::-1])[1] == run(split_seed=1)[1] == run(n_estimators=41)[1] == 6
    scale = 0.4
    assert run()[1] == 6
    scale = 0.5
    assert run()[1] == 0
    path.write_text("some notes of the user's, which are no database")
    with pytest.raises(ValueError, match="not a results file") as caught:
        run()
    assert isinstance(caught.value.__cause__, sqlite3.Error) and "notes" in path.read_text()


def test_ablation():
    X, y = regression()
    arms = {"gradient": {"update": "gradient"}, "newton": {"update": "newton"}}
    arms["$|stumps_"] = {
        "update": "newton",
        "max_depth": 1,
        "tune": {"learning_rate": [0.01, 0.02]},
    }
    tune = {"learning_rate": [0.01, 0.2, 1e20], "max_depth": [3]}
    found = jb.ablate(squared, X, y, arms=arms, tune=tune, **SHORT)
    table, scores = found.table, found.runs.pivot(index="fold", columns="arm", values="score")
    assert table.loc["newton", ["difference", "low", "high", "p_value"]].tolist() == [0, 0, 0, 1]
    assert table.loc["newton", "chosen"]["learning_rate"] == 0.2
    assert table.loc["$|stumps_", "notes"] == "learning_rate at its greatest; n_estimators reached"
    assert table.loc["newton", "notes"].endswith("1 of 3 settings diverged")
    gaps = scores["$|stumps_"] - scores["gradient"]
    interval = stats.t.interval(0.95, 2, gaps.mean(), gaps.std() * np.sqrt(1 / 3 + 1 / 2))
    np.testing.assert_allclose(
        table.loc["$|stumps_", ["low", "high"]].tolist(), interval, rtol=1e-4
    )
    for run in found.runs.itertuples():
        rivals = found.members.query("arm == @run.arm and fold == @run.fold")
        assert run.validation_score == rivals["validation_score"].min()
        curve = found.curves.query("arm == @run.arm and fold == @run.fold")
        assert (curve["round"].iloc[-1], curve["score"].iloc[-1]) == (run.n_rounds, run.score)
    split = found.splits[1]
    model = alone(squared, jb.Dataset(X, y), split, learning_rate=0.2, **QUICK)
    loss = np.mean(squared(model.predict(X[split.test]), y[split.test]))
    assert scores["newton"][1] == pytest.approx(loss, rel=1e-5)
    assert (
        r"| \$\|stumps\_ |" in found.to_markdown() and r"\$\textbar{}stumps\_ &" in found.to_latex()
    )
    figure = found.plot()
    figure.canvas.draw()
    assert [len(axis.lines) for axis in figure.axes[1:]] == [3, 3]
    plt.close(figure)


def test_text_stays_text_in_tables():
    cells = [["a_b", "c"], ["[x](y) <b>\n*z*", "50% & \\"]]
    assert tables.as_markdown(cells).splitlines()[::2] == [
        "| a_b | c |",
        r"| [x\](y) \<b\> \*z\* | 50% \& \\ |",
    ]
    assert r"50\% \& \textbackslash{} \\" in tables.as_latex(cells)


class Damped:
    """Newton's update with a constant added to the curvature."""

    def __init__(self, damping):
        self.damping = damping

    def init(self, loss, margins):
        return ()

    def approximate(self, loss, margins, state, hyper):
        terms = loss.expand(margins)
        return jb.Quadratic(terms.gradient, terms.curvature + self.damping), state

    def choose_step(self, loss, margins, fitted, state, hyper):
        return jb.Step(hyper.learning_rate * fitted.values), state


def test_update_objects_are_labelled_and_equal_autos_share_a_preparation(monkeypatch):
    preparations = []
    monkeypatch.setattr(
        "jaxboost.studies.trials.prepare", lambda job: preparations.append(job) or prepare(job)
    )
    X, y = regression()
    options = {"cv": [np.split(np.arange(len(y)), [400])], "n_estimators": 5, "max_depth": 2}
    updates = [jb.Auto(prior_strength=0), jb.Auto(prior_strength=0), Damped(0.5)]
    labels = ["Auto(prior_strength=0)", "Auto(prior_strength=0)", "Damped(damping=0.5)"]

    result = jb.sweep(squared, X, y, grid={"update": updates}, **options)
    assert list(result.table["update"]) == labels
    assert len(preparations) == 2
    assert not result.table["diverged"].any()

    ablation = jb.ablate(squared, X, y, arms=updates[1:], baseline=updates[2], tune={}, **options)
    assert list(ablation.table.index) == labels[1:]
    assert ablation.baseline == "Damped(damping=0.5)"
    assert list(ablation.table["score"]) == list(result.table["score"][1:])
    with pytest.raises(ValueError, match="two arms are called"):
        jb.ablate(squared, X, y, arms=updates)


def test_labels_of_rules_that_are_records():
    @dataclasses.dataclass
    class AsDataclass(Damped):
        damping: float

    class AsTuple(NamedTuple):
        damping: float
        init = Damped.init
        approximate = Damped.approximate
        choose_step = Damped.choose_step

    assert label(AsDataclass(2)) == "AsDataclass(damping=2)"
    (choices,) = expand({"update": AsTuple(2)})  # one value, although it is a tuple
    assert label(choices["update"]) == "AsTuple(damping=2)"
