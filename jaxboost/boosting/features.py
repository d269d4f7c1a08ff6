"""The form in which each method takes the features: bins, sorted values, or plain numbers."""

from typing import Any

import jax
import numpy as np

from jaxboost.boosting.linear import numbers_of
from jaxboost.boosting.params import Params
from jaxboost.data.dataset import Dataset
from jaxboost.data.presorted import values_of
from jaxboost.data.sparse import SparseTable


def _require_dense_numbers(name: str, data: Dataset) -> None:
    if isinstance(data.X, SparseTable) or data.schema.categories:
        raise ValueError(f"{name} needs dense numbers, and takes no categories or sparse matrix")


def for_growth(params: Params, data: Dataset, dtype: np.dtype) -> Any:
    if params.booster == "gblinear":
        _require_dense_numbers("booster='gblinear'", data)
        return numbers_of(data, dtype)
    if params.tree_method == "exact":
        _require_dense_numbers("tree_method='exact'", data)
        return data.presorted
    return data.bins


def for_routing(params: Params, data: Dataset, training: Dataset, dtype: np.dtype) -> Any:
    """Another set's features, as the `columns` of what `for_growth` gives."""
    if params.booster == "gblinear":
        return for_growth(params, data, dtype).columns
    if params.tree_method == "exact":
        _require_dense_numbers("tree_method='exact'", data)
        return values_of(data.X, data.n_padded, training.is_narrow)
    return data.binned_like(training)


def size_of(features: Any) -> int:
    """About how many numbers one pass over them reads."""
    return sum(own.size for own in jax.tree.leaves(features.columns))
