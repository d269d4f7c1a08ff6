"""The arrays that growth and the kernels exchange, whatever the platform."""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float32, Int32, Real, UInt8

from jaxboost.data.bins import Bins, Columns

# Columns of a table of splits, which has one row per node. A row goes to child LEFT + 1 when its
# bin of FEATURE is above BIN and is not MISSING_BIN, and else to LEFT. MISSING_BIN is therefore 0
# when missing values go right. LEFT is 0 at a leaf, and above the node's own number elsewhere.
# If any feature is categorical, a table ends in SET_WORDS more columns. Where BIN is -1, these
# have a bit set for each bin that goes to LEFT + 1.
FEATURE, BIN, MISSING_BIN, LEFT = range(4)
SPLIT_COLUMNS, SET_WORDS = 4, 8
# Under exact search BIN is a rank, and those columns end in a flag and a float64 threshold.
IS_BLURRED, THRESHOLD = -3, -2
SplitTable = Int32[Array, "nodes columns"]

# A plan is a table of splits for the nodes to split now, with these columns too. HEAP_INDEX is 1 at
# the root, and 2p and 2p + 1 for the children of p. SLOT holds the node's histogram. Its left
# child's replaces that, and its right child's goes to CHILD_SLOT, unless that is -1.
# Unused rows have LEFT below 0.
HEAP_INDEX, NODE, SLOT, CHILD_SLOT = range(4, 8)
Plan = Int32[Array, "tile columns"]

FIXED_POINT_BITS = 61  # a channel's sum of magnitudes is scaled to just under 2**61
MAX_SCALE_EXPONENT = 126  # a scale and its inverse are both normal float32 numbers

Channels = Float32[Array, "channels rows"]

# A categorical feature's bins are candidates in ascending order of G / (H + λ), where G is channel
# k, H the CURVATURE_CHANNEL and λ the L2 of output k. It is 0 if H is below LEAST_CURVATURE.
# Of several outputs, that with the greatest
# G² / (H + λ) in any bin decides. The last 8 bits of the ratio give way to the bin's number.
Ordering = Float32[Array, "3 width"]
CURVATURE_CHANNEL, L2, LEAST_CURVATURE = range(3)
Ranks = UInt8[Array, "nodes cells"]  # each bin's place in that order; no cells without categories


class CandidateSums(NamedTuple):
    """For each candidate split, the sums of each channel over the rows on either side.

    Direction 0 sends missing values right and direction 1 left. A row of the plan has two nodes.
    """

    sums: Float32[Array, "2 channels nodes directions cells"]
    ranks: Ranks


class Capacity(NamedTuple):
    """The fixed sizes of a tree's working memory."""

    nodes: int
    tile: int  # rows in a plan
    slots: int


class Choice(NamedTuple):
    """The best candidate of each node."""

    route: Int32[Array, "nodes 3"]  # FEATURE, BIN and MISSING_BIN
    score: Float32[Array, " nodes"]  # -inf if there is no candidate
    sums: Float32[Array, "nodes 2 channels"]


class Chosen(NamedTuple):
    """It stands in for `CandidateSums` where kernels score the candidates themselves."""

    choice: Choice
    ranks: Ranks
    root_sums: Float32[Array, " channels"]


class Kernels(Protocol):
    """What a platform provides. Sums are exact, so every platform gives the same numbers.

    The CPU's also have `open_to_choose` and `split_and_choose`, which give `Chosen`.
    """

    @property
    def n_shards(self) -> int:
        """Over how many devices the rows are spread."""

    @property
    def cost_follows_plan(self) -> bool:
        """Whether splitting nodes visits only their own rows."""

    def tile_size(self, bins: Bins, n_channels: int, max_depth: int) -> int:
        """How many nodes to split at once."""

    def grows_together(self, bins: Bins, n_trees: int) -> bool:
        """Whether a round's trees are better grown under `vmap` than in turn."""

    def zero_when_ready(self, n_margins: int) -> Int32[Array, ""]:
        """Prepare memory for rounds. Counting them from the result makes them wait for that."""

    def open_root(
        self,
        bins: Bins,
        channels: Channels,
        ordering: Ordering,
        sampled: Bool[Array, " rows"],
        capacity: Capacity,
    ) -> tuple[Any, CandidateSums]:
        """A workspace with the sampled rows in node 0 and slot 1, and their sides at index 1."""

    def split_nodes(
        self, bins: Bins, workspace: Any, sides: CandidateSums, plan: Plan
    ) -> tuple[Any, CandidateSums]:
        """Move each planned node's rows to its children, and overwrite `sides` with theirs."""

    def best_candidates(
        self,
        bins: Bins,
        sides: CandidateSums,
        scores: Float32[Array, "nodes directions cells"],
        allowed: Bool[Array, "nodes features"],
    ) -> Choice:
        """The highest score among allowed features; NaN never wins.

        Ties go as in XGBoost: to the lowest feature, then to direction 0 and its lowest bin, then
        to direction 1 and its highest bin.
        """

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
