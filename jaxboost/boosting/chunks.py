"""The program that `train` runs over and over: a chunk of rounds."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.evaluation import DeviceMetrics
from jaxboost.boosting.method import Method
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.params import Settings
from jaxboost.boosting.position import Position
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.step import Round, State, follow, step
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.trees.kernels.portable import on_one_device

MAX_ROUNDS = 128
_MAX_NODES = 1 << 18
_MAX_KEPT_MARGINS = 1 << 21

Carried = tuple[State, tuple[Position, ...]]  # with the positions of the evaluation sets


class Program(NamedTuple):
    """What a chunk's compiled code depends on, apart from shapes."""

    method: Method
    watched_losses: tuple[FrozenLoss, ...]
    metrics: DeviceMetrics
    stops_on: str  # the loss or one of those; for any other metric, the chunk cannot tell
    keeps_margins: bool  # for other metrics


class Order(NamedTuple):
    """What a chunk is to do. It also ends if the last evaluation set's score stops falling."""

    settings: Settings
    n_rounds: Int32[Array, ""]
    rounds_left: Int32[Array, ""]  # unless that score falls below `best`
    patience: Int32[Array, ""]
    best: Float[Array, ""]


class Watched(NamedTuple):
    """An evaluation set on the device."""

    columns: Any
    rows: Rows
    metric_columns: Any


class Records(NamedTuple):
    """What a round leaves behind. A chunk's records have a leading axis of rounds."""

    made: Round
    scores: tuple[dict[str, Float[Array, ""]], ...]  # of each evaluation set
    n_outside: tuple[Int32[Array, ""], ...]  # each one's rows outside the loss's domain
    watched_margins: tuple[Margins, ...]  # if they were asked for


class _Loop(NamedTuple):
    done: Int32[Array, ""]
    carried: Carried
    records: Records
    rounds_left: Int32[Array, ""]
    best: Float[Array, ""]


def _capacity(record: Records) -> int:
    by_nodes = _MAX_NODES // record.made.values.size
    by_margins = _MAX_KEPT_MARGINS // (1 + sum(own.size for own in record.watched_margins))
    return max(1, min(MAX_ROUNDS, by_nodes, by_margins))


def run_chunk(
    program: Program,
    carried: Carried,
    order: Order,
    rows: Rows,
    bins: Any,
    watched: tuple[Watched, ...],
) -> tuple[Int32[Array, ""], Carried, Records]:
    """Run the order, stopping early when the records are full or after a round that fails."""
    method = program.method

    @jax.jit  # so that it is traced once, both for its shapes and for the loop
    def one_round(carried: Carried) -> tuple[Carried, Records]:
        state, made = step(method, order.settings, bins, rows, carried[0])
        positions = tuple(
            follow(method.kernels, data.columns, position, made, state.past)
            for data, position in zip(watched, carried[1], strict=True)
        )
        margins = tuple(position.margins for position in positions)
        scores, n_outside = [], []
        for loss, data, own in zip(program.watched_losses, watched, margins, strict=True):
            problem = Problem(loss, on_one_device(method.kernels), data.rows, state.params)
            mean_loss, count = problem.held_out_loss(own)
            scores.append({LOSS: mean_loss} | program.metrics(problem, own, data.metric_columns))
            n_outside.append(count)
        kept = margins if program.keeps_margins else ()
        return (state, positions), Records(made, tuple(scores), tuple(n_outside), kept)

    shapes = one_round.eval_shape(carried)[1]
    capacity = _capacity(shapes)

    def running(loop: _Loop) -> Bool[Array, ""]:
        return (loop.done < jnp.minimum(order.n_rounds, capacity)) & (loop.rounds_left > 0)

    def advance(loop: _Loop) -> _Loop:
        carried, record = one_round(loop.carried)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=loop.done, axis=0)
        score = record.scores[-1][program.stops_on] if watched else record.made.loss
        left = jnp.where(score < loop.best, order.patience, loop.rounds_left - 1)
        left, best = jnp.where(jnp.isfinite(record.made.loss), left, 0), jnp.fmin(score, loop.best)
        return _Loop(loop.done + 1, carried, jax.tree.map(put, loop.records, record), left, best)

    empty = jax.tree.map(lambda like: jnp.zeros((capacity, *like.shape), like.dtype), shapes)
    done = method.kernels.zero_when_ready(carried[0].position.margins.size)
    start = _Loop(done, carried, empty, order.rounds_left, order.best)
    return lax.while_loop(running, advance, start)[:3]
