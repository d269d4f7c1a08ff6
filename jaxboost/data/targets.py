"""Everything about a set of rows except their features."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Int64

from jaxboost.data import arrays
from jaxboost.data.bins import padded_size

_OPTIONAL = ("sample_weight", "group", "base_margin")


class Targets:
    """Validated labels, weights, extras, groups and offsets; `Dataset` describes them."""

    def __init__(
        self,
        y: ArrayLike,
        n_rows: int | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        group: Any = None,
        base_margin: ArrayLike | None = None,
    ) -> None:
        n_rows = len(np.atleast_1d(y)) if n_rows is None else n_rows
        if n_rows == 0:
            raise ValueError("there are no rows")
        self.y = arrays.per_row("y", y, n_rows)
        self.n_padded = padded_size(n_rows)
        self.extras = arrays.as_extras(extras, n_rows)
        self.sample_weight = (
            None if sample_weight is None else arrays.as_weights(sample_weight, n_rows)
        )
        self.group = None if group is None else _numbered(group, n_rows)
        self.base_margin = (
            None if base_margin is None else arrays.as_base_margin(base_margin, n_rows)
        )
        # Among several labels per row, NaN may mean missing and inf an open interval.
        self.check_labels(np.isfinite(self.y) | (self.y.ndim > 1), "labels must be finite")

    @staticmethod
    def parts(n_rows: int, **given: Any) -> dict[str, Any]:
        """Copies of one batch's arrays, which `joined_targets` will check in full."""
        found = {
            "extras": arrays.as_extras(given.get("extras"), n_rows),
            "group": given.get("group"),
        }
        for name in ("y", "sample_weight", "base_margin"):
            found[name] = (
                None if given.get(name) is None else arrays.per_row(name, given[name], n_rows)
            )
        return copy.deepcopy(found)

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("y", "extras", *_OPTIONAL)}

    def __len__(self) -> int:
        return len(self.y)

    @property
    def counted(self) -> slice | Int64[np.ndarray, " counted_rows"]:
        """An index of the rows whose weight is not 0."""
        if self.sample_weight is None or self.sample_weight.all():
            return slice(len(self))
        return np.flatnonzero(self.sample_weight)

    def subset(self, rows: ArrayLike) -> Self:
        """Some of the rows, given by their numbers or by a mask."""
        numbers, part = arrays.as_row_numbers(rows, len(self)), copy.copy(self)
        columns = {name: getattr(self, name) for name in _OPTIONAL}
        chosen = {name: own[numbers] for name, own in columns.items() if own is not None}
        extras = {name: own[numbers] for name, own in self.extras.items()}
        Targets.__init__(part, self.y[numbers], len(numbers), extras=extras, **chosen)
        return part

    def check_labels(self, valid: np.ndarray, rule: str) -> None:
        """Refuse the first row that counts and whose label is not valid."""
        bad = np.asarray(~np.reshape(valid, (len(self), -1)).all(axis=1))
        if self.sample_weight is not None:
            bad &= self.sample_weight > 0
        arrays.refuse_rows("y", self.y, bad, rule)


def joined_targets(parts: Sequence[Mapping[str, Any]]) -> Targets:
    def joined(name: str, columns: list[Any]) -> Any:
        if all(own is None for own in columns):
            return None
        if any(own is None for own in columns):
            raise ValueError(f"only some parts of the table have {name}")
        return np.concatenate(columns)

    names = dict.fromkeys(name for part in parts for name in part["extras"])
    extras = {name: joined(name, [part["extras"].get(name) for part in parts]) for name in names}
    columns = {name: joined(name, [part[name] for part in parts]) for name in ("y", *_OPTIONAL)}
    return Targets(**columns, extras=extras)


def _numbered(group: Any, n_rows: int) -> Int64[np.ndarray, " rows"]:
    ids = np.asarray(group)
    if ids.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"group must hold an id for each of {n_rows} rows (not group sizes), but has shape "
            f"{ids.shape}"
        )
    try:
        arrays.refuse_rows("group", ids, ids != ids, "every row needs a group")
        return np.unique(ids.ravel(), return_inverse=True)[1]
    except TypeError as error:
        raise TypeError(
            "group ids must be all numbers or all strings, with none missing"
        ) from error
