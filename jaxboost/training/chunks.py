"""The function that `train` calls over and over: a chunk of rounds, with their evaluation."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, PyTree

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, Scalar
from jaxboost.boosting.parts import FeatureColumns, HeldOut, Round
from jaxboost.boosting.step import step
from jaxboost.boosting.task import State, Task, follow
from jaxboost.objectives.bound import Margins
from jaxboost.training.compilation import run_rounds
from jaxboost.training.evaluation import DeviceMetrics, MetricColumns
from jaxboost.training.metrics.metric import LOSS

MAX_ROUNDS = 128
_MAX_NODES = 1 << 18
_MAX_KEPT_MARGINS = 1 << 21


class EvalSet(NamedTuple):
    """An evaluation set on the device."""

    columns: FeatureColumns
    loss: BoundLoss
    metric_columns: MetricColumns | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Scoring:
    """How a chunk scores the evaluation sets."""

    metrics: DeviceMetrics
    stops_on: str  # the loss or one of those; for any other metric, the chunk cannot tell
    keeps_margins: bool  # for other metrics, which the host computes


class Carry(NamedTuple):
    """What passes from one chunk to the next."""

    state: State
    held_out: tuple[HeldOut, ...]


class ChunkRequest(NamedTuple):
    """What a chunk is to do. It also ends if the last evaluation set's score stops falling."""

    hyperparams: Hyperparams
    n_rounds: Int32[Array, ""]
    rounds_left: Int32[Array, ""]  # unless that score falls below `best_score`
    patience: Int32[Array, ""]
    best_score: Scalar


class Record(NamedTuple):
    """What a round leaves behind. A chunk's are stacked along a leading axis."""

    added: Round
    scores: tuple[dict[str, Scalar], ...]  # of each evaluation set
    n_outside: tuple[Int32[Array, ""], ...]  # each one's rows outside the loss's domain
    held_out_margins: tuple[Margins, ...]  # if they were asked for


class Chunk(NamedTuple):
    """The result of a chunk. Only the first `n_rounds` records are filled in."""

    n_rounds: Int32[Array, ""]
    carry: Carry
    records: Record


class _Loop(NamedTuple):
    chunk: Chunk
    rounds_left: Int32[Array, ""]
    best_score: Scalar


def _scored_round(
    task: Task, eval_sets: tuple[EvalSet, ...], scoring: Scoring, carry: Carry
) -> tuple[Carry, Record]:
    state, added = step(task, carry.state)
    moved, scores, n_outside = [], [], []
    for eval_set, before in zip(eval_sets, carry.held_out, strict=True):
        held_out = follow(task, eval_set.columns, before, added, state)
        loss = eval_set.loss.with_params(state.params)
        mean_loss, count = loss.held_out_mean(held_out.margins)
        metrics = scoring.metrics(loss, held_out.margins, eval_set.metric_columns)
        moved.append(held_out)
        scores.append({LOSS: mean_loss} | metrics)
        n_outside.append(count)
    kept = tuple(held_out.margins for held_out in moved) if scoring.keeps_margins else ()
    return Carry(state, tuple(moved)), Record(added, tuple(scores), tuple(n_outside), kept)


def _capacity(record: Record) -> int:
    """Count the rounds whose records a chunk has room for."""
    by_nodes = _MAX_NODES // record.added.values.size
    by_margins = _MAX_KEPT_MARGINS // (1 + sum(kept.size for kept in record.held_out_margins))
    return max(1, min(MAX_ROUNDS, by_nodes, by_margins))


def run_chunk(
    carry: Carry,
    request: ChunkRequest,
    task: Task,
    eval_sets: tuple[EvalSet, ...],
    scoring: Scoring,
) -> Chunk:
    """Run the rounds, and stop early when the records are full or after a round that fails."""
    task = dataclasses.replace(task, hyperparams=request.hyperparams)
    # Under `jit` it is traced once, both for its shapes and for the loop.
    one_round = jax.jit(functools.partial(_scored_round, task, eval_sets, scoring))
    _, record_shapes = one_round.eval_shape(carry)
    capacity = _capacity(record_shapes)

    def goes_on(loop: _Loop) -> Bool[Array, ""]:
        has_room = loop.chunk.n_rounds < jnp.minimum(request.n_rounds, capacity)
        return has_room & (loop.rounds_left > 0)

    def advance(loop: _Loop) -> _Loop:
        chunk = loop.chunk
        carry, record = one_round(chunk.carry)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=chunk.n_rounds, axis=0)
        score = record.scores[-1][scoring.stops_on] if eval_sets else record.added.loss
        rounds_left = jnp.where(score < loop.best_score, request.patience, loop.rounds_left - 1)
        return _Loop(
            chunk=Chunk(chunk.n_rounds + 1, carry, jax.tree.map(put, chunk.records, record)),
            rounds_left=jnp.where(jnp.isfinite(record.added.loss), rounds_left, 0),
            best_score=jnp.fmin(score, loop.best_score),
        )

    empty = jax.tree.map(lambda like: jnp.zeros((capacity, *like.shape), like.dtype), record_shapes)
    zero = task.loss.kernels.zero_when_ready(carry.state.margins.size)
    first = _Loop(Chunk(zero, carry, empty), request.rounds_left, request.best_score)
    return lax.while_loop(goes_on, advance, first).chunk


def without_hyperparams(task: Task) -> Task:
    """Drop the arrays that each chunk's request replaces."""
    nothing: PyTree = None
    return dataclasses.replace(task, hyperparams=nothing)


class OnOneDevice(NamedTuple):
    """Where a fit's arrays lie, and how its chunks are run. `sharding.OnMesh` is the other way."""

    task: Task
    eval_sets: tuple[EvalSet, ...]
    scoring: Scoring
    is_timed: bool = True  # whether a chunk's length may depend on the clock

    def placed(self, carry: Carry) -> Carry:
        # Chunks consume their state, so it is made of copies.
        return jax.device_put(self.fetched(carry))

    def fetched(self, carry: Carry) -> Carry:
        return jax.tree.map(np.array, carry)

    def run(self, carry: Carry, request: ChunkRequest) -> Chunk:
        fixed = (without_hyperparams(self.task), self.eval_sets, self.scoring)
        return run_rounds(run_chunk, carry, request, *fixed, size=carry.state.margins.size)
