"""Advancing several fits as one program under `vmap`, which is what keeps an accelerator busy."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.task import Task
from jaxboost.training.chunks import (
    Carry,
    Chunk,
    ChunkRequest,
    EvalSet,
    Scoring,
    run_chunk,
    without_hyperparams,
)
from jaxboost.training.compilation import whole
from jaxboost.training.fit import Fit
from jaxboost.training.prepare import Prepared

_ASSUMED_MEMORY = 4 << 30  # where the device does not say
_MAX_MEMBERS = 256
_BYTES_FOR_RECORDS = 32 << 20


def program_of(prepared: Prepared) -> Hashable:
    """Give a key that is equal for fits on the same bins that can share a batch."""
    losses = [prepared.task.loss, *(eval_set.loss for eval_set in prepared.eval_sets)]
    types = tuple((array.shape, array.dtype) for array in jax.tree.leaves(losses))
    return prepared.task.algorithm, prepared.scoring, jax.tree.structure(losses), types


def affordable_members(prepared: Prepared) -> int:
    """Count how many fit in a third of the device's memory, by a generous estimate of each."""
    loss, limits, bins = prepared.task.loss, prepared.tree.limits, prepared.job.data.bins
    n_outputs = len(prepared.first.intercept)
    n_terms = n_outputs * (n_outputs + 3) // 2 if loss.function.has_matrices else 2 * n_outputs
    n_channels = n_terms + 1
    n_rows = bins.n_rows + sum(len(eval_set.loss.rows.y) for eval_set in prepared.eval_sets)
    tile = loss.kernels.tile_size(bins, n_channels, limits.depth)
    for_histograms = 16 * tile * (limits.leaves or limits.depth + 4) * bins.n_cells
    needed = n_channels * (64 * n_rows + for_histograms) + _BYTES_FOR_RECORDS
    device = next(iter(bins.features.devices()))
    memory = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    return int(np.clip(memory // (3 * needed), 1, _MAX_MEMBERS))


class _Member(NamedTuple):
    """What differs between the fits of a batch. They share only their features."""

    carry: Carry
    request: ChunkRequest
    loss: BoundLoss
    eval_sets: tuple[EvalSet, ...]  # without their columns


def _entry(index: int, stacked: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[index], stacked)


def _run_chunks(
    members: list[_Member], task: Task, columns: list[PyTree], scoring: Scoring
) -> tuple[Chunk, list[Carry]]:
    def run_member(member: _Member) -> Chunk:
        eval_sets = tuple(
            eval_set._replace(columns=shared)
            for eval_set, shared in zip(member.eval_sets, columns, strict=True)
        )
        member_task = dataclasses.replace(task, loss=member.loss)
        return run_chunk(member.carry, member.request, member_task, eval_sets, scoring)

    chunks = jax.vmap(run_member)(jax.tree.map(lambda *arrays: jnp.stack(arrays), *members))
    nothing: PyTree = None
    carries = [_entry(index, chunks.carry) for index in range(len(members))]
    return chunks._replace(carry=nothing), carries


def advance_together(fits: Sequence[Fit], size: int) -> list[ArithmeticError | None]:
    """Advance fits that have the same program and bins, and give each one's failure, if any.

    Idle copies fill the batch up to `size`, so that it compiles once.
    """
    members = []
    for fit in fits:
        eval_sets = tuple(eval_set._replace(columns=None) for eval_set in fit.prepared.eval_sets)
        members.append(_Member(fit.carry, fit.request(), fit.prepared.task.loss, eval_sets))
    no_rounds: PyTree = np.int32(0)
    idle = members[0]._replace(request=members[0].request._replace(n_rounds=no_rounds))
    members += [idle] * (size - len(fits))

    prepared = fits[0].prepared
    columns = [eval_set.columns for eval_set in prepared.eval_sets]
    arguments = (members, without_hyperparams(prepared.task), columns, prepared.scoring)
    chunks, carries = whole.run(_run_chunks, arguments, size * idle.carry.state.margins.size)
    chunks = jax.device_get(chunks)
    failures: list[ArithmeticError | None] = [None] * len(fits)
    for index, fit in enumerate(fits):
        try:
            fit.append_rounds(_entry(index, chunks)._replace(carry=carries[index]))
        except ArithmeticError as error:
            failures[index] = error
    return failures
