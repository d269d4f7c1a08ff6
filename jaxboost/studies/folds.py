"""Which rows a member of a study trains on, stops on and is scored on."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int64

from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset

RowNumbers = Int64[np.ndarray, " rows"]

_MOST_STRATA = 100


class Split(NamedTuple):
    """Row numbers. `validation` is empty if nothing stops early."""

    train: RowNumbers
    validation: RowNumbers
    test: RowNumbers


def strata_of(data: Dataset, stratify: bool | None) -> Int64[np.ndarray, " rows"]:
    """By default, the labels if they look like classes."""
    y = data.y
    if stratify and (y.ndim > 1 or data.group is not None):
        raise ValueError("stratify needs one label per row, and no group")
    if stratify is None and y.ndim == 1 and data.group is None:
        distinct = np.unique(y[data.counted])
        stratify = len(distinct) <= _MOST_STRATA and bool((distinct % 1 == 0).all())
    return np.unique(y, return_inverse=True)[1] if stratify else np.zeros(len(y), np.int64)


def _ranks(
    rows: RowNumbers, units: RowNumbers, strata: RowNumbers, rng: np.random.Generator
) -> RowNumbers:
    """Each row's unit's place in a random order that keeps each stratum together."""
    _, firsts, own = np.unique(units[rows], return_index=True, return_inverse=True)
    order = np.lexsort((rng.random(len(firsts)), strata[rows[firsts]]))
    return np.argsort(order)[own]


def hold_out(
    rows: RowNumbers, units: RowNumbers, strata: RowNumbers, share: float, rng: np.random.Generator
) -> tuple[RowNumbers, RowNumbers]:
    """The rows that are kept, and those held out: every so many units of each stratum."""
    ranks = _ranks(rows, units, strata, rng)
    is_held = np.floor((ranks + 1) * share + 0.5) > np.floor(ranks * share + 0.5)
    return rows[~is_held], rows[is_held]


def _outer_splits(
    data: Dataset, cv: Any, repeats: int, units: RowNumbers, strata: RowNumbers, rng: Any
) -> Iterator[Any]:
    if not isinstance(cv, numbers.Number | str | None):
        if repeats != 1:
            raise ValueError("repeats has no effect unless cv is a number of folds")
        yield from (
            cv.split(getattr(data.X, "matrix", data.X), data.y, data.group)
            if hasattr(cv, "split")
            else cv
        )
        return
    rows, n_units = np.arange(len(data)), len(np.unique(units))
    if not isinstance(cv, int | np.integer) or not 2 <= cv <= n_units:
        kind = "rows" if data.group is None else "groups"
        raise ValueError(f"cv must be from 2 to the number of {kind}, {n_units}, not {cv!r}")
    for _ in range(repeats):
        fold = _ranks(rows, units, strata, rng) % cv
        yield from ((rows[fold != own], rows[fold == own]) for own in range(cv))


def _check(split: Split, units: RowNumbers, is_grouped: bool, index: int) -> None:
    if not len(split.train) or not len(split.test):
        raise ValueError(f"split {index} has no rows to train on, or none to test on")
    distinct = np.concatenate([np.unique(units[rows]) for rows in split])
    if len(np.unique(distinct)) < len(distinct):
        what = "a group" if is_grouped else "a row"
        raise ValueError(f"split {index} has {what} in more than one of its parts")


def make_splits(
    data: Dataset,
    cv: Any,
    *,
    repeats: int,
    stratify: bool | None,
    validation_fraction: float | None,
    split_seed: int,
) -> list[Split]:
    """With no `validation_fraction`, only splits that come in three parts have a validation set."""
    if not isinstance(repeats, int | np.integer) or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    if validation_fraction is not None and not 0 < validation_fraction < 1:
        raise ValueError(f"validation_fraction must be between 0 and 1, not {validation_fraction}")
    units = np.arange(len(data)) if data.group is None else data.group
    strata, rng, splits = strata_of(data, stratify), np.random.default_rng(split_seed), []
    for index, given in enumerate(list(_outer_splits(data, cv, repeats, units, strata, rng))):
        if len(given) not in (2, 3):
            raise ValueError("cv must give (train, test) or (train, validation, test) rows")
        train, *inner, test = (arrays.as_row_numbers(rows, len(data)) for rows in given)
        if not inner:
            train, *inner = hold_out(train, units, strata, validation_fraction or 0, rng)
        splits.append(Split(train, inner[0], test))
        _check(splits[-1], units, data.group is not None, index)
        if validation_fraction and not len(inner[0]):
            raise ValueError(f"split {index} is too small to leave any rows for validation")
    if not splits:
        raise ValueError("cv gave no splits")
    return splits
