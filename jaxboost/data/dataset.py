"""Features and everything else that belongs to their rows."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike

from jaxboost.data import arrays
from jaxboost.data.binning import bin_features
from jaxboost.data.bins import MAX_BINS, Bins, take_rows
from jaxboost.data.cuts import Cuts, find_cuts
from jaxboost.data.targets import Targets


def _checked(max_bin: int) -> int:
    if not isinstance(max_bin, int | np.integer) or not 2 <= max_bin <= MAX_BINS:
        raise ValueError(f"max_bin must be an integer from 2 to {MAX_BINS}, not {max_bin!r}")
    return int(max_bin)


class Dataset(Targets):
    """Data that is validated and binned once, and reused by any number of fits.

    Arrays are not copied, so do not change them while the `Dataset` is in use.

    Args:
        X: Features, of shape `(rows, features)`.
        y: Labels, with one entry of any shape per row. Integers stay integers.
        sample_weight: A weight per row. Rows of weight 0 are ignored, whatever they hold.
        extras: Further arrays with one entry per row, for the loss's keyword arguments.
        group: An id per row, in any order, for a loss or metric that takes groups.
        base_margin: An offset per row and output. The intercept is fitted on top of it.
        max_bin: The most bins per feature, from 2 to 256.
        missing: A value of X that means missing, as NaN does.
    """

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        group: Any = None,
        base_margin: ArrayLike | None = None,
        max_bin: int = MAX_BINS,
        missing: float = np.nan,
    ) -> None:
        if y is None:
            raise TypeError("y is required, unless X is a Dataset")
        self.max_bin, self.missing = _checked(max_bin), float(missing)
        self.X, self.feature_names = arrays.as_features(X, self.missing), arrays.column_names(X)
        super().__init__(
            y,
            len(self.X),
            sample_weight=sample_weight,
            extras=extras,
            group=group,
            base_margin=base_margin,
        )

    def __repr__(self) -> str:
        return f"Dataset({len(self)} rows, {self.X.shape[1]} features)"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "bins"}

    @functools.cached_property
    def cuts(self) -> Cuts:
        return find_cuts(self.X, self.sample_weight, self.max_bin)

    @functools.cached_property
    def bins(self) -> Bins:
        return bin_features(self.X, self.cuts, self.n_padded)

    def binned_like(self, training: "Dataset") -> Bins:
        """These rows' bins under another set's cuts, for routing them through its trees."""
        if self.X is training.X:
            return training.bins
        if vars(self).get("cuts") is training.cuts:
            return self.bins
        return bin_features(self.X, training.cuts, self.n_padded, for_growth=False)

    def subset(self, rows: ArrayLike, n_padded: int = 0) -> Self:
        """Some of the rows, given by their numbers or by a mask, with the cuts of all.

        Subsets with the same `n_padded`, a multiple of 512, can share compiled code.
        """
        numbers = arrays.as_row_numbers(rows, len(self))
        part = super().subset(numbers)
        part.X, part.cuts, part.n_padded = self.X[numbers], self.cuts, max(part.n_padded, n_padded)
        part.bins = take_rows(self.bins, numbers, part.n_padded)
        return part

    def with_max_bin(self, max_bin: int) -> Self:
        """These rows, binned now."""
        other = self if max_bin == self.max_bin else copy.copy(self)
        if other is not self:
            vars(other).pop("cuts", None)
            other.max_bin = _checked(max_bin)
        other.bins = other.bins
        return other

    def like(self, n_features: int, names: tuple[str, ...] | None, missing: float) -> "Dataset":
        """These rows, with the columns and the missing value of some training data."""
        X = arrays.in_order(self.X, self.feature_names, n_features, names)
        adopts_missing = np.isnan(self.missing) and not np.isnan(missing)
        if X is self.X and not adopts_missing and names in (None, self.feature_names):
            return self
        other = copy.copy(self)
        vars(other).pop("cuts", None)
        other.missing = missing if adopts_missing else self.missing
        other.X, other.feature_names = (
            arrays.as_features(X, other.missing),
            names or self.feature_names,
        )
        return other
