"""Frontiers: which of the splits that have been found are made, and in what order.

After each search `grow` asks the frontier two things. `select` says which splits go into the tree
now. `grow` numbers their children, and `next_nodes` then plans whose children to search next.
"""

import dataclasses
from typing import NamedTuple, Protocol, TypeVar, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxboost.trees.kernels.layout import CHILD_SLOT, HEAP_INDEX, LEFT, Capacity, Plan
from jaxboost.trees.search import BestSplit, Limits, TreeTask
from jaxboost.trees.structure import MAX_DEPTH, depth_of, put, rank_among, split_word_count

State = TypeVar("State")  # what a frontier keeps from batch to batch: any pytree

_UNUSED = -2  # fills a row of a plan that has no children at all


class Frontier(Protocol[State]):
    """Holds the nodes that wait to be split. It is hashable."""

    def capacity(self, limits: Limits, n_nodes: int, preferred_tile: int) -> Capacity:
        """Size the working memory for a tree of at most `n_nodes` nodes."""

    def init(self, task: TreeTask) -> State:
        """The state before the root is searched."""

    def select(
        self, task: TreeTask, state: State, splits: BestSplit, n_nodes: Int32[Array, ""]
    ) -> tuple[State, BestSplit]:
        """Take a batch's best splits, and give those to make now, marked `is_worthwhile`."""

    def next_nodes(
        self, task: TreeTask, state: State, splits: BestSplit, left_children: Int32[Array, " batch"]
    ) -> tuple[State, Plan]:
        """Take the splits just made, and plan some splits of one depth. An empty plan ends growth.

        The CPU kernels trust the plan's nodes and slots, so build it with `make_plan`.
        """


def make_plan(
    task: TreeTask,
    splits: BestSplit,
    left_children: Int32[Array, " batch"],
    is_planned: Bool[Array, " batch"],
) -> Plan:
    """Plan the marked splits, or the first `capacity.tile` of them, keeping every histogram.

    That takes a slot for each possible leaf: `capacity.slots` must exceed `capacity.nodes / 2`.
    """
    capacity = task.capacity
    if capacity.slots <= capacity.nodes // 2:
        raise ValueError(f"make_plan needs {capacity.nodes // 2 + 1} slots, not {capacity.slots}")
    is_planned &= splits.is_worthwhile
    rows = _plan_rows(splits, left_children, _fresh_slots(left_children))
    places, _ = rank_among(is_planned)
    empty = jnp.full((capacity.tile, rows.shape[1]), _UNUSED, jnp.int32)
    return put(empty, places, rows, is_planned)


def root_plan(task: TreeTask) -> Plan:
    """The first plan. It moves no rows, and passes the root off as a right child in slot 1."""
    return _idle_plan(task, heap_index=0)


def has_work(plan: Plan) -> Bool[Array, ""]:
    """Whether growth goes on."""
    return plan[0, LEFT] > _UNUSED


def _idle_plan(task: TreeTask, heap_index: int) -> Plan:
    """A plan whose only row has children -1 and 0, so that the kernels split nothing."""
    plan = np.full((task.capacity.tile, _plan_width(task)), _UNUSED, np.int32)
    plan[0, LEFT] = -1
    plan[0, HEAP_INDEX] = heap_index
    plan[0, CHILD_SLOT] = 1
    return jnp.asarray(plan)


def _plan_width(task: TreeTask) -> int:
    return CHILD_SLOT + 1 + split_word_count(task.bins)


def _plan_rows(
    splits: BestSplit, left_children: Int32[Array, " batch"], child_slots: Int32[Array, " batch"]
) -> Int32[Array, "batch columns"]:
    """Lay splits out in the columns of a plan."""
    return jnp.column_stack(
        [
            splits.test,
            left_children,
            splits.heap_indices,
            splits.nodes,
            splits.slots,
            child_slots,
            splits.words,
        ]
    )


def _fresh_slots(left_children: Int32[Array, " batch"]) -> Int32[Array, " batch"]:
    """A slot for each split's right child that no other uses: 2, 3, ... in order of splitting."""
    return left_children // 2 + 2


def _children_might_split(
    task: TreeTask, splits: BestSplit, depth: Int32[Array, "*batch"]
) -> Bool[Array, " batch"]:
    """Whether either child of a split at that depth is worth searching."""
    is_large_enough = task.rules.criterion.might_split(splits.child_sums.T).any(axis=0)
    return is_large_enough & (depth + 1 < task.rules.max_depth)


class Stack(NamedTuple):
    """The state of `DepthFirstTiles`: splits whose children have not been searched."""

    rows: Int32[Array, "room columns"]  # as in a plan
    height: Int32[Array, ""]


