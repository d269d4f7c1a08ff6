"""From parameters to the parts of a round. This is the one place where variants are told apart."""

import dataclasses
import hashlib
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from jaxboost.boosting import updates
from jaxboost.boosting.combiners import Additive, Dart, Momentum
from jaxboost.boosting.linear_learner import Linear, LinearUpdate
from jaxboost.boosting.parts import Combiner, HeldOut, Learner, Sampler, UpdateRule
from jaxboost.boosting.samplers import SAMPLERS
from jaxboost.boosting.step import step
from jaxboost.boosting.task import Task, follow, init
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_region import TrustRegion, trust_region
from jaxboost.boosting.trust_state import Traits
from jaxboost.data.bins import padded_size
from jaxboost.data.schema import Schema
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.tracing import describe
from jaxboost.training import freezing
from jaxboost.training.compilation.stages import without_losses
from jaxboost.training.constraints import constraints_of
from jaxboost.training.freezing import Sizes
from jaxboost.training.params import Params
from jaxboost.training.user_parts import CheckedSampler, CheckedUpdate, UserPart
from jaxboost.trees.grow import Limits
from jaxboost.trees.structure import node_capacity

_MIN_LINEAR_CURVATURE = 1e-5  # XGBoost's
_DART_ROUNDS_MULTIPLE = 128
_FIELD_OF_PARAM = {"row_sampler": "sampler"}


class Layout(NamedTuple):
    """How a model holds each round."""

    shares_trees: bool
    n_parallel: int  # trees for each output; 0 for a linear model
    is_exact: bool


def layout_of(params: Params, tree: Tree) -> Layout:
    n_parallel = 0 if params.booster == "gblinear" else int(params.num_parallel_tree)
    return Layout(tree.shares_trees, n_parallel, tree.is_exact)


def _uses_matrices(params: Params, has_matrices: bool) -> bool:
    is_second_order = params.auto is not None or params.update in ("newton", "hybrid")
    return has_matrices and (is_second_order or isinstance(params.update, UpdateRule))


def _shares_trees(objective: Objective, params: Params, has_matrices: bool) -> bool:
    """Decide whether outputs share trees. A matrix needs that; Fisher's can make do without."""
    uses_matrices = _uses_matrices(params, has_matrices)
    is_fisher = objective.curvature == "fisher"
    needs_sharing = uses_matrices and not is_fisher
    if needs_sharing and params.multi_strategy == "one_output_per_tree":
        raise ValueError("a full curvature needs multi_strategy='multi_output_tree'")
    if callable(params.update) and has_matrices and not (is_fisher or uses_matrices):
        raise ValueError(
            "an update of your own gets diagonal curvatures, so it cannot use a full one"
        )
    is_asked_for = params.multi_strategy == "multi_output_tree"
    shares = objective.n_outputs > 1 and (needs_sharing or is_asked_for)
    if shares and uses_matrices and params.reg_alpha > 0:
        raise ValueError("reg_alpha cannot be used with a full curvature")
    return shares


def _refuse_mismatches(
    objective: Objective, params: Params, shares_trees: bool, is_monotone: bool
) -> None:
    if objective.coupling != "row" and params.line_search == "leaf":
        raise ValueError(
            "line_search='leaf' needs a loss for each row; use 'tree' with one that couples them"
        )
    if objective.coupling == "group" and params.sampling_method in ("goss", "gradient_based"):
        raise ValueError(f"sampling_method={params.sampling_method!r} would break up the groups")
    if shares_trees and (is_monotone or params.booster == "gblinear"):
        name = "monotone_constraints" if is_monotone else "booster='gblinear'"
        raise ValueError(
            f"{name} cannot be used with trees that outputs share, or a full curvature"
        )


def make_tree(
    objective: Objective,
    params: Params,
    schema: Schema,
    sizes: Sizes,
    has_matrices: bool,
    depth: int,
) -> Tree:
    """Make the usual tree learner, with room for this depth."""
    shares_trees = _shares_trees(objective, params, has_matrices)
    constraints = constraints_of(params, schema)
    _refuse_mismatches(objective, params, shares_trees, constraints.is_monotone)
    width = objective.n_outputs if shares_trees else 1
    is_full = shares_trees and _uses_matrices(params, has_matrices)
    max_leaves = None if params.max_leaves is None else int(params.max_leaves)

    criterion = None
    if params.split_criterion is not None:
        splits_are_full = is_full and params.update != "hybrid"
        criterion = freezing.freeze_criterion(params.split_criterion, width, splits_are_full)
    leaf_solver = None
    if params.leaf_solver is not None:
        n_nodes = node_capacity(depth, max_leaves, len(sizes.rows.y))
        leaf_solver = freezing.freeze_solver(params.leaf_solver, sizes, width, n_nodes, is_full)

    criterion_counts = criterion is not None and freezing.counts_rows(criterion)
    return Tree(
        limits=Limits(depth, max_leaves, params.grow_policy == "lossguide"),
        constraints=constraints,
        shares_trees=shares_trees,
        counts_rows=bool(params.min_child_samples > 1 or criterion_counts),
        has_equivalent_minimum=params.min_equivalent_samples is not None,
        is_exact=params.tree_method == "exact",
        proposal=params.proposal if params.tree_method == "approx" else None,
        criterion=criterion,
        leaf_solver=leaf_solver,
    )


