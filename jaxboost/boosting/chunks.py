"""The compiled programs that `train` runs: the start, and a chunk of rounds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxboost.boosting import step as core
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, Rows
from jaxboost.boosting.step import Method, Round, State
from jaxboost.boosting.updates import moved
from jaxboost.data.bins import Bins
from jaxboost.trees.grow import node_capacity
from jaxboost.trees.kernels import compiler_options

_MAX_ROUNDS = 128
_MAX_NODES = 1 << 18
_MAX_KEPT_MARGINS = 1 << 21
_CACHED_METHODS = 32


class Watched(NamedTuple):
    """An evaluation set on the device."""

    bins: Bins
    rows: Rows


class Chunk(NamedTuple):
    """Records with a leading axis of rounds, of which the first `n_rounds` were run."""

    n_rounds: Int32[Array, ""]
    rounds: Round
    watched_losses: tuple[Float[Array, " rounds"], ...]
    watched_margins: tuple[Float[Array, "rounds outputs rows"], ...]  # if they were asked for


def _capacity(method: Method, state: State, kept: tuple[Margins, ...]) -> int:
    n_outputs, n_rows = state.margins.shape
    by_nodes = _MAX_NODES // (n_outputs * node_capacity(method.max_depth, n_rows))
    return max(1, min(_MAX_ROUNDS, by_nodes, _MAX_KEPT_MARGINS // (1 + sum(m.size for m in kept))))


def _run_chunk(
    method: Method,
    keeps_margins: bool,
    carried: tuple[State, tuple[Margins, ...]],
    settings: Settings,
    bins: Bins,
    rows: Rows,
    watched: tuple[Watched, ...],
    n_rounds: Int32[Array, ""],
) -> tuple[tuple[State, tuple[Margins, ...]], Chunk]:
    """Run up to `n_rounds`, stopping when the records are full or after a round that fails."""

    def follow(data: Watched, margins: Margins, made: Round) -> Margins:
        find = functools.partial(method.kernels.find_leaves, data.bins)
        return moved(margins, made.values, core.for_each_output(find, made.trees.routes))

    @jax.jit  # so that it is traced once, both for its shapes and for the loop
    def one_round(carried: Any) -> tuple[Any, tuple[Any, ...]]:
        state, made = core.step(method, settings, bins, rows, carried[0])
        margins = tuple(follow(*pair, made) for pair in zip(watched, carried[1], strict=True))
        losses = tuple(
            method.problem(data.rows).mean_loss(own)
            for data, own in zip(watched, margins, strict=True)
        )
        return (state, margins), (made, losses, margins if keeps_margins else ())

    capacity = _capacity(method, carried[0], carried[1] if keeps_margins else ())

    def running(loop: tuple[Any, Chunk]) -> Array:
        chunk = loop[1]
        last = jnp.maximum(chunk.n_rounds - 1, 0)
        latest = jnp.stack([losses[last] for losses in (chunk.rounds.loss, *chunk.watched_losses)])
        return (chunk.n_rounds < jnp.minimum(n_rounds, capacity)) & jnp.isfinite(latest).all()

    def advance(loop: tuple[Any, Chunk]) -> tuple[Any, Chunk]:
        carried, record = one_round(loop[0])
        done, *records = loop[1]
        put = functools.partial(lax.dynamic_update_index_in_dim, index=done, axis=0)
        return carried, Chunk(done + 1, *jax.tree.map(put, tuple(records), record))

    shapes = one_round.eval_shape(carried)[1]
    empty = jax.tree.map(lambda like: jnp.zeros((capacity, *like.shape), like.dtype), shapes)
    return lax.while_loop(running, advance, (carried, Chunk(jnp.int32(0), *empty)))


class Programs(NamedTuple):
    """Each takes the method first. An equal one may be cached, but its constants may have changed."""

    find_intercept: Callable[..., Any]
    init: Callable[..., Any]
    run_chunk: Callable[..., Any]


@functools.lru_cache(maxsize=_CACHED_METHODS)
def programs(method: Method) -> Programs:
    """Wrappers of its own for each method, so that its compiled code is freed when they are."""

    def compiled(function: Callable[..., Any], n_static: int, donated: tuple[int, ...]) -> Any:
        return jax.jit(
            functools.partial(function),
            static_argnums=range(n_static),
            donate_argnums=donated,
            compiler_options=compiler_options(),
        )

    return Programs(
        compiled(core.find_intercept, 1, ()),
        compiled(core.init, 1, (2,)),
        compiled(_run_chunk, 2, (2,)),
    )
