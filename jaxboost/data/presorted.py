"""Features for exact search: every value, and the rows in each column's order."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int32, UInt32

from jaxboost.data.arrays import as_floats
from jaxboost.native.host import aligned_zeros, map_on_cores, require_memory

ROW, RANK = range(2)
MISSING_RANK = 2**31 - 1


class Values(NamedTuple):
    words: UInt32[Array, "features rows 2"]  # of float64, which JAX need not be able to hold

    @property
    def n_rows(self) -> int:
        return self.words.shape[1]


class Presorted(NamedTuple):
    """It stands in for `Bins`."""

    columns: Values
    entries: Int32[Array, "features rows 2"]  # ROW and RANK; equal values have equal ranks
    has_missing: Bool[Array, " features"]
    directions: Bool[Array, " directions"]  # two, if any value is missing
    is_narrow: Bool[Array, ""]  # whether thresholds are to be float32
    sources: Int32[Array, " features"]
    all_sources: Bool[Array, " features"]
    unseen_bins: Int32[Array, " features"]  # 1 if no row that counts has a missing value, else 0

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows

    @property
    def has_categories(self) -> bool:
        return False


def _by_column(X: Any, n_padded: int, is_narrow: bool) -> np.ndarray:
    require_memory(24 * X.shape[1] * n_padded, "exact search")
    values = aligned_zeros((X.shape[1], n_padded), np.float64)
    with np.errstate(over="ignore"):
        floats = np.asarray(X, np.float32) if is_narrow else as_floats("X", np.asarray(X))
    values[:, : len(X)] = floats.T
    return values


def _as_values(by_column: np.ndarray) -> Values:
    return Values(jax.device_put(by_column.view(np.uint32).reshape(*by_column.shape, 2)))


def values_of(X: Any, n_padded: int, is_narrow: bool) -> Values:
    return _as_values(_by_column(X, n_padded, is_narrow))


def presort(
    X: Any, n_padded: int, is_narrow: bool, is_complete: Bool[np.ndarray, " features"]
) -> Presorted:
    values = _by_column(X, n_padded, is_narrow)
    entries = aligned_zeros((*values.shape, 2), np.int32)

    def sort(feature: int) -> None:
        order = np.argsort(values[feature].astype(np.float32 if is_narrow else np.float64))
        ranked = values[feature][order]
        ranks = np.append(0, np.cumsum(ranked[1:] != ranked[:-1]))
        entries[feature] = np.column_stack([order, np.where(np.isnan(ranked), MISSING_RANK, ranks)])

    map_on_cores(sort, range(len(values)), work=20 * values.size)
    has_missing, features = (
        entries[:, -1, RANK] == MISSING_RANK,
        np.arange(len(values), dtype=np.int32),
    )
    flags = (has_missing, np.ones(1 + has_missing.any(), bool), np.bool_(is_narrow))
    layout = (entries, *flags, features, features >= 0, is_complete.astype(np.int32))
    return Presorted(_as_values(values), *jax.device_put(layout))
