"""A table of two columns with eight levels each, which any correct fit learns almost exactly."""

import numpy as np
import pandas as pd

import jaxboost as jb
from tests.support import squared

_rng = np.random.default_rng(0)
LEVEL = _rng.integers(0, 8, 1000)
OTHER = _rng.integers(0, 8, 1000).astype(float)
TABLE = np.column_stack([LEVEL, OTHER])
Y = np.array([3, -2, 5, 0, 1, -4, 7, 2.0])[LEVEL] + 0.1 * OTHER


def frame(column):
    return pd.DataFrame({"a": column, "b": OTHER})


def fit(X, y=Y, **params):
    return jb.train(squared, X, y, update="newton", n_estimators=30, learning_rate=0.5, **params)


def assert_fits(predictions):
    np.testing.assert_allclose(predictions, Y, atol=0.05)
