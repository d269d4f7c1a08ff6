"""Fitting a round's trees: their structure, which has no derivative, and then their leaf values."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int32, PyTree, Real, UInt32

from jaxboost.boosting.autodiff import with_derivative
from jaxboost.boosting.compiler_hints import map_first_axis
from jaxboost.boosting.custom import LeafSolver, row_keywords
from jaxboost.boosting.draws import fold_in, sample_features
from jaxboost.boosting.fitted import FittedTrees, MonotoneProjection, add_trees, in_sample
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.boosting.parts import (
    FeatureColumns,
    Features,
    Key,
    ManyMargins,
    Quadratic,
    RowCounts,
    Trees,
    Values,
)
from jaxboost.boosting.penalties import MIN_GAIN, equivalent_min_curvature, xgboost_penalties
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.objective import SAMPLE_WEIGHT
from jaxboost.objectives.tracing import Traced
from jaxboost.trees import gain
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.frontiers import Frontier
from jaxboost.trees.gain import Criterion
from jaxboost.trees.grow import Limits, grow
from jaxboost.trees.kernels.layout import BIN, FEATURE, LEFT, Kernels
from jaxboost.trees.missing import with_unseen_to_larger_child
from jaxboost.trees.penalties import Penalties
from jaxboost.trees.search import Rules
from jaxboost.trees.splitters import Splitter
from jaxboost.trees.structure import Structure, node_capacity, pruned

GROWN = "grown"  # names the trees to `jax.checkpoint`


class _Target(NamedTuple):
    """What one tree is fitted to, with its rows weighted. Its width is 1, or all outputs."""

    gradient: Float[Array, "width rows"]
    curvature: Float[Array, "*widths rows"]
    leaf_curvature: Float[Array, "*widths rows"] | None
    penalties: Penalties
    may_use: Bool[Array, " columns"] | None


class _Shared(NamedTuple):
    """What all of a round's trees are grown from."""

    hyper: Hyperparams
    features: Features
    row_counts: RowCounts
    row_weight: Real[Array, " rows"]


class _Grown(NamedTuple):
    structure: Structure
    covers: Float[Array, "*trees nodes"]
    leaves: Int32[Array, "*trees rows"]


