"""The records that pass between `grow`, a `Splitter` and a `Frontier`."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float32, Int32

from jaxboost.data.bins import Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.gain import Criterion
from jaxboost.trees.kernels.layout import Capacity, Channels, Kernels, Plan

# Maps the heap indices of some nodes, and their common depth, to the features that each may use.
FeatureFilter = Callable[[Int32[Array, " batch"], Int32[Array, ""]], Bool[Array, "batch features"]]


class Rules(NamedTuple):
    """All that decides how a node is split."""

    criterion: Criterion
    features: FeatureFilter
    constraints: Constraints
    max_depth: Int32[Array, ""]  # traced, and at most `Limits.depth`
    proposal: str | None  # "tree" or "node", if only quantiles of the curvature are candidates
    sketch_eps: Float32[Array, ""]  # the spacing of those quantiles


class Limits(NamedTuple):
    """The static limits on a tree, which size its arrays."""

    depth: int  # the greatest `max_depth` that there is room for
    leaves: int | None = None
    is_best_first: bool = False


class TreeTask(NamedTuple):
    """Everything that stays the same while one tree grows."""

    kernels: Kernels
    bins: Bins | Presorted
    channels: Channels
    sampled: Bool[Array, " rows"]
    rules: Rules
    limits: Limits
    capacity: Capacity


class Batch(NamedTuple):
    """The nodes to search next, which are all at one depth.

    Entries 2i and 2i + 1 are the children of row i of the plan. The root is entry 1 of the first
    batch. An entry whose number is below 0 is no node, and its other fields mean nothing.
    """

    plan: Plan
    needs_splitting: bool  # False if the batch is known, when tracing, to hold only the root
    nodes: Int32[Array, " batch"]
    heap_indices: Int32[Array, " batch"]
    depth: Int32[Array, ""]
    sums: Float32[Array, "batch channels"]  # the root's are the splitter's `root_sums` so far
    bounds: Float32[Array, "batch 2"] | None  # on the steps, under monotone constraints
    allowed: Bool[Array, "batch features"]  # by column sampling and interaction constraints


class BestSplit(NamedTuple):
    """The best split of each of some nodes, whether or not it will be made."""

    nodes: Int32[Array, " batch"]
    heap_indices: Int32[Array, " batch"]
    slots: Int32[Array, " batch"]  # where each node's histogram is kept
    test: Int32[Array, "batch 3"]  # FEATURE, BIN and MISSING_BIN
    words: Int32[Array, "batch words"]  # a set of categories or an exact threshold; may be empty
    gain: Float32[Array, " batch"]
    child_sums: Float32[Array, "batch 2 channels"]
    is_worthwhile: Bool[Array, " batch"]  # a real node, above `max_depth`, that gains enough
