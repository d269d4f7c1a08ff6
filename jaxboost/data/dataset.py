"""Features and everything else that belongs to their rows."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Int64
from numpy.typing import ArrayLike

from jaxboost.data import arrays, binning, tables
from jaxboost.data.arrays import Table
from jaxboost.data.batches import Batch, Folder, mapped_zeros, spool
from jaxboost.data.bins import Bins, Columns
from jaxboost.data.conform import conform
from jaxboost.data.cuts import MAX_BINS, Cuts, working_dtype
from jaxboost.data.on_device import cuts_on_device
from jaxboost.data.presorted import Presorted, presort
from jaxboost.data.quantiles import find_cuts
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.targets import Targets
from jaxboost.data.unseen import WidenedColumns, columns_with_missing

LARGEST_MAX_BIN = 1 << 16


def _checked_max_bin(max_bin: int) -> int:
    if not isinstance(max_bin, int | np.integer) or not 2 <= max_bin <= LARGEST_MAX_BIN:
        raise ValueError(f"max_bin must be an integer from 2 to {LARGEST_MAX_BIN}, not {max_bin!r}")
    return int(max_bin)


class _Selection(NamedTuple):
    """The rows that a subset took from a `Dataset`, which it does not keep alive."""

    whole: "weakref.ref[Dataset]"
    rows: Int64[np.ndarray, " chosen"]


class Dataset(Targets):
    """Data that is validated and binned once, and reused by any number of fits.

    Arrays are not copied, so do not change them while the `Dataset` is in use.

    Args:
        X: Features: an array, a list of rows, a dict of columns, a pandas, Polars or Arrow frame,
            or a SciPy sparse matrix.
        y: Labels, with one entry of any shape per row. Integers stay integers.
        sample_weight: A weight per row. Rows of weight 0 are ignored, whatever they hold.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
        group: An id per row, in any order, for a loss or metric that takes groups.
        base_margin: An offset per row and output. The intercept is fitted on top of it.
        max_bin: The most bins per numeric feature.
        missing: A value of X that means missing, as NaN does; or `"absent"` for the absent entries
            of a sparse matrix, which are otherwise 0.
        categorical: The names or numbers of columns to take for categories, besides those of text
            or of a categorical type. An ordered one keeps its order unless it is listed.
    """

    own_rows = slice(None)  # the rows whose features this process has; see `SpreadDataset`
    # Where the cuts came from, if not from X itself, so that `released` can find them again.
    batch_sizes: tuple[int, ...] = ()
    taken_from: _Selection | None = None

    def __init__(
        self,
        X: Table,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        group: ArrayLike | None = None,
        base_margin: ArrayLike | None = None,
        max_bin: int = MAX_BINS,
        missing: float | str = np.nan,
        categorical: Sequence[str | int] = (),
    ) -> None:
        if y is None:
            raise TypeError("y is required, unless X is a Dataset")
        self.max_bin = _checked_max_bin(max_bin)
        self.X, schema = tables.read(X, missing, categorical)
        super().__init__(
            y,
            len(self.X),
            sample_weight=sample_weight,
            extras=extras,
            group=group,
            base_margin=base_margin,
        )
        self.schema = tables.by_frequency(self.X, schema, self.sample_weight)

    @classmethod
    def from_batches(
        cls,
        batches: Iterable[Batch],
        *,
        folder: Folder = None,
        max_bin: int = MAX_BINS,
        missing: float = np.nan,
        categorical: Sequence[str | int] = (),
    ) -> "Dataset":
        """Read a table that need not fit in memory. Its features and bins are kept in files.

        Args:
            batches: Each is `(X, y)`, or a dict of `X`, `y` and other arguments of `Dataset` that
                have an entry per row. They are read once.
            folder: Where the files go; by default, with the system's temporary files. They have
                no names, and vanish with the `Dataset`.
            max_bin: As for `Dataset`, and so are the rest.
        """
        table = spool(batches, folder, _checked_max_bin(max_bin), missing, categorical)
        data = cls.of_parts(table.X, table.schema, table.targets, max_bin)
        data.cuts = table.cuts
        data.batch_sizes = table.batch_sizes
        allocate = functools.partial(mapped_zeros, folder, dtype=np.uint8)
        data.bins = binning.bin_for_growth(table.X, table.cuts, data.n_padded, allocate=allocate)
        return data

    @staticmethod
    def of_parts(X: Matrix, schema: Schema, targets: Targets, max_bin: int) -> "Dataset":
        """Assemble a `Dataset` from features and targets that are validated already."""
        data = Dataset.__new__(Dataset)
        vars(data).update(vars(targets), X=X, schema=schema, max_bin=max_bin)
        return data

    def of_all_rows(self, compute: Callable[[Matrix, slice], np.ndarray]) -> np.ndarray:
        """Return `compute(X, own_rows)`, joined along its last axis across any processes."""
        return compute(self.X, self.own_rows)

    def __repr__(self) -> str:
        return f"Dataset({len(self)} rows, {self.schema.n_features} features)"

    def __getstate__(self) -> dict[str, object]:
        # Bins can be made again, and a weak reference cannot be pickled. Copies lose them too.
        left_out = ("bins", "presorted", "taken_from")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @functools.cached_property
    def cuts(self) -> Cuts:
        """The boundaries between bins, found on first use."""
        if isinstance(self.X, jax.Array):
            return cuts_on_device(self.X, self.sample_weight, self.max_bin)
        return find_cuts(self.X, self.schema, self.sample_weight, self.max_bin)

    @functools.cached_property
    def bins(self) -> Bins:
        """Every value's bin, on the device, found on first use."""
        return binning.bin_for_growth(self.X, self.cuts, self.n_padded)

    @property
    def is_narrow(self) -> bool:
        """Whether the features, and so the thresholds, are float32."""
        return working_dtype(self.X.dtype) == np.float32

    @functools.cached_property
    def presorted(self) -> Presorted:
        """The features as exact search takes them, sorted on first use."""
        is_complete = ~columns_with_missing(self.X, self.counted)
        return presort(self.X, self.n_padded, self.is_narrow, is_complete)

    def binned_like(self, training: "Dataset") -> Columns | WidenedColumns:
        """Bin these rows with another set's cuts, for routing them through its trees."""
        # Rows of weight 0 had no say in the cuts, so they may hold missing values that have no bin.
        if self.X is training.X and (self is training or isinstance(training.counted, slice)):
            return training.bins.columns
        if vars(self).get("cuts") is training.cuts:
            return self.bins.columns
        return binning.bin_columns(self.X, training.cuts, self.n_padded)

    def subset(self, rows: ArrayLike, n_padded: int = 0) -> Self:
        """Return some of the rows, given by their numbers or by a mask, with the cuts of all.

        Subsets with the same `n_padded`, a multiple of 512, can share compiled code.
        """
        numbers = arrays.as_row_numbers(rows, len(self))
        part = super().subset(numbers)
        part.X = self.X[numbers]
        part.cuts = self.cuts
        part.n_padded = max(part.n_padded, n_padded)
        part.bins = binning.take_rows(self.bins, numbers, part.X, self.cuts, part.n_padded)
        part.batch_sizes = ()
        part.taken_from = _Selection(whole=weakref.ref(self), rows=numbers)
        if self.cuts.has_missing.any():
            is_complete = ~columns_with_missing(part.X, part.counted)
            part.bins = binning.with_complete_columns(part.bins, self.cuts, is_complete)
        return part

    def with_max_bin(self, max_bin: int) -> Self:
        """Return these rows with at most so many bins per feature, binned at once."""
        other = self if max_bin == self.max_bin else self._unbinned()
        other.max_bin = _checked_max_bin(max_bin)
        other.bins = other.bins  # reading the property is what bins them
        return other

    def like(self, schema: Schema) -> Self:
        """Return these rows with the columns, categories and missing value of training data."""
        if self.schema is schema:
            return self
        X = conform(self.X, self.schema, schema)
        other = copy.copy(self) if X is self.X else self._unbinned()
        if X is self.X and "bins" in vars(self):
            other.bins = self.bins
        other.X = X
        other.schema = schema
        return other

    def _unbinned(self) -> Self:
        """Return a copy that will find its own cuts and bins."""
        other = copy.copy(self)
        vars(other).pop("cuts", None)
        other.batch_sizes = ()
        return other
