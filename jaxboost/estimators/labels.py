"""Class labels of any type, and the codes 0, 1, 2 and so on that a loss sees in their place."""

from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from jaxtyping import Float, Int64
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from jaxboost.data import arrays


class Classes(NamedTuple):
    """`labels` are sorted whatever their codes, since scikit-learn's scorers rely on that."""

    labels: np.ndarray
    codes: Int64[np.ndarray, " classes"]

    def encoded(self, name: str, labels: np.ndarray) -> Int64[np.ndarray, " rows"]:
        is_unknown = ~np.isin(labels, self.labels)
        arrays.refuse_rows(name, labels, is_unknown, "training had no such class")
        return self.codes[np.searchsorted(self.labels, labels)]

    @property
    def are_their_codes(self) -> bool:
        return np.array_equal(self.labels, self.codes)


def as_labels(y: Any, *, warn: bool = False) -> np.ndarray:
    """One label a row, none of them missing."""
    if np.ma.is_masked(y):
        arrays.refuse_rows("y", y, np.ma.getmaskarray(y), "every row needs a class")
    labels = column_or_1d(y, warn=warn)
    labels = check_array(labels, ensure_2d=False, dtype=None, ensure_min_samples=0, input_name="y")
    check_classification_targets(labels)
    return labels


def _declared_order(y: Any) -> list[Any] | None:
    """The categories of an ordered categorical, from the lowest."""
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


def classes_of(y: Any, labels: np.ndarray) -> Classes:
    """The classes among `labels`, which were read from `y`. An ordered `y` orders their codes."""
    distinct, order = np.unique(labels), _declared_order(y)
    if order is None:
        return Classes(distinct, np.arange(len(distinct)))
    places = [order.index(label) for label in distinct]
    return Classes(distinct, np.argsort(np.argsort(places)))


def weights_by_code(
    class_weight: Any, classes: Classes, labels: np.ndarray
) -> Float[np.ndarray, " classes"]:
    """Each class's weight, given the training labels."""
    is_dict = isinstance(class_weight, dict)
    # A continued model can have classes that these rows lack.
    weighed = classes.labels if is_dict else labels
    weights = np.ones(len(classes.codes))
    weights[classes.encoded("y", weighed)] = compute_sample_weight(class_weight, weighed)
    return weights
