"""Advancing several fits as one program under `vmap`, which is what keeps an accelerator busy."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.chunks import Program, Watched, run_chunk
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.fit import Fit
from jaxboost.boosting.setup import Setup

_ASSUMED_MEMORY = 4 << 30  # where the device does not say
_MOST_MEMBERS = 256


def affordable_members(setup: Setup) -> int:
    """How many fit in a third of the device's memory, by a generous estimate of each."""
    method, bins = setup.program.method, setup.job.data.bins
    n_outputs = len(setup.first.intercept)
    channels = n_outputs * (n_outputs + 3) // 2 if method.loss.has_matrices else 2 * n_outputs
    n_rows = bins.n_rows + sum(len(own.rows.y) for own in setup.watched)
    tile = method.kernels.tile_size(bins, channels + 1, method.limits.depth)
    histograms = 16 * tile * (method.limits.leaves or method.limits.depth + 4) * bins.n_cells
    needed = (channels + 1) * (64 * n_rows + histograms) + (32 << 20)  # the last is for records
    device = next(iter(bins.features.devices()))
    memory = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    return int(np.clip(memory // (3 * needed), 1, _MOST_MEMBERS))


def _run_chunks(program: Program, members: Any, bins: Any, watched_columns: Any) -> Any:
    def one(carried: Any, order: Any, rows: Any, watched_rows: Any) -> Any:
        watched = tuple(
            Watched(own, *rest) for own, rest in zip(watched_columns, watched_rows, strict=True)
        )
        return run_chunk(program, carried, order, rows, bins, watched)

    done, carried, records = jax.vmap(one)(*jax.tree.map(lambda *own: jnp.stack(own), *members))
    return done, [_member(index, carried) for index in range(len(members))], records


def _member(index: int, stacked: Any) -> Any:
    return jax.tree.map(lambda own: own[index], stacked)


def advance_together(fits: Sequence[Fit], size: int) -> list[ArithmeticError | None]:
    """Advance fits that have the same program and bins, and give each one's failure, if any.

    Idle copies fill the batch up to `size`, so that it compiles once.
    """
    members: list[Any] = [
        (fit.carried, fit.order(), fit.setup.rows, [own[1:] for own in fit.setup.watched])
        for fit in fits
    ]
    carried, order, *rows = members[0]
    members += [(carried, order._replace(n_rounds=np.int32(0)), *rows)] * (size - len(fits))
    setup, margins = fits[0].setup, carried[0].position.margins
    shared = (setup.features, [own.columns for own in setup.watched])
    run = functools.partial(run_compiled, _run_chunks, setup.program, size=size * margins.size)
    done, states, records = run(members, *shared)
    done, records = jax.device_get((done, records))
    failures: list[ArithmeticError | None] = [None] * len(fits)
    for index, fit in enumerate(fits):
        try:
            fit.absorb(done[index], states[index], _member(index, records))
        except ArithmeticError as error:
            failures[index] = error
    return failures
