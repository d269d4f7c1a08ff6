"""The arrays that growth and the kernels exchange, and what a platform's kernels provide.

A *channel* is one number per row that is summed over a node: a gradient, a curvature or a count.
A *cell* is one bin of one feature in a histogram. A *candidate* is a cell at which the left side of
a split may end, with a *direction* for missing values. A *slot* is room for one node's histogram.
A *tile* is a group of nodes that are split in one call, and a *plan* says how.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from jaxtyping import Array, Bool, Float32, Int32, Real, UInt8

from jaxboost.data.bins import Bins, Columns
from jaxboost.data.presorted import Presorted
from jaxboost.trees.penalties import Penalties

# A table of splits has one row per node, and starts with these columns. A row of data goes to child
# LEFT + 1 if its bin of FEATURE is above BIN and is not MISSING_BIN, and else to child LEFT. So
# MISSING_BIN is 0 when missing values go right. LEFT is 0 at a leaf, and above the node's own
# number elsewhere.
FEATURE, BIN, MISSING_BIN, LEFT = range(4)
SPLIT_COLUMNS = 4
# If any feature is categorical, the table ends in this many more columns. Where BIN is -1, they
# have a bit set for each bin that goes to LEFT + 1.
SET_WORDS = 8
# Under exact search BIN is a rank, and the last columns end in a flag and a float64 threshold.
IS_BLURRED = -3
THRESHOLD = -2
SplitTable = Int32[Array, "nodes columns"]

# A plan is a table of splits for the nodes to split now, with these columns after LEFT.
# HEAP_INDEX is 1 at the root, and 2p and 2p + 1 for the children of p. SLOT holds the node's
# histogram. Its left child's replaces that, and its right child's goes to CHILD_SLOT. If CHILD_SLOT
# is -1, neither is kept. Rows in use come first, and the others have LEFT below 0.
HEAP_INDEX, NODE, SLOT, CHILD_SLOT = range(4, 8)
Plan = Int32[Array, "tile columns"]

FIXED_POINT_BITS = 61  # a channel's sum of magnitudes is scaled to just under 2**61
MAX_SCALE_EXPONENT = 126  # a scale and its inverse are both normal float32 numbers

Channels = Float32[Array, "channels rows"]

# A categorical feature's bins are candidates in ascending order of G / (H + λ). For output k, G is
# channel k, H is channel `ordering[CURVATURE_CHANNEL, k]` and λ is `ordering[L2, k]`. The ratio is
# 0 if H is below LEAST_CURVATURE. Of several outputs, that with the greatest G² / (H + λ) in any
# bin decides. The last 8 bits of the ratio give way to the bin's number, so that there are no ties.
Ordering = Float32[Array, "3 width"]
CURVATURE_CHANNEL, L2, LEAST_CURVATURE = range(3)
Ranks = UInt8[Array, "nodes cells"]  # each bin's place in that order; no cells without categories

# Maps the sums on both sides of some candidates, and each one's feature, to their scores.
ScoreFunction = Callable[
    [Float32[Array, "2 channels nodes directions cells"], Int32[Array, "nodes cells"]],
    Float32[Array, "nodes directions cells"],
]

Workspace = TypeVar("Workspace")  # a platform's working memory for one tree: any pytree


class CandidateSums(NamedTuple):
    """For each candidate split, the sums of each channel over the rows on its left and right.

    Direction 0 sends missing values right and direction 1 left. Nodes 2i and 2i + 1 are the
    children of row i of the plan.
    """

    sums: Float32[Array, "2 channels nodes directions cells"]
    ranks: Ranks


class Capacity(NamedTuple):
    """The fixed sizes of a tree's working memory."""

    nodes: int
    tile: int  # rows in a plan
    slots: int  # histograms; slot 0 is never used, and the root's is in slot 1


class BestCandidate(NamedTuple):
    """The candidate with the highest score in each node."""

    test: Int32[Array, "nodes 3"]  # FEATURE, BIN and MISSING_BIN
    words: Int32[Array, "nodes words"]  # a set of categories or an exact threshold; may be empty
    score: Float32[Array, " nodes"]  # -inf if there is no candidate
    child_sums: Float32[Array, "nodes 2 channels"]


class FusedBestSplit(NamedTuple):
    """What kernels return in place of `CandidateSums` if they score the candidates themselves."""

    best: BestCandidate
    ranks: Ranks
    root_sums: Float32[Array, " channels"]


