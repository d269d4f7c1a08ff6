"""The program that `train` runs over and over: a chunk of rounds."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import moved
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, Problem, map_first_axis
from jaxboost.boosting.step import Method, Round, State, step
from jaxboost.data.bins import Bins
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.trees.grow import node_capacity

_MAX_ROUNDS = 128
_MAX_NODES = 1 << 18
_MAX_KEPT_MARGINS = 1 << 21

Carried = tuple[State, tuple[Margins, ...]]  # with the margins of the evaluation sets


class Schedule(NamedTuple):
    """What a chunk's compiled code depends on, apart from shapes."""

    method: Method
    watched_losses: tuple[FrozenLoss, ...]
    keeps_margins: bool


class Watched(NamedTuple):
    """An evaluation set on the device."""

    bins: Bins
    rows: Rows


class Records(NamedTuple):
    """What a round leaves behind. A chunk's records have a leading axis of rounds."""

    made: Round
    watched_losses: tuple[Float[Array, ""], ...]
    watched_margins: tuple[Margins, ...]  # if they were asked for


def _capacity(method: Method, state: State, kept: tuple[Margins, ...]) -> int:
    n_outputs, n_rows = state.margins.shape
    by_nodes = _MAX_NODES // (n_outputs * node_capacity(method.max_depth, n_rows))
    return max(
        1, min(_MAX_ROUNDS, by_nodes, _MAX_KEPT_MARGINS // (1 + sum(own.size for own in kept)))
    )


def run_chunk(
    schedule: Schedule,
    carried: Carried,
    settings: Settings,
    bins: Bins,
    rows: Rows,
    watched: tuple[Watched, ...],
    n_rounds: Int32[Array, ""],
) -> tuple[Int32[Array, ""], Carried, Records]:
    """Run up to `n_rounds`, stopping when the records are full or after a round that fails."""
    method = schedule.method

    def follow(data: Watched, margins: Margins, made: Round) -> Margins:
        find = functools.partial(method.kernels.find_leaves, data.bins)
        return moved(margins, made.values, map_first_axis(find, made.trees.routes))

    @jax.jit  # so that it is traced once, both for its shapes and for the loop
    def one_round(carried: Carried) -> tuple[Carried, Records]:
        state, made = step(method, settings, bins, rows, carried[0])
        margins = tuple(
            follow(data, own, made) for data, own in zip(watched, carried[1], strict=True)
        )
        sets = zip(schedule.watched_losses, watched, margins, strict=True)
        losses = tuple(
            Problem(loss, method.kernels, data.rows, state.params).mean_loss(own)
            for loss, data, own in sets
        )
        return (state, margins), Records(made, losses, margins if schedule.keeps_margins else ())

    shapes = one_round.eval_shape(carried)[1]
    capacity = _capacity(method, carried[0], shapes.watched_margins)

    def running(loop: tuple[Array, Carried, Records]) -> Bool[Array, ""]:
        done, _, records = loop
        latest = [
            losses[jnp.maximum(done - 1, 0)]
            for losses in (records.made.loss, *records.watched_losses)
        ]
        return (done < jnp.minimum(n_rounds, capacity)) & jnp.isfinite(jnp.stack(latest)).all()

    def advance(loop: tuple[Array, Carried, Records]) -> tuple[Array, Carried, Records]:
        done, carried, records = loop
        carried, record = one_round(carried)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=done, axis=0)
        return done + 1, carried, jax.tree.map(put, records, record)

    empty = jax.tree.map(lambda like: jnp.zeros((capacity, *like.shape), like.dtype), shapes)
    return lax.while_loop(running, advance, (jnp.int32(0), carried, empty))
