"""Monotone and interaction constraints, by XGBoost's rules.

A *source* is a column of the user's table. The trees may see one as several features.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxboost.data.bins import FIRST_CELL, MISSING_CELL, Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.kernels.layout import LEFT, SplitTable
from jaxboost.trees.structure import of_children, parents_of

Sources = Int32[Array, "*shape"]


class PathFeatures(NamedTuple):
    """What interaction constraints must know of the splits above each node."""

    groups: Bool[Array, "nodes groups"]  # those that hold every source on its path
    last_source: Int32[Array, " nodes"]  # that of its parent's split; -1 at the root

    def of_nodes(self, nodes: Int32[Array, " batch"]) -> "PathFeatures":
        return PathFeatures(groups=self.groups[nodes], last_source=self.last_source[nodes])


def _is_among(sources: Sources, members: tuple[int, ...]) -> Bool[Array, "*shape"]:
    return jnp.isin(sources, np.array(members, np.int32))


class Constraints(NamedTuple):
    """The sources in which the model must rise or fall, and the groups that may interact."""

    rising: tuple[int, ...] = ()
    falling: tuple[int, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def is_monotone(self) -> bool:
        return bool(self.rising or self.falling)

    def directions(self, sources: Sources) -> Int32[Array, "*shape"]:
        """Give 1 for a rising source, -1 for a falling one, and else 0."""
        rises = _is_among(sources, self.rising).astype(jnp.int32)
        falls = _is_among(sources, self.falling).astype(jnp.int32)
        return rises - falls

    def of_splits(self, bins: Bins | Presorted, features: Array, last_left: Array | int) -> Array:
        """Give the directions of splits. One that only isolates missing values has none."""
        directions = self.directions(bins.sources)[features]
        if isinstance(bins, Presorted):
            return directions
        missing_bins = (bins.features[MISSING_CELL] - bins.features[FIRST_CELL])[features]
        return jnp.where(last_left + 1 == missing_bins, 0, directions)

    def memberships(self, sources: Sources) -> Bool[Array, "*shape groups"]:
        """Say which groups each source is in."""
        groups = self.groups or ((),)
        return jnp.stack([_is_among(sources, group) for group in groups], axis=-1)

    def empty_paths(self, n_nodes: int) -> PathFeatures | None:
        """The paths of a tree with no splits; None if there are no interaction constraints."""
        if self.groups is None:
            return None
        return PathFeatures(
            groups=jnp.ones((n_nodes, len(self.groups) or 1), bool),
            last_source=jnp.full(n_nodes, -1, jnp.int32),
        )

    def allowed(self, paths: PathFeatures, sources: Sources) -> Bool[Array, "nodes features"]:
        """Say which features may extend each path. A source in no group can follow only itself."""
        shares_group = (paths.groups[:, None] & self.memberships(sources)[None]).any(axis=2)
        last = paths.last_source[:, None]
        return shares_group | (last == sources[None]) | (last < 0)


def children_bounds(
    bounds: Float[Array, "batch 2"],
    steps: Float[Array, "batch 2"],
    directions: Int32[Array, " batch"],
) -> Float[Array, "batch 2 2"]:
    """Give each child of some splits the least and the greatest step allowed below it.

    The mean of a constrained split's two steps is one child's ceiling and the other's floor.
    """
    # Where a split only isolates missing values, either child may be the lower.
    rises = jnp.sign(steps[:, 1] - steps[:, 0]).astype(jnp.int32)
    directions = jnp.where(rises == 0, directions, rises * jnp.abs(directions))
    middle = steps.mean(axis=1)[:, None]
    signs = directions[:, None] * jnp.array([[-1, 1]])
    floors = jnp.where(signs > 0, middle, bounds[:, :1])
    ceilings = jnp.where(signs < 0, middle, bounds[:, 1:])
    return jnp.stack([floors, ceilings], axis=2)


class _LeavesBelow(NamedTuple):
    """A summary of the values of the leaves below each node."""

    least: Float[Array, " nodes"]
    greatest: Float[Array, " nodes"]
    weighted_sum: Float[Array, " nodes"]


def made_monotone(
    values: Float[Array, " nodes"],
    splits: SplitTable,
    covers: Float32[Array, " nodes"],
    direction: Int32[Array, " nodes"],
    depth: int,
) -> Float[Array, " nodes"]:
    """Clip any leaf values so that they obey the constraints. If they do, nothing changes.

    Where the two sides of a constrained split overlap, both are clipped at their weighted mean.
    """
    is_split = splits[:, LEFT] > 0
    nodes = jnp.arange(len(splits), dtype=jnp.int32)
    parents = parents_of(splits)

    def summarise_children(_: Array, below: _LeavesBelow) -> _LeavesBelow:
        least = jnp.minimum(*of_children(splits, below.least))
        greatest = jnp.maximum(*of_children(splits, below.greatest))
        weighted_sum = jnp.add(*of_children(splits, below.weighted_sum))
        return _LeavesBelow(
            least=jnp.where(is_split, least, below.least),
            greatest=jnp.where(is_split, greatest, below.greatest),
            weighted_sum=jnp.where(is_split, weighted_sum, below.weighted_sum),
        )

    weights = covers.astype(values.dtype)
    at_leaves = _LeavesBelow(least=values, greatest=values, weighted_sum=weights * values)
    below = lax.fori_loop(0, depth, summarise_children, at_leaves)

    lower_child = splits[:, LEFT] + (direction < 0)
    upper_child = 2 * splits[:, LEFT] + 1 - lower_child
    top_of_lower = below.greatest[lower_child]
    bottom_of_upper = below.least[upper_child]
    mean = below.weighted_sum / jnp.where(weights > 0, weights, 1)
    boundary = jnp.clip(mean, bottom_of_upper, top_of_lower)
    is_violated = is_split & (direction != 0) & (top_of_lower > bottom_of_upper)
    gets_ceiling = is_violated[parents] & (nodes == lower_child[parents])
    gets_floor = is_violated[parents] & (nodes == upper_child[parents])

    def inherit_bounds(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        floor, ceiling = (bound[parents] for bound in bounds)
        limit = jnp.clip(boundary[parents], floor, ceiling)
        return jnp.where(gets_floor, limit, floor), jnp.where(gets_ceiling, limit, ceiling)

    unbounded = jnp.full_like(values, jnp.inf)
    floor, ceiling = lax.fori_loop(0, depth, inherit_bounds, (-unbounded, unbounded))
    return jnp.where(is_split, 0, jnp.clip(values, floor, ceiling))