class Kernels(Protocol):
    """What every platform provides. Sums are exact, so all give the same numbers."""

    @property
    def n_shards(self) -> int:
        """Over how many devices the rows are spread."""

    @property
    def cost_follows_plan(self) -> bool:
        """Whether splitting nodes visits only their rows, so that an empty plan costs nothing."""

    @property
    def can_fuse_search(self) -> bool:
        """Whether these are `FusedKernels` too."""

    def tile_size(self, bins: Bins, n_channels: int, max_depth: int) -> int:
        """How many nodes are best split at once."""

    def grows_together(self, bins: Bins, n_trees: int) -> bool:
        """Whether a round's trees are better grown under `vmap` than in turn."""

    def zero_when_ready(self, n_margins: int) -> Int32[Array, ""]:
        """Prepare memory for rounds. Counting them from the result makes them wait for that."""

    def find_leaves(self, columns: Columns, splits: SplitTable) -> Int32[Array, " rows"]:
        """The leaf that each row reaches."""

    def weigh_nodes(
        self, splits: SplitTable, leaves: Int32[Array, " rows"], weight: Real[Array, " rows"]
    ) -> Float32[Array, " nodes"]:
        """The weight of the rows that pass each node. A split's is the sum of its children's."""

    def sum_by_leaf(
        self, channels: Channels, leaves: Int32[Array, " rows"] | None, n_nodes: int
    ) -> Float32[Array, "2 channels nodes"]:
        """Sums as a rounded part and a remainder; NaN for a channel that is not finite.

        With no `leaves`, every row is in node 0.
        """


class HistogramKernels(Kernels, Protocol[Workspace]):
    """Kernels that count binned rows, and leave the scoring of candidates to JAX."""

    def open_root(
        self,
        bins: Bins,
        channels: Channels,
        ordering: Ordering,
        sampled: Bool[Array, " rows"],
        capacity: Capacity,
    ) -> tuple[Workspace, CandidateSums]:
        """Put the sampled rows in node 0 and slot 1, and give their sums at index 1."""

    def split_nodes(
        self, bins: Bins, workspace: Workspace, candidates: CandidateSums, plan: Plan
    ) -> tuple[Workspace, CandidateSums]:
        """Move each planned node's rows to its children, and overwrite `candidates` with theirs."""

    def best_candidates(
        self,
        bins: Bins,
        candidates: CandidateSums,
        scores: Float32[Array, "nodes directions cells"],
        allowed: Bool[Array, "nodes features"],
    ) -> BestCandidate:
        """Find the highest score among the allowed features. NaN never wins.

        Ties go as in XGBoost: to the lowest feature, then to direction 0 and its lowest bin, then
        to direction 1 and its highest bin.
        """


class FusedKernels(Kernels, Protocol[Workspace]):
    """Kernels that also score candidates, by `penalties.leaf_score` of one output."""

    def fused_tile_size(self, bins: Bins, n_channels: int, max_depth: int) -> int:
        """How many nodes are best given to `split_and_search` at once."""

    def open_fused_root(
        self,
        bins: Bins,
        channels: Channels,
        ordering: Ordering,
        sampled: Bool[Array, " rows"],
        capacity: Capacity,
        penalties: Penalties,
    ) -> Workspace:
        """Put the sampled rows in node 0, which a plan with LEFT -1 and HEAP_INDEX 0 searches."""

    def split_and_search(
        self, bins: Bins, workspace: Workspace, plan: Plan, allowed: Bool[Array, "nodes features"]
    ) -> tuple[Workspace, FusedBestSplit]:
        """Do `split_nodes` and `best_candidates` without writing the candidates to memory."""


class ExactKernels(Kernels, Protocol[Workspace]):
    """Kernels that keep each column's values sorted, and split one node at a time."""

    def open_root(
        self,
        presorted: Presorted,
        channels: Channels,
        sampled: Bool[Array, " rows"],
        capacity: Capacity,
    ) -> tuple[Workspace, Float32[Array, " channels"]]:
        """Put the sampled rows in node 0, and give their sums too."""

    def split_node(self, workspace: Workspace, plan: Plan) -> Workspace:
        """Move the planned node's rows to its children."""

    def best_thresholds(
        self,
        presorted: Presorted,
        workspace: Workspace,
        plan: Plan,
        score: ScoreFunction,
        allowed: Bool[Array, "2 features"],
    ) -> BestCandidate:
        """Find the best threshold in each child of the node that was split last.

        Ties go as in XGBoost: to the lowest feature, and in one with no missing values to the
        highest threshold.
        """
