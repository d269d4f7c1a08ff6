"""Class labels of any type, and the codes 0, 1, 2 and so on that a loss sees in their place."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int64
from numpy.typing import ArrayLike
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from jaxboost.data import arrays


class Classes(NamedTuple):
    """The distinct labels, and the code of each.

    The labels are sorted whatever their codes, since scikit-learn's scorers rely on that.
    """

    labels: np.ndarray
    codes: Int64[np.ndarray, " classes"]

    def encoded(self, name: str, labels: np.ndarray) -> Int64[np.ndarray, " rows"]:
        """Give each row's code. `name` says which labels these are, in an error."""
        is_unknown = ~np.isin(labels, self.labels)
        arrays.refuse_rows(name, labels, is_unknown, "training had no such class")
        return self.codes[np.searchsorted(self.labels, labels)]

    @property
    def are_their_codes(self) -> bool:
        return np.array_equal(self.labels, self.codes)


def as_labels(y: ArrayLike, *, warn: bool = False) -> np.ndarray:
    """Read one label for each row, and refuse missing ones."""
    if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
        arrays.refuse_rows("y", y, np.ma.getmaskarray(y), "every row needs a class")
    labels = column_or_1d(y, warn=warn)
    labels = check_array(labels, ensure_2d=False, dtype=None, ensure_min_samples=0, input_name="y")
    check_classification_targets(labels)
    return labels


def _declared_order(y: Any) -> list[Hashable] | None:
    """List the categories of an ordered categorical from the lowest, or else give None."""
    if getattr(getattr(y, "dtype", None), "ordered", False):  # any of pandas' containers
        return list(y.dtype.categories)
    if getattr(getattr(y, "type", None), "ordered", False):  # an Arrow dictionary
        return (y.combine_chunks() if hasattr(y, "chunks") else y).dictionary.to_pylist()
    column: Any = nw.from_native(y, pass_through=True, allow_series=True)
    if isinstance(column, nw.DataFrame):
        return _declared_order(next(column.iter_columns()).to_native())
    if isinstance(column, nw.Series) and isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    return None


def classes_of(y: ArrayLike, labels: np.ndarray) -> Classes:
    """Find the classes among `labels`, as read from `y`. An ordered `y` orders their codes."""
    distinct = np.unique(labels)
    order = _declared_order(y)
    if order is None:
        return Classes(distinct, np.arange(len(distinct)))
    places = [order.index(label) for label in distinct]
    return Classes(distinct, np.argsort(np.argsort(places)))


def weights_by_code(
    class_weight: Mapping[Hashable, float] | str, classes: Classes, labels: np.ndarray
) -> Float[np.ndarray, " classes"]:
    """Compute each class's weight from `class_weight` and the training labels."""
    is_dict = isinstance(class_weight, dict)
    # A continued model can have classes that these rows lack.
    weighed = classes.labels if is_dict else labels
    weights = np.ones(len(classes.codes))
    weights[classes.encoded("y", weighed)] = compute_sample_weight(class_weight, weighed)
    return weights
