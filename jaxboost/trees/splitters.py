"""Splitters: how rows are moved to their nodes, and how each node's best split is found.

`Histogram` and `FusedHistogram` try every boundary between bins, and grow the same trees. `Exact`
tries every boundary between values (Chen and Guestrin 2016, Algorithms 2 and 1).

To write another, hold a `Histogram` and replace what happens between its `scores` and its `best`.
"""

import dataclasses
import functools
from typing import NamedTuple, Protocol, TypeVar, cast, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from jaxboost.data.bins import CATEGORY_BINS, END_CELL, FIRST_CELL, MAX_BINS, MISSING_CELL, Bins
from jaxboost.data.presorted import Presorted
from jaxboost.trees.kernels.layout import (
    BIN,
    FEATURE,
    SET_WORDS,
    BestCandidate,
    CandidateSums,
    ExactKernels,
    FusedKernels,
    HistogramKernels,
    Kernels,
    Ranks,
)
from jaxboost.trees.search import Batch, Rules, TreeTask

Scores = Float32[Array, "batch directions cells"]

_MOST_SERIAL_SUMS = 1 << 19  # one thread scores so many sums sooner than XLA could wake another


class SplitterState(Protocol):
    """What a splitter keeps from batch to batch: a pytree with at least these attributes."""

    @property
    def root_sums(self) -> Float32[Array, " channels"]:
        """The sums over all sampled rows. They must be right once the root has been searched."""

    @property
    def prefers_one_thread(self) -> bool:
        """Whether a search is so brief that XLA should not share it among a CPU's threads."""


State = TypeVar("State", bound=SplitterState)


class Splitter(Protocol[State]):
    """Moves rows down a growing tree, and finds each node's best candidate. It is hashable."""

    def tile_size(
        self, kernels: Kernels, bins: Bins | Presorted, n_channels: int, max_depth: int
    ) -> int:
        """How many nodes this splitter would like to split at once. The frontier decides."""

    def open_root(self, task: TreeTask) -> State:
        """Put the sampled rows in the root."""

    def split_and_search(
        self, task: TreeTask, state: State, batch: Batch
    ) -> tuple[State, BestCandidate]:
        """Split the nodes of the batch's plan, and find the best candidate of each child.

        A candidate's gain is its score less `task.rules.criterion.baseline` of its node.
        """


class HistogramState(NamedTuple):
    """The state of `Histogram`."""

    workspace: object
    candidates: CandidateSums  # of the latest batch
    root_sums: Float32[Array, " channels"]
    proposed: Bool[Array, "1 directions cells"] | None  # if candidates are proposed once a tree

    @property
    def prefers_one_thread(self) -> bool:
        return self.candidates.sums.size <= _MOST_SERIAL_SUMS


@final
@dataclasses.dataclass(frozen=True)
class Histogram:
    """Has the kernels sum both sides of every candidate, and scores those sums in JAX.

    It runs on every platform and under all rules.
    """

    def tile_size(
        self, kernels: Kernels, bins: Bins | Presorted, n_channels: int, max_depth: int
    ) -> int:
        return kernels.tile_size(_require_bins(bins), n_channels, max_depth)

    def open_root(self, task: TreeTask) -> HistogramState:
        bins = _require_bins(task.bins)
        kernels = cast(HistogramKernels[object], task.kernels)
        workspace, candidates = kernels.open_root(
            bins, task.channels, task.rules.criterion.ordering(), task.sampled, task.capacity
        )
        # Every row is on the left of a feature's last cell. The root is entry 1 of its batch.
        last_cell = bins.features[END_CELL, 0] - 1
        root_sums = candidates.sums[0, :, 1, 0, last_cell]
        proposed = None
        if task.rules.proposal == "tree":
            proposed = _quantile_candidates(bins, task.rules, candidates)[1:2]
        return HistogramState(workspace, candidates, root_sums, proposed)

    def split_and_search(
        self, task: TreeTask, state: HistogramState, batch: Batch
    ) -> tuple[HistogramState, BestCandidate]:
        state = self.split(task, state, batch)
        scores = self.scores(task, state, batch)
        return state, self.best(task, state, batch, scores)

    def split(self, task: TreeTask, state: HistogramState, batch: Batch) -> HistogramState:
        """Move rows to the batch's nodes, and sum both sides of all their candidates."""
        if not batch.needs_splitting:
            return state
        kernels = cast(HistogramKernels[object], task.kernels)
        workspace, candidates = kernels.split_nodes(
            _require_bins(task.bins), state.workspace, state.candidates, batch.plan
        )
        return state._replace(workspace=workspace, candidates=candidates)

    def scores(self, task: TreeTask, state: HistogramState, batch: Batch) -> Scores:
        """Score every cell of every node; -inf where the cell gives no valid split.

        `task.bins.cell_feature` and `cell_bin` say what each cell is, though a categorical
        feature's bins are in each node's own order. `batch.allowed` is left for `best` to apply.
        """
        bins = _require_bins(task.bins)
        if state.proposed is not None:
            is_candidate = state.proposed
        elif task.rules.proposal:
            is_candidate = _quantile_candidates(bins, task.rules, state.candidates)
        else:
            is_candidate = bins.is_candidate[None]
        scores = _score(
            task, batch, bins.cell_bin[None], state.candidates.sums, bins.cell_feature[None]
        )
        return jnp.where(is_candidate, scores, -jnp.inf)

    def best(
        self, task: TreeTask, state: HistogramState, batch: Batch, scores: Scores
    ) -> BestCandidate:
        """Pick each node's highest score among its allowed features."""
        bins = _require_bins(task.bins)
        kernels = cast(HistogramKernels[object], task.kernels)
        best = kernels.best_candidates(bins, state.candidates, scores, batch.allowed)
        return _with_category_sets(bins, best, state.candidates.ranks)


