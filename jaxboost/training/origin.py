"""The model to which a fit adds its rounds: an intercept alone, or an earlier model."""

import zlib

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.loss_params import ParamsRule
from jaxboost.boosting.parts import HeldOut, Round
from jaxboost.boosting.trust_state import Auto
from jaxboost.data.cuts import Cuts
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.model.contents import Addition, Contents, History
from jaxboost.model.link import link_of
from jaxboost.model.model import Model
from jaxboost.objectives.bound import FrozenLoss, Rows, first_params, freeze
from jaxboost.objectives.objective import Objective
from jaxboost.training import start
from jaxboost.training.algorithm import Layout
from jaxboost.training.compilation.stages import frozen_loss
from jaxboost.training.job import Job, inherited_link
from jaxboost.trees.forest import empty_forest, pack


def memory_key(job: Job, loss: FrozenLoss, rows: Rows, params_rule: ParamsRule) -> str:
    """Name the update, loss and labels for which alone a model's memory holds."""
    update = job.params.update
    name = update if isinstance(update, str) else "own"
    if job.params.auto:
        name = "auto" if job.params.auto == Auto() else repr(job.params.auto)
    if "update" in job.params.user_objects:
        name = type(update).__qualname__
    functions = [unit.traced for unit in loss.units]
    functions += [params_rule.function] if hasattr(params_rule, "function") else []
    arrays = jax.tree.leaves((rows.y, rows.weight, rows.extras, rows.hyper, loss))
    checksums = [str(zlib.crc32(np.ascontiguousarray(array).data)) for array in arrays]
    return " ".join([name, *(function.digest for function in functions), *checksums])


def _without_rare_categories(data: Dataset) -> Schema:
    """Drop from the schema the categories that are too rare to have a bin."""
    cuts = data.cuts
    categories = {}
    for column, levels in data.schema.categories.items():
        n_binned = int((cuts.counts[cuts.column_of_feature == column] - 1).sum())
        categories[column] = levels[:n_binned]
    return data.schema._replace(categories=categories)


def bare_contents(
    objective: Objective,
    data: Dataset,
    rows: Rows,
    intercept: Float[np.ndarray, " outputs"],
    layout: Layout,
) -> Contents:
    """Make a model with no rounds."""
    n_coefficients = 0 if layout.n_parallel else data.schema.n_features + 1
    return Contents(
        forest=empty_forest(data.cuts, rows.dtype, len(intercept) if layout.shares_trees else 1),
        intercept=intercept,
        link=link_of(objective, rows),
        params=first_params(objective, rows.dtype)[None],
        momentum=np.zeros(0, rows.dtype),
        drops=np.zeros((0, 2), np.int32),
        kept_shares=np.zeros(0, rows.dtype),
        weights=np.zeros((0, len(intercept), n_coefficients), rows.dtype),
        n_parallel=layout.n_parallel,
        params_template=objective.params,
        history={},
        memory=(),
        memory_key="",
        schema=_without_rare_categories(data),
        needs_base_margin=data.base_margin is not None,
        best_iteration=None,
        stop_reason="completed",
    )


def _up_to_best_round(earlier: Contents) -> Contents:
    """Keep the rounds that a model predicts with, and not those that early stopping tried."""
    if earlier.best_iteration is None or earlier.best_iteration == earlier.n_rounds - 1:
        return earlier
    n_rounds = earlier.best_iteration + 1
    history = {
        name: {metric: curve[:n_rounds] for metric, curve in curves.items()}
        for name, curves in earlier.history.items()
    }
    return earlier._replace(
        forest=earlier.forest.trees(0, n_rounds * earlier.trees_per_round),
        params=earlier.params[: n_rounds + 1],
        momentum=earlier.momentum[:n_rounds],
        drops=earlier.drops[earlier.drops[:, 0] < n_rounds],
        kept_shares=earlier.kept_shares[:n_rounds],
        weights=earlier.weights[:n_rounds],
        history=history,
        memory=(),  # it is that of the last round
    )


