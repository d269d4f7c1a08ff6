"""The form in which each learner takes the features: bins, sorted values, or plain numbers."""

import jax
import numpy as np

from jaxboost.boosting.linear_learner import Numbers
from jaxboost.boosting.parts import FeatureColumns, Features
from jaxboost.data.arrays import refuse_rows
from jaxboost.data.dataset import Dataset
from jaxboost.data.presorted import values_of
from jaxboost.data.sparse import SparseTable
from jaxboost.native.host import aligned_zeros
from jaxboost.training.params import Params


def _require_dense_numbers(name: str, data: Dataset) -> None:
    if isinstance(data.X, SparseTable) or data.schema.categories:
        raise ValueError(f"{name} needs dense numbers, and takes no categories or sparse matrix")


def _numbers_of(data: Dataset, dtype: np.dtype) -> Numbers:
    columns = aligned_zeros((data.X.shape[1], data.n_padded), dtype)
    with np.errstate(over="ignore"):
        columns[:, : len(data)] = np.asarray(data.X).T
    refuse_rows("X", columns.T, np.isinf(columns.T), "gblinear needs finite features")
    return Numbers(jax.device_put(np.nan_to_num(columns, copy=False)))


def for_growth(params: Params, data: Dataset, dtype: np.dtype) -> Features:
    """Put the training features in the form that the learner takes."""
    if params.booster == "gblinear":
        _require_dense_numbers("booster='gblinear'", data)
        return _numbers_of(data, dtype)
    if params.tree_method == "exact":
        _require_dense_numbers("tree_method='exact'", data)
        return data.presorted
    return data.bins


def for_routing(
    params: Params, data: Dataset, training: Dataset, dtype: np.dtype
) -> FeatureColumns:
    """Put another set's features in the form of the `columns` of what `for_growth` gives."""
    if params.booster == "gblinear":
        return for_growth(params, data, dtype).columns
    if params.tree_method == "exact":
        _require_dense_numbers("tree_method='exact'", data)
        return values_of(data.X, data.n_padded, training.is_narrow)
    return data.binned_like(training)


def size_of(features: Features) -> int:
    """Estimate how many numbers one pass over them reads."""
    return sum(array.size for array in jax.tree.leaves(features.columns))
