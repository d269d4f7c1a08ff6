"""The choices that a round's compiled code depends on, and how parameters decide them."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import parts
from jaxboost.boosting.loss_params import ParamsRule
from jaxboost.boosting.params import Params
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.boosting.updates import Classical, Update
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.grow import node_capacity
from jaxboost.trees.kernels import choose_kernels
from jaxboost.trees.kernels.layout import Kernels


@dataclasses.dataclass(frozen=True)
class Method:
    """Everything about a fit that compiled code depends on, apart from shapes."""

    loss: FrozenLoss
    update: Update
    params_rule: ParamsRule | None
    kernels: Kernels
    depth_limit: int  # the greatest `max_depth` that there is room for
    counts_rows: bool
    shares_trees: bool  # one tree a round, with a value for every output in each leaf
    has_equivalent_minimum: bool
    sampler: parts.RowPart | None = None
    criterion: Traced | None = None
    solver: parts.LeafSolver | None = None

    def problem(self, rows: Rows, params: bound.Params) -> Problem:
        return Problem(self.loss, self.kernels, rows, params)


def _uses_matrices(params: Params, loss: FrozenLoss) -> bool:
    return loss.has_matrices and params.update in ("auto", "newton", "hybrid")


def _shares_trees(objective: Objective, params: Params, loss: FrozenLoss) -> bool:
    """A matrix needs leaves that hold all outputs; Fisher's can make do with its diagonal."""
    needs_sharing = _uses_matrices(params, loss) and objective.curvature != "fisher"
    if needs_sharing and params.multi_strategy == "one_output_per_tree":
        raise ValueError("a full curvature needs multi_strategy='multi_output_tree'")
    if callable(params.update) and loss.has_matrices and objective.curvature != "fisher":
        raise ValueError(
            "an update of your own gets diagonal curvatures, so it cannot use a full one"
        )
    shares = objective.n_outputs > 1 and (
        needs_sharing or params.multi_strategy == "multi_output_tree"
    )
    if shares and _uses_matrices(params, loss) and params.reg_alpha > 0:
        raise ValueError("reg_alpha cannot be used with a full curvature")
    return shares


def _update(params: Params, rows: Rows, n_rows: int, n_outputs: int) -> Update:
    if callable(params.update):
        rule = parts.freeze_update(params.update, rows, n_rows, n_outputs)
        return Classical(rule, "none", params.line_search)
    if params.update == "auto":
        return TrustRegion(params.line_search)
    guard, zero = params.safeguard, np.zeros((), rows.dtype)
    frozen = (
        Traced(lambda g, h: jnp.asarray(guard(g, h), zero.dtype).reshape(()), zero, zero)
        if callable(guard)
        else guard
    )
    line_search = params.line_search or ("tree" if params.update == "natural" else None)
    return Classical(params.update, frozen, line_search)


def method_for(
    objective: Objective,
    params: Params,
    loss: FrozenLoss,
    rule: ParamsRule | None,
    rows: Rows,
    n_rows: int,
) -> Method:
    """`n_rows` leaves out the padding."""
    if params.line_search == "leaf" and objective.coupling != "row":
        raise ValueError(
            "line_search='leaf' needs a loss for each row; use 'tree' with one that couples them"
        )
    n_outputs, shares = objective.n_outputs, _shares_trees(objective, params, loss)
    width, is_full = n_outputs if shares else 1, shares and _uses_matrices(params, loss)
    sampler = criterion = solver = None
    if params.row_sampler is not None:
        sampler = parts.freeze_sampler(params.row_sampler, rows, n_rows, n_outputs)
    if params.split_criterion is not None:
        splits_are_full = is_full and params.update != "hybrid"
        criterion = parts.freeze_criterion(params.split_criterion, width, splits_are_full)
    if params.leaf_solver is not None:
        shape = (width, node_capacity(params.max_depth, len(rows.y)))
        solver = parts.freeze_solver(params.leaf_solver, rows, n_rows, n_outputs, shape, is_full)
    return Method(
        loss=loss,
        update=_update(params, rows, n_rows, n_outputs),
        params_rule=rule,
        kernels=choose_kernels(),
        depth_limit=int(params.max_depth),
        counts_rows=bool(
            params.min_child_samples > 1 or (criterion and parts.counts_rows(criterion))
        ),
        shares_trees=shares,
        has_equivalent_minimum=params.min_equivalent_samples is not None,
        sampler=sampler,
        criterion=criterion,
        solver=solver,
    )
