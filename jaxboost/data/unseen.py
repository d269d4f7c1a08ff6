"""Binning rows that have missing values where the training rows had none.

Such a feature has no bin for them, and may have used all 256 for its values. So for these rows its
last cut moves to an extra feature, and the bin that this frees holds the missing values.
`trees.missing` reroutes the splits on that cut.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, Int64

from jaxboost.data.bins import Columns
from jaxboost.data.cuts import MAX_BINS, Cuts
from jaxboost.data.schema import Matrix
from jaxboost.data.sparse import SparseTable

LAST_CUT = MAX_BINS - 2  # of a feature that uses every bin


class WidenedColumns(NamedTuple):
    """Bins with extra features. They stand in for `Columns` when rows are routed through trees."""

    columns: Columns
    extra_features: Int32[Array, " features"]  # where each feature's last cut has moved to, or 0

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows


def columns_with_missing(
    X: Matrix, rows: slice | Int64[np.ndarray, " chosen"] = slice(None)
) -> Bool[np.ndarray, " columns"]:
    """Return which columns have a missing value in some of these rows."""
    if isinstance(X, SparseTable):
        return X[rows].columns_with_missing()
    if X.dtype.kind != "f":
        return np.zeros(X.shape[1], bool)
    is_missing = jax.numpy.isnan(X) if isinstance(X, jax.Array) else np.isnan(X)
    return np.asarray(is_missing[rows].any(axis=0))


def lacks_missing_bin(cuts: Cuts) -> Bool[np.ndarray, " features"]:
    """Return which features have no bin for missing values, though splits may send those left."""
    return cuts.is_complete & ~cuts.has_missing & ~cuts.is_categorical


def with_missing_bins(
    cuts: Cuts, chosen: Bool[np.ndarray, " features"]
) -> tuple[Cuts, Int32[np.ndarray, " features"]]:
    """Give the chosen features a bin for missing values.

    Returns the new cuts, and `WidenedColumns.extra_features`.
    """
    full = np.flatnonzero(chosen & (cuts.counts > LAST_CUT))
    n_features = cuts.n_features
    extra_features = np.zeros(n_features, np.int32)
    extra_features[full] = n_features + np.arange(len(full))

    # Each extra feature starts as a copy of a full one, and keeps only its last cut.
    originals = np.append(np.arange(n_features), full)
    starts = cuts.starts[originals]
    counts = cuts.counts[originals]
    counts[full] = LAST_CUT
    starts[n_features:] += LAST_CUT
    counts[n_features:] = 1
    widened = cuts._replace(
        starts=starts,
        counts=counts,
        has_missing=(cuts.has_missing | chosen)[originals],
        is_categorical=cuts.is_categorical[originals],
        column_of_feature=cuts.column_of_feature[originals],
        is_complete=cuts.is_complete[originals],
    )
    return widened, extra_features