@dataclasses.dataclass(frozen=True)
class Tree:
    """Regression trees on gradients and curvatures (Chen and Guestrin 2016, section 2.2).

    Attributes:
        limits: The depth and leaves that there is room for.
        constraints: Monotone and interaction constraints.
        shares_trees: Whether a round has one tree, whose leaves have a value for every output.
        counts_rows: Whether histograms count rows, as well as summing g and h.
        has_equivalent_minimum: Whether `min_equivalent_samples` replaces `min_child_weight`.
        is_exact: Whether every gap between values is a candidate, and γ prunes afterwards.
        proposal: "tree" or "node", if only quantiles of the curvature are candidates.
        criterion: The user's gain of a split.
        leaf_solver: The user's leaf values.
        columns_by_output: The numbers of the columns that each output's trees may split on.
        splitter: What finds each node's best split; by default the fastest that can.
        frontier: What chooses the splits to make, and the nodes to search next.
    """

    limits: Limits
    constraints: Constraints
    shares_trees: bool
    counts_rows: bool
    has_equivalent_minimum: bool
    is_exact: bool
    proposal: str | None
    criterion: Traced | None
    leaf_solver: LeafSolver | None
    columns_by_output: tuple[tuple[int, ...], ...] | None = None
    splitter: Splitter | None = None
    frontier: Frontier | None = None

    def n_nodes(self, n_rows: int) -> int:
        """Count the nodes that a tree on so many rows has room for."""
        return node_capacity(self.limits.depth, self.limits.leaves, n_rows)

    def init(self, features: Features, margins: Margins) -> None:
        return None

    def record(self, state: None, values: Values) -> None:
        return None

    def add_to(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        trees: Trees | None,
        margins: ManyMargins,
        values: Values,
    ) -> ManyMargins:
        assert trees is not None
        return add_trees(kernels, columns, trees.structure.splits, margins, values)

    def fit(
        self,
        key: Key,
        features: Features,
        loss: BoundLoss,
        margins: Margins,
        quadratic: Quadratic,
        row_counts: RowCounts,
        state: None,
        hyper: Hyperparams,
    ) -> FittedTrees:
        """Grow a tree for each output, or one for all, and find w = -G / (H + λ) in its leaves."""
        row_counts = jnp.where(loss.rows.weight > 0, row_counts, jnp.zeros_like(row_counts))
        penalties = self._penalties(loss, quadratic, hyper)
        targets = self._targets(features, loss, quadratic, penalties)
        shared = _Shared(hyper, features, row_counts, _row_weight(loss))
        grown = self._grow_round(loss.kernels, shared, key, targets)

        keywords = self._solver_keywords(loss, margins, row_counts, hyper)
        values, gradient_sums = self._solve_round(loss, row_counts, keywords, grown, targets)
        is_finite = jnp.isfinite(gradient_sums).all() & jnp.isfinite(values).all()
        trees = Trees(grown.structure, grown.covers)
        is_obeyed = quadratic.leaf_curvature is None and self.leaf_solver is None
        return FittedTrees(
            trees=trees,
            # A round that fails leaves the margins as they were, for the diagnosis.
            values=jnp.where(is_finite, values, 0),
            gradient_sums=gradient_sums,
            leaves=grown.leaves,
            row_counts=row_counts,
            penalties=penalties,
            projection=self.projection(features, trees, is_obeyed),
            is_finite=is_finite,
        )

    def projection(
        self, features: Features, trees: Trees, is_obeyed: bool = False
    ) -> MonotoneProjection | None:
        """Make what enforces the monotone constraints on these trees, if there are any."""
        if not self.constraints.is_monotone:
            return None
        splits = trees.structure.splits
        directions = self.constraints.of_splits(features, splits[..., FEATURE], splits[..., BIN])
        return MonotoneProjection(splits, trees.covers, directions, self.limits.depth, is_obeyed)

    def _penalties(self, loss: BoundLoss, quadratic: Quadratic, hyper: Hyperparams) -> Penalties:
        penalties = quadratic.penalties or xgboost_penalties(hyper, len(quadratic.gradient))
        if not self.has_equivalent_minimum:
            return penalties
        return penalties._replace(min_curvature=equivalent_min_curvature(loss, quadratic, hyper))

    def _targets(
        self, features: Features, loss: BoundLoss, quadratic: Quadratic, penalties: Penalties
    ) -> _Target:
        """Weigh the rows, and give each tree its part along a leading axis."""
        terms = (quadratic.gradient, quadratic.curvature, quadratic.leaf_curvature)
        gradient, curvature, leaf_curvature = jax.tree.map(loss.weighted, terms)
        whole = _Target(gradient, curvature, leaf_curvature, penalties, None)
        if self.shares_trees:
            targets = jax.tree.map(lambda array: array[None], whole)
        else:
            diagonals = jax.tree.map(lambda term: diagonal(term) if term.ndim == 3 else term, whole)
            targets = jax.tree.map(lambda array: array[:, None], diagonals)
        return targets._replace(may_use=self._column_masks(features, len(targets.gradient)))

    def _column_masks(
        self, features: Features, n_trees: int
    ) -> Bool[Array, "trees columns"] | None:
        if self.columns_by_output is None:
            return None
        columns = np.arange(len(features.all_sources))
        is_valid = all(set(listed) <= set(columns) for listed in self.columns_by_output)
        if len(self.columns_by_output) != n_trees or not is_valid:
            raise ValueError(
                f"columns_by_output must list, for each of a round's {n_trees} trees, some numbers "
                f"from 0 to {len(columns) - 1}"
            )
        return jnp.asarray([np.isin(columns, listed) for listed in self.columns_by_output])

    def _grow_round(self, kernels: Kernels, shared: _Shared, key: Key, targets: _Target) -> _Grown:
        """Grow a tree for each target."""

        @custom_vmap
        def grow_all(*arguments: PyTree) -> _Grown:
            return self._grow_trees(kernels, (), *arguments)

        # A caller's `vmap` has no name, without which it would copy the workspace at every node.
        @grow_all.def_vmap
        def _(size: int, is_batched: PyTree, *arguments: PyTree) -> tuple[_Grown, PyTree]:
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_batched))
            grow_named = functools.partial(self._grow_trees, kernels, ("fits",))
            grown = jax.vmap(grow_named, axes, axis_name="fits", axis_size=size)(*arguments)
            return grown, jax.tree.map(lambda _: True, grown)

        keys = fold_in(key, jnp.arange(len(targets.gradient)))
        grown = grow_all(*lax.stop_gradient((shared, keys, targets)))
        return jax.tree.map(lambda array: checkpoint_name(array, GROWN), grown)

    def _grow_trees(
        self,
        kernels: Kernels,
        axis_names: tuple[str, ...],
        shared: _Shared,
        keys: UInt32[Array, " trees"],
        targets: _Target,
    ) -> _Grown:
        if len(keys) > 1 and kernels.grows_together(shared.features, len(keys)):
            grow_one = functools.partial(self._grow_tree, kernels, (*axis_names, "trees"), shared)
            return jax.vmap(grow_one, axis_name="trees")(keys, targets)
        grow_one = functools.partial(self._grow_tree, kernels, axis_names, shared)
        return map_first_axis(lambda key_and_target: grow_one(*key_and_target), (keys, targets))

    def _grow_tree(
        self,
        kernels: Kernels,
        axis_names: tuple[str, ...],
        shared: _Shared,
        key: Key,
        target: _Target,
    ) -> _Grown:
        hyper, features, row_counts = shared.hyper, shared.features, shared.row_counts
        channels = gain.as_channels(target.gradient, target.curvature)
        if row_counts.dtype != bool:
            channels = in_sample(row_counts, channels)
        if self.counts_rows:
            channels = jnp.pad(channels, ((0, 1), (0, 0)), constant_values=1)

        penalties = jax.tree.map(lambda penalty: penalty.astype(jnp.float32), target.penalties)
        min_gain = penalties.min_gain
        if self.is_exact:  # as in XGBoost, γ is then applied once the tree is grown
            penalties = penalties._replace(min_gain=jnp.minimum(min_gain, MIN_GAIN))
        is_full = target.curvature.ndim == 3
        criterion = Criterion(penalties, is_full, self.counts_rows, self.criterion)
        shares = jnp.stack(
            [hyper.colsample_bytree, hyper.colsample_bylevel, hyper.colsample_bynode]
        )
        may_use = features.all_sources if target.may_use is None else target.may_use
        rules = Rules(
            criterion=criterion,
            features=sample_features(key, shares, features, may_use),
            constraints=self.constraints,
            max_depth=hyper.max_depth,
            proposal=self.proposal,
            sketch_eps=hyper.sketch_eps.astype(jnp.float32),
        )
        channels = channels.astype(jnp.float32)
        is_sampled = row_counts.astype(bool)
        tree = grow(
            kernels,
            features,
            channels,
            is_sampled,
            rules,
            self.limits,
            axis_names,
            splitter=self.splitter,
            frontier=self.frontier,
        )
        if self.is_exact:
            tree = pruned(tree, min_gain[0])

        leaves = kernels.find_leaves(features.columns, tree.splits)
        tree = tree._replace(
            row_weights=kernels.weigh_nodes(tree.splits, leaves, shared.row_weight)
        )
        covers = criterion.cover(tree.sums.T)
        return _Grown(with_unseen_to_larger_child(tree, features), covers, leaves)

    def _solver_keywords(
        self, loss: BoundLoss, margins: Margins, row_counts: RowCounts, hyper: Hyperparams
    ) -> Mapping[str, Array]:
        if self.leaf_solver is None:
            return {}
        rows = loss.rows
        weight = rows.weight.astype(rows.dtype) * row_counts.astype(rows.dtype)
        sampled = rows._replace(weight=weight)
        return row_keywords(sampled, margins, hyper.round, self.leaf_solver.n_rows)

    def _solve_round(
        self,
        loss: BoundLoss,
        row_counts: RowCounts,
        keywords: Mapping[str, Array],
        grown: _Grown,
        targets: _Target,
    ) -> tuple[Values, Values]:
        """Find each node's value, and its sum of gradients, which is NaN if any of its sums is."""
        solve_one = functools.partial(self._solve_tree, loss, row_counts, keywords)
        n_trees = len(grown.leaves)
        by_tree = (jnp.arange(n_trees, dtype=jnp.int32), grown, targets)
        if n_trees > 1:
            values, gradient_sums = jax.vmap(solve_one)(*by_tree)
        else:
            values, gradient_sums = solve_one(*jax.tree.map(lambda array: array[0], by_tree))
        n_nodes = values.shape[-1]
        return values.reshape(-1, n_nodes), gradient_sums.reshape(-1, n_nodes)

    def _solve_tree(
        self,
        loss: BoundLoss,
        row_counts: RowCounts,
        keywords: Mapping[str, Array],
        output: Int32[Array, ""],
        grown: _Grown,
        target: _Target,
    ) -> tuple[Values, Values]:
        tree, gradient, penalties = grown.structure, target.gradient, target.penalties
        has_one_curvature = target.leaf_curvature is None
        curvature = target.curvature if target.leaf_curvature is None else target.leaf_curvature
        terms = gain.as_channels(gradient, curvature)

        def sum_rows(
            loss: BoundLoss, counts: RowCounts, leaves: Int32[Array, " rows"], terms: Array
        ) -> Array:
            return loss.sums_by_leaf((in_sample(counts, terms),), leaves, len(tree.gains))[0]

        if has_one_curvature and gradient.dtype == tree.sums.dtype:
            # Growth has summed them already, so the rows are summed again only for a derivative.
            sums = with_derivative(
                lambda from_growth, *_: from_growth,
                lambda _, from_growth, *rows: sum_rows(*rows),
                *(tree.sums.T[: len(terms)], loss, row_counts, grown.leaves, terms),
            )
        else:
            sums = sum_rows(loss, row_counts, grown.leaves, terms)
        if not has_one_curvature:
            # Growth has applied the least curvature, to the curvature on which it chose splits.
            penalties = penalties._replace(min_curvature=jnp.zeros_like(penalties.l2))

        formula = Criterion(penalties, curvature.ndim == 3, False)
        is_leaf = tree.splits[:, LEFT] == 0
        if self.leaf_solver is None:
            values = formula.value(sums)
            if tree.bounds is not None and has_one_curvature:
                lowest, highest = tree.bounds.T[:, None].astype(values.dtype)
                values = jnp.clip(values, lowest, highest)
        else:
            count = sum_rows(loss, row_counts > 0, grown.leaves, jnp.ones_like(gradient[0]))
            is_leaf &= count > 0
            # Nodes that hold no rows must not give 0 / 0, whose derivative would spoil the others.
            G, H, _ = formula.unpack(jnp.where(is_leaf[None], sums, 1))
            node_sums = (G, H, jnp.maximum(count, 1))
            keywords = {**keywords, "output": output}
            values = self.leaf_solver(node_sums, penalties.l2, keywords, grown.leaves)
        gradient_sums = jnp.where(jnp.isfinite(sums).all(), sums[: len(gradient)], jnp.nan)
        return jnp.where(is_leaf[None], values, 0), gradient_sums


def _row_weight(loss: BoundLoss) -> Real[Array, " rows"]:
    """Find each row's weight. A loss that couples rows applies it itself, from among its extras."""
    rows = loss.rows
    if loss.is_separable or SAMPLE_WEIGHT not in rows.extras:
        return rows.weight
    return loss.weighted(rows.extras[SAMPLE_WEIGHT])
