"""Odd tables and forged model files. `test_bounds.py` runs these with Numba's bounds checks on."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import jaxboost as jb
from jaxboost.model.storage import _digest
from tests.support import sparse_table, squared, table

PARAMS = {"update": "newton", "n_estimators": 3, "learning_rate": 0.7, "max_depth": 9}


def resealed(arrays, path):
    """A file whose digest has been forged to match, so that only its structure can betray it."""
    arrays = {name: own for name, own in arrays.items() if name != "digest"}
    np.savez(path, **arrays, digest=_digest(arrays))
    return path


def walk(model, X):
    """Margins by a plain descent of the table of nodes."""
    forest, total = model.forest, np.full(len(X), model.intercept[0], float)
    for row, values in enumerate(X):
        for start in forest.starts[:-1]:
            node = start
            while forest.left[node]:
                value, threshold = values[forest.feature[node]], forest.threshold[node]
                if forest.categories[node].any():
                    bit = 255 if np.isnan(value) else int(np.clip(value - threshold + 1, 0, 255))
                    side = int(forest.categories[node, bit // 8]) >> bit % 8 & 1
                else:
                    side = not forest.missing_left[node] if np.isnan(value) else value >= threshold
                node = start + forest.left[node] + side
            total[row] += forest.value[node, 0]
    return total


def odd_table(rng):
    n_rows, n_columns = rng.choice([1, 2, 33, 512, 513]), rng.choice([1, 3, 35])
    X = rng.integers(-3, 4, (2 * n_rows, n_columns)) * (rng.random((2 * n_rows, n_columns)) < 0.4)
    X = X.astype(rng.choice(["f2", "f4", ">f8", "i1", "u2", "i8", "?"]))
    if X.dtype.kind == "f":
        X[:, 0] = rng.choice([np.nan, np.inf, -np.inf, 1.5], 1 if rng.random() < 0.3 else len(X))
    X = np.asarray(X, order=rng.choice(["C", "F"]))[:: rng.choice([2, -2])]
    X.flags.writeable = False
    return X


def check_fit(X, y, plain=None, **params):
    model = jb.train(squared, X, y, **PARAMS | params)
    found, plain = model.predict(X), model.encode(X) if plain is None else plain
    np.testing.assert_allclose(found[:100], walk(model, plain[:100].astype(float)), atol=1e-5)
    loss = model.history["train"]["loss"][-1]
    np.testing.assert_allclose(np.mean(squared(found, y)), loss, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(model.contributions(X).sum(axis=1), found, atol=1e-4)
    assert model.leaves(X).shape == (len(y), 3)
    return model


def check_forgery(rng, arrays, frame, path):
    """Whatever one entry is changed to, the file is refused or is a forest like any other."""
    name = rng.choice(
        ["sizes", "left", "feature", "threshold", "missing_left", "categories", "cover"]
    )
    forged = arrays[name].copy()
    values = [0, 1, 2, 5, 255, -1, 2**31 - 1] + [np.nan, np.inf] * (forged.dtype.kind == "f")
    forged.flat[rng.integers(forged.size)] = np.array(values[rng.integers(len(values))]).astype(
        forged.dtype
    )
    forged = forged[:-1] if rng.random() < 0.05 else forged
    try:
        model = jb.load(resealed(arrays | {name: forged}, path))
    except ValueError:
        return True
    found = model.predict(frame)
    np.testing.assert_allclose(found, walk(model, model.encode(frame)), atol=1e-5)
    np.testing.assert_allclose(model.contributions(frame).sum(axis=1), found, atol=1e-4)
    assert model.dump()
    return False


def main(n_tables=12, n_forgeries=150):
    rng = np.random.default_rng(0)
    for _ in range(n_tables):
        X = odd_table(rng)
        y = rng.normal(size=len(X))
        if rng.random() < 0.3:
            check_fit(sparse.csr_array(X.astype("f4")), y, X)
        else:
            check_fit(X, y)
    X, y = sparse_table(20_000)
    check_fit(sparse.csr_array(X), y, X, max_bin=600)
    frame, y = table(20_000, n_shops=700)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.npz"
        check_fit(frame, y, max_depth=3).save(path)
        with np.load(path) as archive:
            arrays = dict(archive)
        refused = sum(check_forgery(rng, arrays, frame[:20], path) for _ in range(n_forgeries))
    assert 0.1 * n_forgeries < refused < 0.9 * n_forgeries
