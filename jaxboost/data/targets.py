"""Everything about a set of rows except their features."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from jaxtyping import Int64
from numpy.typing import ArrayLike

from jaxboost.data import arrays
from jaxboost.data.bins import padded_size

# The arguments of `Targets` by name: each an array or None, but for a dict of `extras`.
RowData: TypeAlias = dict[str, Any]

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
        group: ArrayLike | None = None,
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
        self.group = None if group is None else _number_groups(group, n_rows)
        self.base_margin = (
            None if base_margin is None else arrays.as_base_margin(base_margin, n_rows)
        )
        # Among several labels per row, NaN may mean missing and inf an open interval.
        self.check_labels(np.isfinite(self.y) | (self.y.ndim > 1), "labels must be finite")

    def columns(self) -> RowData:
        """Return the arguments from which these targets could be made again."""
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
        """Return some of the rows, given by their numbers or by a mask."""
        numbers = arrays.as_row_numbers(rows, len(self))
        optional = {name: getattr(self, name) for name in _OPTIONAL}
        chosen = {name: values[numbers] for name, values in optional.items() if values is not None}
        extras = {name: values[numbers] for name, values in self.extras.items()}
        part = copy.copy(self)  # which keeps whatever a subclass has added
        Targets.__init__(part, self.y[numbers], len(numbers), extras=extras, **chosen)
        return part

    def check_labels(self, valid: np.ndarray, rule: str) -> None:
        """Refuse the first row that counts and whose label is not valid."""
        bad = np.asarray(~np.reshape(valid, (len(self), -1)).all(axis=1))
        if self.sample_weight is not None:
            bad &= self.sample_weight > 0
        arrays.refuse_rows("y", self.y, bad, rule)


def copy_row_data(row_data: RowData, n_rows: int) -> RowData:
    """Copy one batch's arrays, which its reader may reuse. `joined_targets` checks them in full."""
    checked: RowData = {
        "extras": arrays.as_extras(row_data.get("extras"), n_rows),
        "group": row_data.get("group"),
    }
    for name in ("y", "sample_weight", "base_margin"):
        values = row_data.get(name)
        checked[name] = None if values is None else arrays.per_row(name, values, n_rows)
    return copy.deepcopy(checked)


def joined_targets(parts: Sequence[RowData]) -> Targets:
    """Join the targets of a table's parts, end to end."""

    def join(name: str, pieces: list[np.ndarray | None]) -> np.ndarray | None:
        present = [piece for piece in pieces if piece is not None]
        if not present:
            return None
        if len(present) < len(pieces):
            raise ValueError(f"only some parts of the table have {name}")
        return np.concatenate(present)

    extra_names = dict.fromkeys(name for part in parts for name in part["extras"])
    extras = {
        name: join(name, [part["extras"].get(name) for part in parts]) for name in extra_names
    }
    row_data: RowData = {"extras": extras}
    for name in ("y", *_OPTIONAL):
        row_data[name] = join(name, [part[name] for part in parts])
    return Targets(**row_data)


def _number_groups(group: ArrayLike, n_rows: int) -> Int64[np.ndarray, " rows"]:
    """Replace group ids, which may be numbers or text, with their ranks from 0."""
    ids = np.asarray(group)
    if ids.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"group must hold an id for each of {n_rows} rows (not group sizes), but has shape "
            f"{ids.shape}"
        )
    try:
        arrays.refuse_rows("group", ids, ids != ids, "every row needs a group")
        _, numbers = np.unique(ids.ravel(), return_inverse=True)
    except TypeError as error:
        raise TypeError(
            "group ids must be all numbers or all strings, with none missing"
        ) from error
    return numbers