@final
@dataclasses.dataclass(frozen=True)
class DepthFirstTiles:
    """Makes every worthwhile split, and visits the nodes a tile at a time, deepest first.

    The tree is the level-wise one, since no split depends on the order of visits. Going depth
    first keeps only two tiles of histograms per level alive, so that they stay in cache.
    """

    def capacity(self, limits: Limits, n_nodes: int, preferred_tile: int) -> Capacity:
        if limits.leaves:
            raise ValueError("DepthFirstTiles cannot keep to max_leaves; use PriorityQueue")
        return Capacity(n_nodes, preferred_tile, slots=preferred_tile * (limits.depth + 1))

    def init(self, task: TreeTask) -> Stack:
        room = 2 * task.capacity.tile * task.limits.depth
        return Stack(rows=jnp.zeros((room, _plan_width(task)), jnp.int32), height=jnp.int32(0))

    def select(
        self, task: TreeTask, state: Stack, splits: BestSplit, n_nodes: Int32[Array, ""]
    ) -> tuple[Stack, BestSplit]:
        return state, splits

    def next_nodes(
        self, task: TreeTask, state: Stack, splits: BestSplit, left_children: Int32[Array, " batch"]
    ) -> tuple[Stack, Plan]:
        # Push the splits that can go deeper. They get their children's slots when they are popped.
        depth = depth_of(splits.heap_indices[1])
        is_pushed = splits.is_worthwhile & _children_might_split(task, splits, depth)
        places, n_pushed = rank_among(is_pushed)
        new_rows = _plan_rows(splits, left_children, child_slots=splits.slots)
        stacked = put(state.rows, state.height + places, new_rows, is_pushed)
        height = state.height + n_pushed

        # Pop up to a tile of them, all at the depth of the topmost.
        tile = task.capacity.tile
        index = jnp.arange(tile, dtype=jnp.int32)
        rows = stacked[jnp.maximum(height - 1 - index, 0)]
        depths = depth_of(rows[:, HEAP_INDEX])
        is_popped = (index < height) & (depths == depths[0])
        height = height - is_popped.sum(dtype=jnp.int32)

        # Each depth has a tile of slots. The deepest histograms have no children to serve, and are
        # kept only if categories must be sorted from them.
        is_kept = (depths + 2 < task.rules.max_depth) | task.bins.has_categories
        child_slots = jnp.where(is_kept, (depths + 2) * tile + index, -1)
        is_slot_column = jnp.arange(rows.shape[1]) == CHILD_SLOT
        rows = jnp.where(is_slot_column[None], child_slots[:, None], rows)
        return Stack(stacked, height), jnp.where(is_popped[:, None], rows, _UNUSED)


@final
@dataclasses.dataclass(frozen=True)
class PriorityQueue:
    """Makes one split at a time, until the tree has `Limits.leaves` leaves.

    If `is_best_first`, it makes the split that gains most, as LightGBM does. Otherwise it goes
    level by level, from left to right. Its state is the `BestSplit` of every node, by number.
    """

    is_best_first: bool = True

    def capacity(self, limits: Limits, n_nodes: int, preferred_tile: int) -> Capacity:
        return Capacity(n_nodes, tile=1, slots=min(limits.leaves or n_nodes // 2, n_nodes) + 1)

    def init(self, task: TreeTask) -> BestSplit:
        n_nodes = task.capacity.nodes
        return BestSplit(
            nodes=jnp.zeros(n_nodes, jnp.int32),
            heap_indices=jnp.zeros(n_nodes, jnp.int32),
            slots=jnp.zeros(n_nodes, jnp.int32),
            test=jnp.zeros((n_nodes, 3), jnp.int32),
            words=jnp.zeros((n_nodes, split_word_count(task.bins)), jnp.int32),
            gain=jnp.zeros(n_nodes, jnp.float32),
            child_sums=jnp.zeros((n_nodes, 2, len(task.channels)), jnp.float32),
            is_worthwhile=jnp.zeros(n_nodes, bool),
        )

    def select(
        self, task: TreeTask, state: BestSplit, splits: BestSplit, n_nodes: Int32[Array, ""]
    ) -> tuple[BestSplit, BestSplit]:
        def enqueue(waiting: Array, new: Array) -> Array:
            return put(waiting, splits.nodes, new, splits.is_worthwhile)

        queue = jax.tree.map(enqueue, state, splits)
        priority = queue.gain if self.is_best_first else 2**MAX_DEPTH - queue.heap_indices
        node = jnp.argmax(jnp.where(queue.is_worthwhile, priority, 0))
        first = jax.tree.map(lambda field: lax.dynamic_slice_in_dim(field, node, 1), queue)
        first = first._replace(is_worthwhile=first.is_worthwhile & (n_nodes < _most_nodes(task)))
        return queue._replace(is_worthwhile=queue.is_worthwhile.at[node].set(False)), first

    def next_nodes(
        self,
        task: TreeTask,
        state: BestSplit,
        splits: BestSplit,
        left_children: Int32[Array, " batch"],
    ) -> tuple[BestSplit, Plan]:
        plan = _plan_rows(splits, left_children, _fresh_slots(left_children))
        # Other nodes may be waiting even if these children cannot split. Growth then goes on with a
        # plan that moves no rows, at a depth where no split is worthwhile.
        might_split = _children_might_split(task, splits, depth_of(splits.heap_indices))
        plan = jnp.where(might_split[:, None], plan, _idle_plan(task, 1 << MAX_DEPTH - 1))
        goes_on = splits.is_worthwhile & (left_children + 2 < _most_nodes(task))
        return state, jnp.where(goes_on[:, None], plan, _UNUSED)


def _most_nodes(task: TreeTask) -> int:
    return 2 * (task.limits.leaves or task.capacity.nodes // 2) - 1
