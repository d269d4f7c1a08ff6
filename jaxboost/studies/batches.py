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
_MAX_BATCH_SIZE = 256
_BYTES_FOR_RECORDS = 32 << 20


def program_key(prepared: Prepared) -> Hashable:
    """Give a key that is equal for fits on the same bins that can share a batch."""
    losses = [prepared.task.loss, *(eval_set.loss for eval_set in prepared.eval_sets)]
    types = tuple((array.shape, array.dtype) for array in jax.tree.leaves(losses))
    return prepared.task.algorithm, prepared.scoring, jax.tree.structure(losses), types


def affordable_batch_size(prepared: Prepared) -> int:
    """Count the fits that a third of the device's memory holds, by a generous estimate of each."""
    loss = prepared.task.loss
    limits = prepared.tree.limits
    bins = prepared.job.data.bins
    n_outputs = len(prepared.first.intercept)
    # A gradient for each output, and either a diagonal or the triangle of a symmetric matrix.
    n_terms = n_outputs * (n_outputs + 3) // 2 if loss.function.has_matrices else 2 * n_outputs
    n_channels = n_terms + 1
    n_rows = bins.n_rows + sum(len(eval_set.loss.rows.y) for eval_set in prepared.eval_sets)
    tile = loss.kernels.tile_size(bins, n_channels, limits.depth)
    histogram_bytes = 16 * tile * (limits.leaves or limits.depth + 4) * bins.n_cells
    bytes_per_fit = n_channels * (64 * n_rows + histogram_bytes) + _BYTES_FOR_RECORDS
    device = next(iter(bins.features.devices()))
    memory = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    return int(np.clip(memory // (3 * bytes_per_fit), 1, _MAX_BATCH_SIZE))


class _FitInputs(NamedTuple):
    """What differs between the fits of a batch. They share only their features."""

    carry: Carry
    request: ChunkRequest
    loss: BoundLoss
    eval_sets: tuple[EvalSet, ...]  # without their columns


def _entry(index: int, stacked: PyTree) -> PyTree:
    """Take one fit's arrays out of a batch's."""
    return jax.tree.map(lambda array: array[index], stacked)


def _run_chunks(
    batch: list[_FitInputs], task: Task, columns: list[PyTree], scoring: Scoring
) -> tuple[Chunk, list[Carry]]:
    """Run a chunk of each fit. The carries are returned apart, as they stay on the device."""

    def run_one(inputs: _FitInputs) -> Chunk:
        eval_sets = tuple(
            eval_set._replace(columns=shared)
            for eval_set, shared in zip(inputs.eval_sets, columns, strict=True)
        )
        task_of_fit = dataclasses.replace(task, loss=inputs.loss)
        return run_chunk(inputs.carry, inputs.request, task_of_fit, eval_sets, scoring)

    chunks = jax.vmap(run_one)(jax.tree.map(lambda *arrays: jnp.stack(arrays), *batch))
    nothing: PyTree = None
    carries = [_entry(index, chunks.carry) for index in range(len(batch))]
    return chunks._replace(carry=nothing), carries


def advance_together(fits: Sequence[Fit], batch_size: int) -> list[ArithmeticError | None]:
    """Advance fits that have the same program and bins, and give each one's failure, if any.

    Idle copies fill the batch up to `batch_size`, so that it compiles once.
    """
    batch = []
    for fit in fits:
        eval_sets = tuple(eval_set._replace(columns=None) for eval_set in fit.prepared.eval_sets)
        batch.append(_FitInputs(fit.carry, fit.request(), fit.prepared.task.loss, eval_sets))
    no_rounds: PyTree = np.int32(0)
    idle = batch[0]._replace(request=batch[0].request._replace(n_rounds=no_rounds))
    batch += [idle] * (batch_size - len(fits))

    prepared = fits[0].prepared
    columns = [eval_set.columns for eval_set in prepared.eval_sets]
    arguments = (batch, without_hyperparams(prepared.task), columns, prepared.scoring)
    chunks, carries = whole.run(_run_chunks, arguments, batch_size * idle.carry.state.margins.size)
    chunks = jax.device_get(chunks)
    failures: list[ArithmeticError | None] = [None] * len(fits)
    for index, fit in enumerate(fits):
        try:
            fit.append_rounds(_entry(index, chunks)._replace(carry=carries[index]))
        except ArithmeticError as error:
            failures[index] = error
    return failures
