"""The model to which a fit adds its rounds: an intercept alone, or an earlier model."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import start
from jaxboost.boosting.params import Params
from jaxboost.boosting.problem import Margins
from jaxboost.boosting.step import Method
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import Contents
from jaxboost.model.link import link_of
from jaxboost.model.model import Model
from jaxboost.objectives.bound import Rows, first_params
from jaxboost.objectives.objective import Objective
from jaxboost.trees.forest import empty_forest


def _memory_key(update: str, method: Method, rows: Rows) -> str:
    """What the update has learnt holds only for the same loss, rules and labels."""
    frozen = [*method.loss.units, *([method.params_rule.function] if method.params_rule else [])]
    columns = jax.tree.leaves((rows.y, rows.weight, rows.extras, rows.hyper))
    checksums = [str(zlib.crc32(np.ascontiguousarray(own).data)) for own in columns]
    return " ".join([update, *(own.digest for own in frozen), *checksums])


def _fresh(
    objective: Objective, params: Params, method: Method, data: Dataset, rows: Rows
) -> dict[str, Any]:
    loss_params = first_params(objective, rows.dtype)
    problem = method.problem(rows, jax.device_put(loss_params))
    width = objective.n_outputs if method.shares_trees else 1
    return {
        "intercept": start.choose_intercept(problem, data, objective.n_outputs, params.base_score),
        "forest": empty_forest(data.cuts.values.dtype, rows.dtype, width),
        "params": loss_params[None],
        "history": {},
    }


def _inherited(
    objective: Objective, params: Params, method: Method, known: Contents, dtype: np.dtype
) -> dict[str, Any]:
    n_outputs, n_params = objective.n_outputs, len(first_params(objective, dtype))
    if params.base_score is not None:
        raise ValueError("base_score has no effect with init_model, which has its own intercept")
    if len(known.intercept) != n_outputs:
        raise ValueError(f"init_model has {len(known.intercept)} outputs, not {n_outputs}")
    if known.trees_per_round != (1 if method.shares_trees else n_outputs):
        raise ValueError("init_model was trained with another multi_strategy")
    if known.params.shape[1] != n_params:
        raise ValueError(f"init_model has {known.params.shape[1]} loss parameters, not {n_params}")
    return {
        "intercept": known.intercept.astype(dtype),
        "forest": known.forest._replace(value=known.forest.value.astype(dtype)),
        "params": known.params.astype(dtype),
        "history": known.history,
    }


def origin(
    objective: Objective,
    params: Params,
    method: Method,
    data: Dataset,
    rows: Rows,
    init_model: Model | None,
) -> Contents:
    """It has a memory only if the earlier model's can be reused."""
    key, known = (
        _memory_key(params.update, method, rows),
        init_model.contents if init_model else None,
    )
    if known is None:
        learnt = _fresh(objective, params, method, data, rows)
    elif known.needs_base_margin and data.base_margin is None:
        raise ValueError("init_model was trained with a base_margin, so it needs one here too")
    else:
        learnt = _inherited(objective, params, method, known, rows.dtype)
    return Contents(
        **learnt,
        link=link_of(objective, rows),
        params_template=objective.params,
        memory=known.memory if known and known.memory_key == key else (),
        memory_key=key,
        n_features=data.X.shape[1],
        feature_names=data.feature_names,
        missing=data.missing,
        needs_base_margin=data.base_margin is not None,
        best_iteration=None,
        stop_reason="completed",
    )


def margins_of(model: Model, data: Dataset) -> Margins:
    """The margins after all of a model's rounds, for the padded rows."""
    margins = start.constant_margins(model.intercept, data)
    if model.n_rounds:
        margins[:, : len(data)] = model.margins(data.X, data.base_margin, 0, model.n_rounds)
    return jnp.array(margins)
