"""The model to which a fit adds its rounds: an intercept alone, or an earlier model."""

import zlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.boosting import start
from jaxboost.boosting.method import Method
from jaxboost.boosting.params import Params
from jaxboost.boosting.position import Position
from jaxboost.data.cuts import Cuts
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.model.contents import Addition, Contents, History
from jaxboost.model.link import Link, link_of
from jaxboost.model.model import Model
from jaxboost.objectives.bound import Rows, first_params
from jaxboost.objectives.names import is_from_library
from jaxboost.objectives.objective import Objective
from jaxboost.trees.forest import empty_forest, pack


def _memory_key(update: Any, method: Method, rows: Rows) -> str:
    """What the update has learnt holds only for the same loss, rules and labels."""
    frozen = [*method.loss.units, *([method.params_rule.function] if method.params_rule else [])]
    columns = jax.tree.leaves((rows.y, rows.weight, rows.extras, rows.hyper))
    checksums = [str(zlib.crc32(np.ascontiguousarray(own).data)) for own in columns]
    name = update if isinstance(update, str) else "own"
    return " ".join([name, *(own.digest for own in frozen), *checksums])


def _used(data: Dataset) -> Schema:
    """The schema without the categories that are too rare to have a bin."""
    cuts, categories = data.cuts, {}
    for index, own in data.schema.categories.items():
        categories[index] = own[: int((cuts.counts[cuts.column_of_feature == index] - 1).sum())]
    return data.schema._replace(categories=categories)


def bare_contents(
    objective: Objective,
    data: Dataset,
    rows: Rows,
    intercept: Float[np.ndarray, " outputs"],
    method: Method,
) -> Contents:
    """A model with no rounds."""
    return Contents(
        forest=empty_forest(data.cuts, rows.dtype, len(intercept) if method.shares_trees else 1),
        intercept=intercept,
        link=link_of(objective, rows),
        params=first_params(objective, rows.dtype)[None],
        momentum=np.zeros(0, rows.dtype),
        drops=np.zeros((0, 2), np.int32),
        kept_shares=np.zeros(0, rows.dtype),
        weights=np.zeros(
            (0, len(intercept), (data.schema.n_features + 1) * method.is_linear), rows.dtype
        ),
        n_parallel=0 if method.is_linear else method.n_parallel,
        params_template=objective.params,
        history={},
        memory=(),
        memory_key="",
        schema=_used(data),
        needs_base_margin=data.base_margin is not None,
        best_iteration=None,
        stop_reason="completed",
    )


def _up_to_best_round(known: Contents) -> Contents:
    """The rounds that an earlier model predicts with, without those that early stopping tried."""
    if known.best_iteration is None or known.best_iteration == known.n_rounds - 1:
        return known
    n_rounds = known.best_iteration + 1
    history = {
        name: {metric: curve[:n_rounds] for metric, curve in curves.items()}
        for name, curves in known.history.items()
    }
    return known._replace(
        forest=known.forest.trees(0, n_rounds * known.trees_per_round),
        params=known.params[: n_rounds + 1],
        momentum=known.momentum[:n_rounds],
        drops=known.drops[known.drops[:, 0] < n_rounds],
        kept_shares=known.kept_shares[:n_rounds],
        weights=known.weights[:n_rounds],
        history=history,
        memory=(),  # it is that of the last round
    )


def inherited_link(objective: Objective, init_model: Model | None) -> Link | None:
    """The earlier model's link, if the objective says nothing about one.

    A loss from the library that has no link does say something: its margins are its predictions.
    """
    if init_model is None or objective.inverse_link is not None or is_from_library(objective):
        return None
    return init_model.contents.link


