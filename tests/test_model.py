"""Prediction and the model file."""

import json
import pickle
import signal

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxboost as jb
from jaxboost.model import storage
from tests.models import write
from tests.odd_inputs import resealed
from tests.support import (
    ROOT,
    assert_same_trees,
    classification,
    python,
    regression,
    squared,
    table,
)


def walked(model, X):
    """Margins by following `Forest`'s description, one row and tree at a time."""
    margins = np.tile(model.intercept.astype(np.float64), (len(X), 1))
    for index in range(len(model.forest.sizes)):
        tree = model.forest.trees(index, index + 1)
        width = tree.value.shape[1]
        for margin, row in zip(margins, X, strict=True):
            node = 0
            while tree.left[node]:
                value = row[tree.feature[node]]
                node = tree.left[node] + (
                    not tree.missing_left[node]
                    if np.isnan(value)
                    else value >= tree.threshold[node]
                )
            margin[index * width % model.n_outputs :][:width] += tree.value[node]
    return margins


@pytest.fixture(scope="module")
def model():
    X, y = classification(n_classes=3, missing=0.1)
    return jb.train(
        "multi:softprob",
        X,
        y,
        eval_set=classification(seed=1, n_classes=3),
        early_stopping_rounds=3,
        learning_rate=0.5,
    )


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    model.save(path)
    return path


@pytest.mark.parametrize(
    "params",
    [{}, {"max_depth": 12, "min_child_weight": 0}, {"multi_strategy": "multi_output_tree"}],
    ids=str,
)
def test_predict_against_a_plain_walk(params):
    X, y = regression(2000, missing=0.1)
    y = np.where(np.isnan(X[:, 0]), 9, y)
    model = jb.train("reg:squarederror", X, np.column_stack([y, -(y**2)]), n_estimators=4, **params)
    assert np.isnan(model.forest.threshold).any() and model.forest.missing_left.any()
    new = np.vstack(
        [X[:300], regression(300, 1, 0.2)[0], np.full((1, 4), np.inf), np.full((1, 4), -np.inf)]
    )
    expected = walked(model, new)
    for n_rows in (0, 1, 15, 16, 513, len(new)):
        np.testing.assert_allclose(model.predict(new[:n_rows]), expected[:n_rows], atol=1e-4)


def test_large_batches_equal_small_ones(model):
    X = regression(300_001, missing=0.1)[0]
    np.testing.assert_allclose(model.predict(X)[::1000], model.predict(X[::1000]), rtol=1e-6)


def test_iteration_ranges_add_up(model):
    X = regression()[0]
    head, tail, whole = (
        model.predict(X, output_margin=True, iteration_range=rounds) - model.intercept
        for rounds in [(0, 2), (2, 5), (0, 5)]
    )
    np.testing.assert_allclose(head + tail, whole, atol=1e-5)
    with pytest.raises(ValueError, match="iteration_range"):
        model.predict(X, iteration_range=(0, 1000))
    with pytest.raises(ValueError, match="3 features, but the training data had 4"):
        model.predict(X[:, :3])


def test_the_link_takes_extras_and_is_frozen():
    X, y = regression()
    factor = 2.0
    model = jb.train(
        squared,
        X,
        y,
        extras={"size": np.arange(500)},
        inverse_link=lambda margin, size: factor * jnp.stack([margin, size * 1.0]),
    )
    factor = 5.0
    expected = 2 * np.column_stack([model.predict(X, output_margin=True), y])
    np.testing.assert_allclose(model.predict(X, extras={"size": y}), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"needs extras\['size'\]"):
        model.predict(X)


@pytest.mark.parametrize("way", ["file", "pickle"])
def test_round_trip(model, saved, way):
    loaded = jb.load(saved) if way == "file" else pickle.loads(pickle.dumps(model))
    assert_same_trees(loaded, model)
    np.testing.assert_equal(loaded.history, model.history)
    assert repr(loaded) == repr(model) and loaded.best_iteration < loaded.n_rounds - 1
    np.testing.assert_array_equal(loaded.predict(regression()[0]), model.predict(regression()[0]))


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("no space left")

    path = tmp_path / "model"
    path.write_bytes(b"old")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        model.save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_what_a_killed_save_left_is_removed(saved, tmp_path):
    code = """
        import os, signal, sys, jaxboost as jb
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        jb.load(sys.argv[1]).save(sys.argv[2])
    """
    path = tmp_path / "model[1]"
    with python(code, saved, path) as process:
        assert process.wait(timeout=100) == -signal.SIGKILL
    (draft,) = tmp_path.iterdir()
    for other in ("model1", "model", "model[1].npz"):
        storage.remove_drafts(tmp_path / other)
    assert draft.exists()
    storage.remove_drafts(path)
    assert not draft.exists()
    jb.load(saved).save(tmp_path / ("long" * 63))


@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
@settings(max_examples=300)
def test_a_damaged_file_is_refused_or_unharmed(model, saved, place, flip):
    data = bytearray(saved.read_bytes())
    data[int(place * len(data))] ^= flip
    damaged = saved.with_name("damaged")
    damaged.write_bytes(data if flip else data[: int(place * len(data))])
    try:
        loaded = jb.load(damaged)
    except ValueError as error:
        assert "not a jaxboost model that can be read" in str(error)
    else:
        assert_same_trees(loaded, model)


def newer(header):
    return np.frombuffer(
        json.dumps(json.loads(header.tobytes()) | {"version": 99}).encode(), np.uint8
    )


@pytest.mark.parametrize(
    ("name", "alter", "message"),
    [
        ("header", newer, "upgrade jaxboost"),
        ("left", lambda left: left * 1000, "children"),
        ("left", lambda left: np.minimum(left, 1), "children"),
        ("feature", lambda feature: feature + 4, "features"),
        ("sizes", lambda sizes: sizes + 2, "node counts"),
        ("categories", lambda own: np.ones((len(own), 32), np.uint8), "categorical splits"),
        ("value", lambda value: value * np.nan, "values"),
        ("gain", lambda gain: gain.astype(object), "pickle"),
    ],
)
def test_an_altered_file_is_refused(saved, tmp_path, name, alter, message):
    with np.load(saved) as archive:
        arrays = {**archive, name: alter(archive[name])}
    np.savez(tmp_path / "altered.npz", **arrays)
    with pytest.raises(ValueError, match=r"altered since|upgrade|pickle"):
        jb.load(tmp_path / "altered.npz")
    with pytest.raises(ValueError, match=message):
        jb.load(resealed(arrays, tmp_path / "altered.npz"))


def test_a_file_of_format_2_has_its_history():
    model, (frame, y) = jb.load(ROOT / "tests/models/version2.npz"), table(200)
    loss = np.mean(squared(model.predict(frame), y))
    assert loss == pytest.approx(model.history["train"]["loss"][-1]) == pytest.approx(0.6040518)


@pytest.mark.parametrize("name", write.KINDS)
def test_released_files_predict_and_explain_as_they_did(name, tmp_path):
    folder, (make, _, _) = ROOT / "tests/models/format2", write.KINDS[name]
    model = jb.load(folder / f"{name}.npz")
    model.save(tmp_path / "again")
    copies = [model, jb.load(tmp_path / "again")]
    if name == "frame":
        copies.append(pickle.loads((folder / "frame.pickle").read_bytes()))
    with np.load(folder / f"{name}_results.npz") as expected:
        for copy in copies:
            for key, found in write.results(copy, make).items():
                np.testing.assert_allclose(found, expected[key], rtol=1e-6, atol=1e-7, err_msg=key)
