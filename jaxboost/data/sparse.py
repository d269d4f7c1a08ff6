"""A SciPy sparse matrix, with what its absent entries mean."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Shaped

from jaxboost.data import arrays
from jaxboost.data.sentinels import without_sentinel
from jaxboost.native.host import require_memory

SciPyMatrix: TypeAlias = Any  # `scipy.sparse` is slow to import, and ships no types

MAX_ENTRIES = 2_000_000_000  # their numbers are 32-bit
MAX_SPARSE_FEATURES = 1 << 24


@dataclasses.dataclass(frozen=True)
class SparseTable:
    """A sparse matrix of features, which can be measured and indexed by row as an array is."""

    matrix: SciPyMatrix  # in CSR format, with no entry twice
    fill: float = 0.0  # the value of an absent entry: 0 or NaN

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseTable":
        is_all = isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1)
        return self if is_all else SparseTable(self.matrix[rows], self.fill)

    def with_missing(self, missing: float, absent_is_missing: bool) -> "SparseTable":
        """Return the table with NaN for the sentinel, and for absent entries if so asked."""
        if np.isnan(missing) and not absent_is_missing:
            return self
        values = without_sentinel("X", self.matrix.data, missing)
        if absent_is_missing or missing == 0:
            return self._with_values(arrays.as_floats("X", values), np.nan)
        return self._with_values(values, self.fill)

    def rounded_to_float32(self, columns: Sequence[int]) -> "SparseTable":
        """Return the table with some columns' values rounded, in float64."""
        if self.dtype == np.float32:
            return self
        values = self.matrix.data.astype(np.float64)
        is_rounded = np.isin(self.matrix.indices, columns)
        with np.errstate(over="ignore"):
            values[is_rounded] = values[is_rounded].astype(np.float32)
        return self._with_values(values, self.fill)

    def columns_with_missing(self) -> Bool[np.ndarray, " columns"]:
        """Return which columns have a missing value, whether stored or absent."""
        indices = self.matrix.indices
        n_features = self.shape[1]
        has_missing = np.zeros(n_features, bool)
        has_missing[indices[np.isnan(self.matrix.data)]] = True
        if np.isnan(self.fill):
            has_missing |= np.bincount(indices, minlength=n_features) < len(self)
        return has_missing

    def to_dense(self) -> Shaped[np.ndarray, "rows columns"]:
        """Return the table as an array, with `fill` for the absent entries."""
        require_memory(len(self) * self.shape[1] * self.dtype.itemsize, "X as a dense matrix")
        entries = self.matrix.tocoo()
        dense = np.full(self.shape, self.fill, self.dtype)
        dense[entries.row, entries.col] = entries.data
        return dense

    def _with_values(self, values: Shaped[np.ndarray, " entries"], fill: float) -> "SparseTable":
        """Return a table with other values in the same entries."""
        old = self.matrix
        return SparseTable(type(old)((values, old.indices, old.indptr), old.shape), fill)


def as_sparse_table(X: SciPyMatrix) -> SparseTable:
    """Check a sparse matrix of any format, and wrap it. Entries at one place are added up."""
    from scipy import sparse

    arrays.check_shape(X.shape, MAX_SPARSE_FEATURES)
    if X.nnz > MAX_ENTRIES:
        raise ValueError(f"X has {X.nnz:,} entries; it may have up to {MAX_ENTRIES:,}")
    # A new object on the same arrays, so that nothing here alters the user's.
    matrix = sparse.csr_array(X)
    matrix.check_format(full_check=True)
    matrix.data = arrays.as_features("X", matrix.data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return SparseTable(matrix)
