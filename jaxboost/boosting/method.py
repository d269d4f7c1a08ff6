"""The choices that a round's compiled code depends on, and how parameters decide them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import parts
from jaxboost.boosting.constraints import constraints_of
from jaxboost.boosting.loss_params import ParamsRule
from jaxboost.boosting.params import Params
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.boosting.updates import Classical, Update
from jaxboost.data.bins import padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.tracing import Traced
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.grow import Limits
from jaxboost.trees.kernels import choose_kernels, exact_kernels
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.structure import node_capacity


@dataclasses.dataclass(frozen=True)
class Method:
    """Everything about a fit that compiled code depends on, apart from shapes."""

    loss: FrozenLoss
    update: Update
    params_rule: ParamsRule | None
    kernels: Kernels
    limits: Limits
    counts_rows: bool
    shares_trees: bool  # one tree a round, with a value for every output in each leaf
    has_equivalent_minimum: bool
    constraints: Constraints
    is_exact: bool
    is_linear: bool
    proposal: str | None
    n_parallel: int
    dart_rounds: int | None  # that there is room for
    normalize_type: str
    sampler: parts.RowPart | str
    criterion: Traced | None
    solver: parts.LeafSolver | None

    def n_nodes(self, n_rows: int) -> int:
        return node_capacity(self.limits.depth, self.limits.leaves, n_rows)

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


def _refuse_mismatches(
    objective: Objective, params: Params, is_shared: bool, is_monotone: bool
) -> None:
    if objective.coupling != "row" and params.line_search == "leaf":
        raise ValueError(
            "line_search='leaf' needs a loss for each row; use 'tree' with one that couples them"
        )
    if objective.coupling == "group" and params.sampling_method in ("goss", "gradient_based"):
        raise ValueError(f"sampling_method={params.sampling_method!r} would break up the groups")
    if is_shared and (is_monotone or params.booster == "gblinear"):
        name = "monotone_constraints" if is_monotone else "booster='gblinear'"
        raise ValueError(
            f"{name} cannot be used with trees that outputs share, or a full curvature"
        )


def method_for(
    objective: Objective,
    params: Params,
    loss: FrozenLoss,
    rule: ParamsRule | None,
    rows: Rows,
    data: Dataset,
) -> Method:
    n_outputs, shares = objective.n_outputs, _shares_trees(objective, params, loss)
    width, is_full = n_outputs if shares else 1, shares and _uses_matrices(params, loss)
    constraints, is_exact = constraints_of(params, data.schema), params.tree_method == "exact"
    _refuse_mismatches(objective, params, shares, constraints.is_monotone)
    leaves = None if params.max_leaves is None else int(params.max_leaves)
    limits = Limits(int(params.max_depth), leaves, params.grow_policy == "lossguide")
    sampler: Any = params.sampling_method
    criterion = solver = None
    if params.row_sampler is not None:
        sampler = parts.freeze_sampler(params.row_sampler, rows, len(data), n_outputs)
    if params.split_criterion is not None:
        splits_are_full = is_full and params.update != "hybrid"
        criterion = parts.freeze_criterion(params.split_criterion, width, splits_are_full)
    if params.leaf_solver is not None:
        shape = (width, node_capacity(limits.depth, leaves, len(rows.y)))
        solver = parts.freeze_solver(params.leaf_solver, rows, len(data), n_outputs, shape, is_full)
    return Method(
        loss=loss,
        update=_update(params, rows, len(data), n_outputs),
        params_rule=rule,
        kernels=exact_kernels() if is_exact else choose_kernels(),
        limits=limits,
        counts_rows=bool(
            params.min_child_samples > 1 or (criterion and parts.counts_rows(criterion))
        ),
        shares_trees=shares,
        has_equivalent_minimum=params.min_equivalent_samples is not None,
        constraints=constraints,
        is_exact=is_exact,
        is_linear=params.booster == "gblinear",
        proposal=params.proposal if params.tree_method == "approx" else None,
        n_parallel=int(params.num_parallel_tree),
        dart_rounds=padded_size(params.n_estimators + 1, 128) if params.booster == "dart" else None,
        normalize_type=params.normalize_type,
        sampler=sampler,
        criterion=criterion,
        solver=solver,
    )
