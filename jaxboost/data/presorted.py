"""Features for exact search: every value, and the rows in each column's order.

These are the presorted column blocks of Chen and Guestrin (2016, section 4.1).
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float64, Int32, UInt32

from jaxboost.data.arrays import as_floats
from jaxboost.data.bins import as_field
from jaxboost.data.schema import Matrix
from jaxboost.native.host import aligned_zeros, map_on_cores, require_memory

ROW, RANK = range(2)
MISSING_RANK = 2**31 - 1


class Values(NamedTuple):
    """Every value, feature by feature. It stands in for `Columns`."""

    words: UInt32[Array, "features rows 2"]  # of float64, which JAX need not be able to hold

    @property
    def n_rows(self) -> int:
        return self.words.shape[1]


class Presorted(NamedTuple):
    """Every value, and each feature's rows in ascending order. It stands in for `Bins`."""

    columns: Values
    entries: Int32[Array, "features rows 2"]  # ROW and RANK; equal values have equal ranks
    has_missing: Bool[Array, " features"]
    directions: Bool[Array, " directions"]  # two, if any value is missing
    is_narrow: Bool[Array, ""]  # whether thresholds are to be float32
    sources: Int32[Array, " features"]  # 0, 1, 2 and so on, since each column is one feature
    all_sources: Bool[Array, " features"]
    unseen_bins: Int32[Array, " features"]  # 1 if no row that counts has a missing value, else 0

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows

    @property
    def has_categories(self) -> bool:
        return False


def _by_column(X: Matrix, n_padded: int, is_narrow: bool) -> Float64[np.ndarray, "features rows"]:
    """Transpose and pad a dense table, rounding it to float32 first if it `is_narrow`."""
    require_memory(24 * X.shape[1] * n_padded, "exact search")
    values = aligned_zeros((X.shape[1], n_padded), np.float64)
    with np.errstate(over="ignore"):
        floats = np.asarray(X, np.float32) if is_narrow else as_floats("X", np.asarray(X))
    values[:, : len(X)] = floats.T
    return values


def _as_values(by_column: Float64[np.ndarray, "features rows"]) -> Values:
    words = by_column.view(np.uint32).reshape(*by_column.shape, 2)
    return Values(words=jax.device_put(words))


def values_of(X: Matrix, n_padded: int, is_narrow: bool) -> Values:
    """Lay out rows that are only to be routed, and so need no sorting."""
    return _as_values(_by_column(X, n_padded, is_narrow))


def presort(
    X: Matrix, n_padded: int, is_narrow: bool, is_complete: Bool[np.ndarray, " features"]
) -> Presorted:
    """Sort every column of a dense training table. Missing values come last."""
    values = _by_column(X, n_padded, is_narrow)
    n_features = len(values)
    entries = aligned_zeros((*values.shape, 2), np.int32)

    def sort(feature: int) -> None:
        order = np.argsort(values[feature].astype(np.float32 if is_narrow else np.float64))
        ascending = values[feature][order]
        ranks = np.append(0, np.cumsum(ascending[1:] != ascending[:-1]))
        entries[feature, :, ROW] = order
        entries[feature, :, RANK] = np.where(np.isnan(ascending), MISSING_RANK, ranks)

    map_on_cores(sort, range(n_features), work=20 * values.size)
    has_missing = entries[:, -1, RANK] == MISSING_RANK
    on_host = Presorted(
        columns=_as_values(values),
        entries=as_field(entries),
        has_missing=as_field(has_missing),
        directions=as_field(np.ones(1 + has_missing.any(), bool)),
        is_narrow=as_field(np.array(is_narrow, bool)),
        sources=as_field(np.arange(n_features, dtype=np.int32)),
        all_sources=as_field(np.ones(n_features, bool)),
        unseen_bins=as_field(is_complete.astype(np.int32)),
    )
    return jax.device_put(on_host)