class FusedState(NamedTuple):
    """The state of `FusedHistogram`."""

    workspace: object
    root_sums: Float32[Array, " channels"]

    @property
    def prefers_one_thread(self) -> bool:
        return False  # XLA scores nothing


@final
@dataclasses.dataclass(frozen=True)
class FusedHistogram:
    """Has the CPU kernels score the candidates in Numba, while their sums are in cache.

    On small nodes, handing every candidate's sums back to XLA costs more than counting them.
    """

    @staticmethod
    def supports(kernels: Kernels, rules: Rules) -> bool:
        """Whether these kernels can score under these rules."""
        needs_jax = rules.constraints.is_monotone or rules.proposal is not None
        return kernels.can_fuse_search and rules.criterion.is_plain and not needs_jax

    def tile_size(
        self, kernels: Kernels, bins: Bins | Presorted, n_channels: int, max_depth: int
    ) -> int:
        if not kernels.can_fuse_search:
            raise ValueError("FusedHistogram needs binned features and the CPU's Numba kernels")
        fused = cast(FusedKernels[object], kernels)
        return fused.fused_tile_size(_require_bins(bins), n_channels, max_depth)

    def open_root(self, task: TreeTask) -> FusedState:
        if not self.supports(task.kernels, task.rules):
            raise ValueError(
                "FusedHistogram scores one output by the built-in gain, with no monotone "
                "constraints or proposals; use Histogram"
            )
        criterion = task.rules.criterion
        workspace = cast(FusedKernels[object], task.kernels).open_fused_root(
            _require_bins(task.bins),
            task.channels,
            criterion.ordering(),
            task.sampled,
            task.capacity,
            criterion.penalties,
        )
        # The root is not counted until it is searched.
        return FusedState(workspace, root_sums=jnp.zeros(len(task.channels), jnp.float32))

    def split_and_search(
        self, task: TreeTask, state: FusedState, batch: Batch
    ) -> tuple[FusedState, BestCandidate]:
        bins = _require_bins(task.bins)
        kernels = cast(FusedKernels[object], task.kernels)
        workspace, fused = kernels.split_and_search(
            bins, state.workspace, batch.plan, batch.allowed
        )
        best = _with_category_sets(bins, fused.best, fused.ranks)
        return FusedState(workspace, fused.root_sums), best


class ExactState(NamedTuple):
    """The state of `Exact`."""

    workspace: object
    root_sums: Float32[Array, " channels"]

    @property
    def prefers_one_thread(self) -> bool:
        return True  # candidates are scored in small chunks