def make_learner(params: Params, tree: Tree) -> Learner:
    if params.booster == "gblinear":
        return Linear(0 if params.auto else _MIN_LINEAR_CURVATURE)
    learner = tree if params.learner is None else params.learner(tree)
    if not isinstance(learner, Learner):
        raise TypeError(f"learner must return a jb.Learner, not {learner!r}")
    return learner


def make_sampler(params: Params, sizes: Sizes) -> Sampler:
    if params.row_sampler is None:
        return SAMPLERS[params.sampling_method]
    if isinstance(params.row_sampler, Sampler):
        return CheckedSampler(params.row_sampler)
    return freezing.freeze_sampler(params.row_sampler, sizes)


def make_combiner(params: Params, tree: Tree, sizes: Sizes) -> Combiner:
    combiner: Combiner = Momentum() if params.momentum != 0 else Additive()
    if params.booster == "dart":
        n_parallel = int(params.num_parallel_tree)
        combiner = Dart(
            is_per_forest=params.normalize_type == "forest",
            max_rounds=padded_size(params.n_estimators + 1, _DART_ROUNDS_MULTIPLE),
            n_trees=n_parallel * (1 if tree.shares_trees else sizes.n_outputs),
            n_parallel=n_parallel,
            n_nodes=tree.n_nodes(len(sizes.rows.y)),
        )
    if params.combiner is not None:
        combiner = params.combiner(combiner)
    if not isinstance(combiner, Combiner):
        raise TypeError(f"combiner must return a jb.Combiner, not {combiner!r}")
    return combiner


def make_update(
    params: Params, sizes: Sizes, traits: Traits, knows_loss_before: bool
) -> UpdateRule:
    """Make the update rule. Only `"auto"` depends on the last two arguments."""
    update, line_search = params.update, params.line_search
    if isinstance(update, UpdateRule):
        return CheckedUpdate(update)
    rule: updates.Classical | TrustRegion
    if params.auto:
        rule = trust_region(params.auto, traits, line_search, knows_loss_before)
    elif callable(update):
        rule = updates.FromFunction(line_search, freezing.freeze_update(update, sizes))
    elif update == "gradient":
        rule = updates.Gradient(line_search)
    elif update == "natural":
        rule = updates.Natural(line_search or "tree")
    else:
        safeguard = params.safeguard
        if not isinstance(safeguard, str):
            safeguard = freezing.freeze_safeguard(safeguard, sizes.rows.dtype)
        rule = updates.Newton(line_search, safeguard, is_hybrid=update == "hybrid")
    return LinearUpdate(rule) if params.booster == "gblinear" else rule


def with_user_parts_frozen(
    task: Task, params: Params, margins: PyTree, optimiser_state: PyTree
) -> Task:
    """Name the user's classes by a digest of the round that they make."""
    if not params.user_objects:
        return task

    def first_round(task: Task, margins: Margins) -> PyTree:
        update_state = task.algorithm.update.init(task.loss, margins)
        velocity = margins if params.momentum != 0 else None
        first = init(task, margins[:, 0], margins, velocity, optimiser_state, update_state)
        state, added = step(task, first)
        held_out = follow(task, task.features.columns, HeldOut(margins, velocity), added, state)
        return state, added, held_out

    def trace(task: Task) -> PyTree:
        # The parts need not be hashable, so only the arrays are passed as arguments.
        arrays, structure = jax.tree.flatten((task, margins))

        def of_arrays(*arrays: jax.Array) -> PyTree:
            return first_round(*jax.tree.unflatten(structure, arrays))

        return jax.make_jaxpr(of_arrays, return_shape=True)(*arrays)

    try:
        traced, shapes = trace(without_losses(task))
    except NotImplementedError:  # a part differentiates or batches the loss
        traced, shapes = trace(task)
    words = [str(jax.tree.structure(shapes)), *describe(traced)]
    digest = hashlib.sha256(" ".join(words).encode()).hexdigest()
    fields = [_FIELD_OF_PARAM.get(name, name) for name in params.user_objects]
    frozen: PyTree = {field: UserPart(getattr(task.algorithm, field), digest) for field in fields}
    return dataclasses.replace(task, algorithm=dataclasses.replace(task.algorithm, **frozen))
