"""Which rows a trial of a study trains on, stops on and is scored on."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from jaxtyping import Int64
from numpy.typing import ArrayLike

from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset

RowNumbers = Int64[np.ndarray, " chosen"]
# A unit is what must not be divided between the parts of a split: a group, or else one row.
Units = Int64[np.ndarray, " rows"]
Strata = Int64[np.ndarray, " rows"]

_MAX_STRATA = 100


class Splitter(Protocol):
    """One of scikit-learn's cross-validators, such as `KFold`."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[Sequence[ArrayLike]]: ...


CrossValidation = int | Splitter | Iterable[Sequence[ArrayLike]]


class Split(NamedTuple):
    """The row numbers of a split's three parts. `validation` is empty if nothing stops early."""

    train: RowNumbers
    validation: RowNumbers
    test: RowNumbers


def strata_of(data: Dataset, stratify: bool | None) -> Strata:
    """Number each row's stratum. By default those are the labels, if they look like classes."""
    y = data.y
    if stratify and (y.ndim > 1 or data.group is not None):
        raise ValueError("stratify needs one label per row, and no group")
    if stratify is None and y.ndim == 1 and data.group is None:
        distinct = np.unique(y[data.counted])
        stratify = len(distinct) <= _MAX_STRATA and bool((distinct % 1 == 0).all())
    return np.unique(y, return_inverse=True)[1] if stratify else np.zeros(len(y), np.int64)


def _ranks(
    rows: RowNumbers, units: Units, strata: Strata, rng: np.random.Generator
) -> Int64[np.ndarray, " chosen"]:
    """Give each row its unit's place in a random order that keeps each stratum together."""
    _, firsts, unit_of_row = np.unique(units[rows], return_index=True, return_inverse=True)
    order = np.lexsort((rng.random(len(firsts)), strata[rows[firsts]]))
    return np.argsort(order)[unit_of_row]


def hold_out(
    rows: RowNumbers, units: Units, strata: Strata, share: float, rng: np.random.Generator
) -> tuple[RowNumbers, RowNumbers]:
    """Split rows into those kept and those held out, which are a share of each stratum's units."""
    ranks = _ranks(rows, units, strata, rng)
    # A unit is held out whenever the running count of `share` rounds to a new whole number.
    is_held = np.floor((ranks + 1) * share + 0.5) > np.floor(ranks * share + 0.5)
    return rows[~is_held], rows[is_held]


def _outer_splits(
    data: Dataset,
    cv: CrossValidation,
    repeats: int,
    units: Units,
    strata: Strata,
    rng: np.random.Generator,
) -> Iterator[Sequence[ArrayLike]]:
    """Yield the rows of each split's parts, as `cv` gives them or in random folds."""
    if not isinstance(cv, numbers.Number | str | None):
        if repeats != 1:
            raise ValueError("repeats has no effect unless cv is a number of folds")
        if hasattr(cv, "split"):
            yield from cv.split(getattr(data.X, "matrix", data.X), data.y, data.group)
        else:
            yield from cast(Iterable[Sequence[ArrayLike]], cv)
        return
    rows = np.arange(len(data))
    n_units = len(np.unique(units))
    if not isinstance(cv, int | np.integer) or not 2 <= cv <= n_units:
        kind = "rows" if data.group is None else "groups"
        raise ValueError(f"cv must be from 2 to the number of {kind}, {n_units}, not {cv!r}")
    for _ in range(repeats):
        fold_of_row = _ranks(rows, units, strata, rng) % cv
        for fold in range(cv):
            yield rows[fold_of_row != fold], rows[fold_of_row == fold]


def _check(split: Split, units: Units, is_grouped: bool, index: int) -> None:
    """Refuse a split that has an empty part, or that leaks a unit from one part to another."""
    if not len(split.train) or not len(split.test):
        raise ValueError(f"split {index} has no rows to train on, or none to test on")
    distinct = np.concatenate([np.unique(units[rows]) for rows in split])
    if len(np.unique(distinct)) < len(distinct):
        what = "a group" if is_grouped else "a row"
        raise ValueError(f"split {index} has {what} in more than one of its parts")


def make_splits(
    data: Dataset,
    cv: CrossValidation,
    *,
    repeats: int,
    stratify: bool | None,
    validation_fraction: float | None,
    split_seed: int,
) -> list[Split]:
    """Make and validate a study's splits.

    With no `validation_fraction`, only splits that `cv` gives in three parts have validation rows.
    """
    if not isinstance(repeats, int | np.integer) or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    if validation_fraction is not None and not 0 < validation_fraction < 1:
        raise ValueError(f"validation_fraction must be between 0 and 1, not {validation_fraction}")
    units = np.arange(len(data)) if data.group is None else data.group
    strata = strata_of(data, stratify)
    rng = np.random.default_rng(split_seed)
    # All folds are drawn before any validation rows, so that holding those out changes no fold.
    outer_splits = list(_outer_splits(data, cv, repeats, units, strata, rng))
    splits = []
    for index, parts in enumerate(outer_splits):
        if len(parts) not in (2, 3):
            raise ValueError("cv must give (train, test) or (train, validation, test) rows")
        row_numbers = [arrays.as_row_numbers(rows, len(data)) for rows in parts]
        if len(parts) == 3:
            train, validation, test = row_numbers
        else:
            train, test = row_numbers
            train, validation = hold_out(train, units, strata, validation_fraction or 0, rng)
        split = Split(train=train, validation=validation, test=test)
        _check(split, units, data.group is not None, index)
        splits.append(split)
        if validation_fraction and not len(validation):
            raise ValueError(f"split {index} is too small to leave any rows for validation")
    if not splits:
        raise ValueError("cv gave no splits")
    return splits