def _inherited(bare: Contents, known: Contents) -> Contents:
    n_outputs, n_params, dtype = len(bare.intercept), bare.params.shape[1], bare.intercept.dtype
    if known.needs_base_margin and not bare.needs_base_margin:
        raise ValueError("init_model was trained with a base_margin, so it needs one here too")
    if len(known.intercept) != n_outputs:
        raise ValueError(f"init_model has {len(known.intercept)} outputs, not {n_outputs}")
    if known.trees_per_round != bare.trees_per_round:
        raise ValueError(
            "init_model was trained with another booster, multi_strategy or num_parallel_tree"
        )
    if known.params.shape[1] != n_params:
        raise ValueError(f"init_model has {known.params.shape[1]} loss parameters, not {n_params}")
    categories = {
        index: max(own, known.schema.categories[index], key=len)
        for index, own in bare.schema.categories.items()
    }
    return bare._replace(
        schema=bare.schema._replace(categories=categories),
        intercept=known.intercept.astype(dtype),
        forest=known.forest._replace(value=known.forest.value.astype(dtype)),
        params=known.params.astype(dtype),
        **{
            name: getattr(known, name).astype(dtype)
            for name in ("momentum", "kept_shares", "weights")
        },
        drops=known.drops,
        history=known.history,
        memory=known.memory if known.memory_key == bare.memory_key else (),
    )


def origin(
    objective: Objective,
    params: Params,
    method: Method,
    data: Dataset,
    rows: Rows,
    init_model: Model | None,
) -> Contents:
    """It has a memory only if the earlier model's can be reused."""
    n_outputs, zeros = objective.n_outputs, np.zeros(objective.n_outputs, rows.dtype)
    bare = bare_contents(objective, data, rows, zeros, method)
    bare = bare._replace(memory_key=_memory_key(params.update, method, rows))
    if init_model is None:
        problem = method.problem(rows, jax.device_put(bare.params[0]))
        intercept = start.choose_intercept(problem, data, n_outputs, params.base_score)
        return bare._replace(intercept=intercept)
    if params.base_score is not None:
        raise ValueError("base_score has no effect with init_model, which has its own intercept")
    known = _up_to_best_round(init_model.contents)
    if params.momentum != 0 and len(known.drops):
        raise ValueError("momentum cannot be used with an init_model that dart has trained")
    bare = bare._replace(link=bare.link or inherited_link(objective, init_model))
    return _inherited(bare, known)


def margins_of(model: Model, data: Dataset, n_rounds: int) -> Float[np.ndarray, "outputs rows"]:
    """The margins after a model's first rounds, for the padded rows."""
    margins = start.constant_margins(model.intercept, data)
    if n_rounds > 0:
        offset = data.base_margin
        margins[:, : len(data)] = data.of_all_rows(
            lambda X, rows: model.margins(
                X, offset if offset is None else offset[rows], 0, n_rounds
            )
        )
    return margins


def position_of(model: Model, data: Dataset, has_momentum: bool) -> Position:
    margins = margins_of(model, data, model.n_rounds)
    velocity = margins - margins_of(model, data, model.n_rounds - 1) if has_momentum else None
    return Position._make((margins, velocity))


def addition(
    made: Any, history: History, first: Contents, cuts: Cuts, is_exact: bool, n_before: int
) -> Addition:
    """Stacked `Round`s in NumPy arrays, which follow `first` and `n_before` rounds after it."""
    n_rounds, drops, kept_shares = len(made.loss), first.drops[:0], np.ones_like(made.loss)
    if made.trees is None:
        forest, weights = first.forest, np.array(made.values)
    else:
        forest = pack(made.trees, made.values, made.covers, cuts, is_exact)
        weights = np.zeros((n_rounds, *first.weights.shape[1:]), first.weights.dtype)
    if made.dropout is not None:
        drops = (
            np.argwhere(made.dropout.is_dropped) + np.array([n_before, 0]) + first.n_rounds
        ).astype(np.int32)
        kept_shares = np.array(made.dropout.kept_share)
    return Addition(
        forest, history, np.array(made.params), np.array(made.momentum), drops, kept_shares, weights
    )
