"""A SciPy sparse matrix, with what its absent entries mean."""

import dataclasses
from typing import Any

import numpy as np

from jaxboost.data import arrays

MAX_ENTRIES = 2_000_000_000  # their numbers are 32-bit
MAX_SPARSE_FEATURES = 1 << 24


@dataclasses.dataclass(frozen=True)
class SparseTable:
    matrix: Any  # in CSR format, with no entry twice
    fill: float = 0.0  # the value of an absent entry: 0 or NaN

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "SparseTable":
        is_all = isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1)
        return self if is_all else SparseTable(self.matrix[rows], self.fill)

    def with_missing(self, missing: float, absent_is_missing: bool) -> "SparseTable":
        if np.isnan(missing) and not absent_is_missing:
            return self
        old = self.matrix
        values = np.where(old.data == missing, np.nan, old.data)
        matrix = type(old)((values, old.indices, old.indptr), old.shape)
        return SparseTable(matrix, np.nan if absent_is_missing or missing == 0 else self.fill)


def as_sparse_table(X: Any) -> SparseTable:
    from scipy import sparse

    arrays.check_shape(X.shape, MAX_SPARSE_FEATURES)
    if X.nnz > MAX_ENTRIES:
        raise ValueError(f"X has {X.nnz:,} entries; it may have up to {MAX_ENTRIES:,}")
    # A new object on the same arrays, so that nothing here alters the user's.
    matrix = sparse.csr_array(X)
    matrix.check_format(full_check=True)
    arrays.as_numbers("X", matrix.data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return SparseTable(matrix)