def _inherited(bare: Contents, earlier: Contents) -> Contents:
    """Put an earlier model's rounds into a bare one, if they fit."""
    n_outputs = len(bare.intercept)
    n_params = bare.params.shape[1]
    dtype = bare.intercept.dtype
    if earlier.needs_base_margin and not bare.needs_base_margin:
        raise ValueError("init_model was trained with a base_margin, so it needs one here too")
    if len(earlier.intercept) != n_outputs:
        raise ValueError(f"init_model has {len(earlier.intercept)} outputs, not {n_outputs}")
    if earlier.trees_per_round != bare.trees_per_round:
        raise ValueError(
            "init_model was trained with another booster, multi_strategy or num_parallel_tree"
        )
    if earlier.params.shape[1] != n_params:
        raise ValueError(
            f"init_model has {earlier.params.shape[1]} loss parameters, not {n_params}"
        )
    categories = {
        index: max(levels, earlier.schema.categories[index], key=len)
        for index, levels in bare.schema.categories.items()
    }
    return bare._replace(
        schema=bare.schema._replace(categories=categories),
        intercept=earlier.intercept.astype(dtype),
        forest=earlier.forest._replace(value=earlier.forest.value.astype(dtype)),
        params=earlier.params.astype(dtype),
        **{
            name: getattr(earlier, name).astype(dtype)
            for name in ("momentum", "kept_shares", "weights")
        },
        drops=earlier.drops,
        history=earlier.history,
    )


def origin(job: Job, layout: Layout, loss: BoundLoss, params_rule: ParamsRule) -> Contents:
    """Make the model to which a fit adds its rounds.

    It has a memory only if that of `init_model` is for the same loss, rules and labels.
    """
    objective, params, rows = job.objective, job.params, loss.rows
    bare = bare_contents(
        objective, job.data, rows, np.zeros(objective.n_outputs, job.dtype), layout
    )
    bare = bare._replace(memory_key=memory_key(job, frozen_loss(loss), rows, params_rule))
    if job.init_model is None:
        intercept = start.choose_intercept(loss, job.data, objective.n_outputs, params.base_score)
        return bare._replace(intercept=intercept)
    if params.base_score is not None:
        raise ValueError("base_score has no effect with init_model, which has its own intercept")
    earlier = _up_to_best_round(job.init_model.contents)
    if params.momentum != 0 and len(earlier.drops):
        raise ValueError("momentum cannot be used with an init_model that dart has trained")
    bare = bare._replace(link=bare.link or inherited_link(objective, job.init_model))

    is_same_fit = earlier.memory_key == bare.memory_key
    if not is_same_fit and objective.params is not None:
        # Version 0.1.0 left the numbers in the loss. Its optimiser's state is still good.
        as_released = freeze(objective, jax.device_get(rows), lifts_literals=False)
        is_same_fit = earlier.memory_key == memory_key(job, as_released, rows, params_rule)
    return _inherited(bare, earlier)._replace(memory=earlier.memory if is_same_fit else ())


def margins_of(model: Model, data: Dataset, n_rounds: int) -> Float[np.ndarray, "outputs rows"]:
    """Compute the margins after a model's first rounds, for the padded rows."""
    margins = start.constant_margins(model.intercept, data)
    if n_rounds > 0:
        offset = data.base_margin
        margins[:, : len(data)] = data.of_all_rows(
            lambda X, rows: model.margins(
                X, offset if offset is None else offset[rows], 0, n_rounds
            )
        )
    return margins


def held_out_start(model: Model, data: Dataset, has_momentum: bool) -> HeldOut:
    """Compute a model's margins, and under momentum its last move, in NumPy arrays."""
    margins: PyTree = margins_of(model, data, model.n_rounds)
    velocity = margins - margins_of(model, data, model.n_rounds - 1) if has_momentum else None
    return HeldOut(margins, velocity)


def addition(
    rounds: Round, history: History, first: Contents, cuts: Cuts, is_exact: bool, n_before: int
) -> Addition:
    """Pack stacked rounds, in NumPy arrays, which follow `first` and `n_before` rounds after it."""
    values: PyTree = rounds.values
    if rounds.trees is None:
        forest = first.forest
        weights = np.array(values)
    else:
        covers: PyTree = rounds.trees.covers
        forest = pack(rounds.trees.structure, values, covers, cuts, is_exact)
        weights = np.zeros((len(values), *first.weights.shape[1:]), first.weights.dtype)
    dropout = rounds.rescaling.dropout
    if dropout is None:
        drops = first.drops[:0]
        kept_shares = np.ones_like(rounds.loss)
    else:
        offsets = np.array([first.n_rounds + n_before, first.n_rounds])
        drops = (np.argwhere(dropout.is_dropped) + offsets).astype(np.int32)
        kept_shares = np.array(dropout.kept_share)
    return Addition(
        forest=forest,
        history=history,
        params=np.array(rounds.params),
        momentum=np.array(rounds.rescaling.momentum),
        drops=drops,
        kept_shares=kept_shares,
        weights=weights,
    )
