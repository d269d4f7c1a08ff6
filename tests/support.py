"""Data and losses that many tests share. Equal shapes and losses share compiled code."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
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


@contextlib.contextmanager
def recorded_compilations():
    events = []

    def listen(event, seconds, **details):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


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


def table(n_rows=1000, seed=0, n_shops=30):
    """A pandas frame with the usual kinds of column, and labels that depend on all of them."""
    import pandas as pd

    rng, effect = np.random.default_rng(seed), np.random.default_rng(9).normal(size=n_shops)
    shop, size = rng.integers(0, n_shops, n_rows), rng.integers(0, 3, n_rows)
    day, price = rng.integers(0, 90, n_rows), rng.normal(size=n_rows).round(1)
    count, is_open = rng.integers(0, 6, n_rows), rng.random(n_rows) < 0.5
    y = effect[shop] + (size == 1) + day / 90 + price * is_open + count / 4
    frame = pd.DataFrame(
        {
            "shop": pd.Series([f"shop {own}" for own in shop]).mask(shop == 3),
            "size": pd.Categorical.from_codes(size, ["small", "medium", "large"]),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": np.where(price == 0.3, np.nan, price),
            "count": pd.Series(count, dtype="Int64").mask(count == 5),
            "open": is_open,
        }
    )
    return frame, y + 0.1 * rng.normal(size=n_rows)


def sparse_table(n_rows=3000, seed=0):
    """One-hot columns that bundle, scattered ones that do not, full ones and empty ones."""
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, [12, 150], (n_rows, 2))
    one_hot = [
        np.eye(12)[levels[:, 0]] * rng.integers(-2, 3, (n_rows, 1)),
        np.eye(150)[levels[:, 1]],
    ]
    scattered = rng.normal(size=(n_rows, 30)) * (rng.random((n_rows, 30)) < 0.04)
    X = np.hstack([*one_hot, scattered, rng.normal(size=(n_rows, 2)), np.zeros((n_rows, 2))])
    y = X @ np.random.default_rng(9).normal(size=X.shape[1]) + 0.1 * rng.normal(size=n_rows)
    X[(rng.random(X.shape) < 0.1) & (X != 0) & (np.arange(X.shape[1]) % 3 == 0)] = np.nan
    return X.astype(np.float32), y
