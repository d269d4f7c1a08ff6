"""Checkpoints and sweep results that version 0.1.0 wrote are resumed.

Their keys depend on the version of JAX and on the processor, so that version's code, from the
repository's history, writes them afresh.
"""

import io
import sqlite3
import subprocess
import tarfile

import numpy as np
import pytest

import jaxboost as jb
from tests.support import ROOT, run_python

RELEASE = "c8b8107"
CALLS = """
import numpy as np
import jaxboost as jb

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 3))
X[:, 2] = np.minimum(X[:, 2], 0)  # a heavy value, around which bins are now shared out otherwise
y = X[:, 0] + np.sin(3 * X[:, 2]) + 0.3 * rng.normal(size=600)

def fit(path, **more):
    held_out = {"eval_set": (X[500:], y[500:]), "metrics": "mae", "n_estimators": 12}
    return jb.train("reg:pseudohubererror", X[:500], y[:500], checkpoint=path, **held_out | more)

def sweep(path, rates):
    settings = {"cv": 2, "n_estimators": 5, "results": path, "update": "gradient"}
    return jb.sweep("reg:squarederror", X, y, grid={"learning_rate": rates}, **settings)
"""
WRITE = """
import sys
sys.path.insert(0, sys.argv[1])
{calls}
assert jb.__file__.startswith(sys.argv[1])
folder = sys.argv[1]

def crash(progress):
    if progress.round == 5:
        raise InterruptedError

try:
    fit(folder + "/half.npz", checkpoint_seconds=0, callbacks=crash)
except InterruptedError:
    np.save(folder + "/predictions", fit(folder + "/whole.npz").predict(X))
np.save(folder + "/scores", sweep(folder + "/sweep.db", [0.1, 0.3]).table["score"])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "jaxboost"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no history from which to take the release")
    path = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(path, filter="data")
    run_python(WRITE.format(calls=CALLS), path)
    return path


@pytest.fixture(scope="module")
def calls():
    names = {}
    exec(CALLS, names)
    return names


def test_checkpoints(folder, calls):
    expected = np.load(folder / "predictions.npy")
    np.testing.assert_array_equal(jb.load(folder / "whole.npz").predict(calls["X"]), expected)
    assert jb.load(folder / "half.npz").n_rounds == 5
    with pytest.raises(ValueError, match="no checkpoint of this fit"):
        calls["fit"](folder / "half.npz", learning_rate=0.2)
    for name in ("whole.npz", "half.npz", "half.npz"):
        np.testing.assert_allclose(
            calls["fit"](folder / name).predict(calls["X"]), expected, atol=1e-6
        )


def test_sweep_results(folder, calls):
    scores = calls["sweep"](folder / "sweep.db", [0.1, 0.3, 0.5]).table["score"]
    np.testing.assert_allclose(scores[:4], np.load(folder / "scores.npy"), rtol=1e-6)
    file = sqlite3.connect(folder / "sweep.db")
    assert file.execute("SELECT count(*) FROM members_1").fetchone() == (6,)
    file.close()