@final
@dataclasses.dataclass(frozen=True)
class Exact:
    """Scores a threshold between each pair of neighbouring values, one node at a time."""

    def tile_size(
        self, kernels: Kernels, bins: Bins | Presorted, n_channels: int, max_depth: int
    ) -> int:
        return 1

    def open_root(self, task: TreeTask) -> ExactState:
        if task.capacity.tile != 1:
            raise ValueError(f"Exact splits one node at a time, not {task.capacity.tile}")
        workspace, root_sums = cast(ExactKernels[object], task.kernels).open_root(
            _require_presorted(task.bins), task.channels, task.sampled, task.capacity
        )
        return ExactState(workspace, root_sums)

    def split_and_search(
        self, task: TreeTask, state: ExactState, batch: Batch
    ) -> tuple[ExactState, BestCandidate]:
        kernels = cast(ExactKernels[object], task.kernels)
        workspace = kernels.split_node(state.workspace, batch.plan)
        score = functools.partial(_score, task, batch, 0)
        best = kernels.best_thresholds(
            _require_presorted(task.bins), workspace, batch.plan, score, batch.allowed
        )
        return state._replace(workspace=workspace), best


def _require_bins(bins: Bins | Presorted) -> Bins:
    if not isinstance(bins, Bins):
        raise ValueError("a histogram splitter cannot be used with tree_method='exact'")
    return bins


def _require_presorted(bins: Bins | Presorted) -> Presorted:
    if not isinstance(bins, Presorted):
        raise ValueError("the Exact splitter needs tree_method='exact'")
    return bins


def _score(
    task: TreeTask,
    batch: Batch,
    last_left_bins: Int32[Array, "1 cells"] | int,
    sums: Float32[Array, "2 channels batch directions cells"],
    features: Int32[Array, "#batch cells"],
) -> Scores:
    """Score candidates by the criterion, within any monotone constraints."""
    criterion = task.rules.criterion
    left, right = sums
    if batch.bounds is None:
        return criterion.split_scores(left, right)
    directions = task.rules.constraints.of_splits(task.bins, features, last_left_bins)
    bounds = batch.bounds.T[..., None, None]
    return criterion.split_scores(left, right, bounds, directions[:, None])


def _quantile_candidates(
    bins: Bins, rules: Rules, candidates: CandidateSums
) -> Bool[Array, "batch directions cells"]:
    """Keep the candidates at which the curvature on the left passes a multiple of ε of its total.

    These are the weighted quantiles of Chen and Guestrin 2016, section 3.3.
    """
    left, right = (rules.criterion.cover(side)[:, 0] for side in candidates.sums)
    quantile = jnp.floor(left / ((left + right) * rules.sketch_eps))

    # Compare each cell with the candidate before it in the same column. A column that has too many
    # bins for one feature goes on in the next.
    feature = bins.cell_feature
    starts_feature = bins.cell_bin == 0
    continues_column = (feature > 0) & (bins.sources[feature] == bins.sources[feature - 1])
    starts_column = starts_feature & ~continues_column
    cells = jnp.arange(bins.n_cells, dtype=jnp.int32)
    isolates_missing = cells + 1 == bins.features[MISSING_CELL][feature]
    latest_candidate = lax.cummax(jnp.where(bins.is_candidate[0] & ~isolates_missing, cells, 0))
    previous = jnp.where(starts_column[None], 0, quantile[:, jnp.roll(latest_candidate, 1)])

    is_exempt = isolates_missing | (bins.features[CATEGORY_BINS][feature] > 0)
    return bins.is_candidate[None] & ((quantile > previous) | is_exempt[None])[:, None]


def _with_category_sets(bins: Bins, best: BestCandidate, ranks: Ranks) -> BestCandidate:
    """Turn a candidate on a categorical feature into the set of bins that are ranked after it."""
    if not bins.has_categories:
        return best
    feature = best.test[:, FEATURE]
    first_cell = bins.features[FIRST_CELL, feature, None]
    n_bins = bins.features[CATEGORY_BINS, feature, None]
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    rank = jnp.take_along_axis(ranks, first_cell + bin_, axis=1, mode="clip").astype(jnp.int32)
    goes_right = (rank > best.test[:, BIN, None]) & (bin_ < n_bins)
    bits = jnp.where(goes_right, jnp.int32(1) << bin_ % 32, 0)
    words = bits.reshape(len(bits), SET_WORDS, -1).sum(axis=2, dtype=jnp.int32)
    # BIN is -1 to say that the set decides.
    is_flag = (n_bins > 0) & (jnp.arange(best.test.shape[1]) == BIN)[None]
    return best._replace(test=jnp.where(is_flag, -1, best.test), words=words)
