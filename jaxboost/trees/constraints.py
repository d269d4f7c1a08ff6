"""Monotone and interaction constraints, by XGBoost's rules."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxboost.data.bins import FIRST_CELL, MISSING_CELL, Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.kernels.layout import LEFT, SplitTable
from jaxboost.trees.structure import of_children, parents_of

Sources = Int32[Array, "*shape"]  # columns of the user's table


class PathFeatures(NamedTuple):
    """What the splits above each node leave it, under interaction constraints."""

    groups: Bool[Array, "nodes groups"]  # those that hold every column on its path
    last_source: Int32[Array, " nodes"]  # -1 at the root


class Constraints(NamedTuple):
    rising: tuple[int, ...] = ()
    falling: tuple[int, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def is_monotone(self) -> bool:
        return bool(self.rising or self.falling)

    def directions(self, sources: Sources) -> Int32[Array, "*shape"]:
        rises, falls = (
            jnp.isin(sources, np.array(own, np.int32)).astype(jnp.int32) for own in self[:2]
        )
        return rises - falls

    def of_splits(self, bins: Bins | Presorted, features: Array, last_left: Any) -> Array:
        """A split that only parts missing values from all others has no direction."""
        directions = self.directions(bins.sources)[features]
        if isinstance(bins, Presorted):
            return directions
        missing_bins = (bins.features[MISSING_CELL] - bins.features[FIRST_CELL])[features]
        return jnp.where(last_left + 1 == missing_bins, 0, directions)

    def memberships(self, sources: Sources) -> Bool[Array, "*shape groups"]:
        groups = self.groups or ((),)
        return jnp.stack([jnp.isin(sources, np.array(own, np.int32)) for own in groups], axis=-1)

    def first_lineage(self, n_nodes: int) -> PathFeatures | None:
        if self.groups is None:
            return None
        return PathFeatures(
            jnp.ones((n_nodes, len(self.groups) or 1), bool), jnp.full(n_nodes, -1, jnp.int32)
        )

    def allowed(self, lineage: PathFeatures, sources: Sources) -> Bool[Array, "nodes features"]:
        """A column that is in no group can follow only itself."""
        shares_group = (lineage.groups[:, None] & self.memberships(sources)[None]).any(axis=2)
        last = lineage.last_source[:, None]
        return shares_group | (last == sources[None]) | (last < 0)


def children_bounds(
    bounds: Float[Array, "batch 2"],
    steps: Float[Array, "batch 2"],
    directions: Int32[Array, " batch"],
) -> Float[Array, "batch 2 2"]:
    """The mean of a constrained split's steps is one child's ceiling and the other's floor."""
    # Where only missing values are parted, the lower child may be either.
    rises = jnp.sign(steps[:, 1] - steps[:, 0]).astype(jnp.int32)
    directions = jnp.where(rises == 0, directions, rises * jnp.abs(directions))
    middle, signs = steps.mean(axis=1)[:, None], directions[:, None] * jnp.array([[-1, 1]])
    floors, ceilings = (
        jnp.where(signs > 0, middle, bounds[:, :1]),
        jnp.where(signs < 0, middle, bounds[:, 1:]),
    )
    return jnp.stack([floors, ceilings], axis=2)


def made_monotone(
    values: Float[Array, " nodes"],
    splits: SplitTable,
    covers: Float32[Array, " nodes"],
    direction: Int32[Array, " nodes"],
    depth: int,
) -> Float[Array, " nodes"]:
    """Any leaf values, clipped so that they obey the constraints. If they do, nothing changes.

    Where the two sides of a constrained split overlap, both are clipped at their weighted mean.
    """
    is_split = splits[:, LEFT] > 0
    nodes, parents = jnp.arange(len(splits), dtype=jnp.int32), parents_of(splits)

    def gather_up(_: Array, below: tuple[Array, ...]) -> tuple[Array, ...]:
        joins = zip((jnp.minimum, jnp.maximum, jnp.add), below, strict=True)
        return tuple(
            jnp.where(is_split, join(*of_children(splits, own)), own) for join, own in joins
        )

    weights = covers.astype(values.dtype)
    least, most, total = lax.fori_loop(0, depth, gather_up, (values, values, weights * values))
    lower = splits[:, LEFT] + (direction < 0)
    top, bottom = most[lower], least[2 * splits[:, LEFT] + 1 - lower]
    cut = jnp.clip(total / jnp.where(weights > 0, weights, 1), bottom, top)

    is_bounded = (is_split & (direction != 0) & (top > bottom))[parents]
    is_lower = nodes == lower[parents]
    is_upper = nodes == 2 * splits[parents, LEFT] + 1 - lower[parents]

    def clip_down(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        floor, ceiling = bounds[0][parents], bounds[1][parents]
        own = jnp.clip(cut[parents], floor, ceiling)
        return jnp.where(is_bounded & is_upper, own, floor), jnp.where(
            is_bounded & is_lower, own, ceiling
        )

    unbounded = jnp.full_like(values, jnp.inf)
    return jnp.where(
        is_split, 0, jnp.clip(values, *lax.fori_loop(0, depth, clip_down, (-unbounded, unbounded)))
    )
