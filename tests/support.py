"""Data and losses that many tests share. Equal shapes and losses share compiled code."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parent.parent


def squared(pred, y):
    return 0.5 * (pred - y) ** 2


def log_loss(pred, y):
    return jnp.logaddexp(0, pred) - y * pred


def regression(n_rows=500, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)).astype(np.float32)
    y = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * (X[:, 3] > 0) + 0.3 * rng.normal(size=n_rows)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y.astype(np.float32)


def classification(n_rows=500, seed=0, n_classes=2, missing=0.0):
    X, y = regression(n_rows, seed, missing)
    return X, np.digitize(y, np.linspace(-1.5, 1.5, n_classes + 1)[1:-1])


def column(*values):
    return np.array(values, np.float32)[:, None]


def constant(n_rows):
    return np.zeros((n_rows, 1), np.float32)


def assert_same_trees(first, second):
    np.testing.assert_array_equal(first.intercept, second.intercept)
    for name, ours, theirs in zip(first.forest._fields, first.forest, second.forest, strict=True):
        np.testing.assert_array_equal(ours, theirs, err_msg=name)


def python(code, *arguments, **environment):
    """Start code in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, text=True, **pipes)


def run_python(code, *arguments, **environment):
    process = python(code, *arguments, **environment)
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out, err
