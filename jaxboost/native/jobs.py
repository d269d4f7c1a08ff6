"""Running the parts of a job on all cores, from inside an FFI handler.

A *job* is a C function, `task(frame, job, part)`, to be called once for each of some parts. The
handler posts it in the *job slot*, and it and the workers claim parts from an atomic counter. It
waits only for parts that were claimed, so it never depends on a worker turning up. Workers are
borrowed from XLA's thread pool, and linger briefly, since waking a thread takes longer than most
jobs. The process has one job slot: a fit that finds another using it does the parts itself.
"""

from __future__ import annotations

import os
import platform
from typing import TYPE_CHECKING

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.native import ffi
from jaxboost.native.compiler import helper
from jaxboost.native.simd import instruction
from jaxboost.native.thread_pool import JOB_SLOT_WORDS, MOST_SERIAL_VALUES, THREAD_LIMIT, job_slot

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Signature

# Words of the job slot. Those that are written by different threads lie on different cache lines.
_TAKEN = 0  # 1 while a job is posted; THREAD_LIMIT is next to it
_UNCLAIMED = 16  # a range of parts: its start in the low half, its end in the high half
_TASK = 17
_FRAME = 18
_JOB = 19
_DISMISSED = 20  # 1 if idle workers are to leave at once
_FINISHED = 32  # how many parts are done
_WORKERS = 48  # how many have been asked for, and have not left

_HIGH_HALF = 1 << 32
_LINGER_SPINS = 4096  # about 100 microseconds

_job_slot = ffi.symbol("job_slot", job_slot.ctypes.data)


@instruction(lambda address, word: types.int64)
def _read(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    word: ir.Value,
) -> ir.Value:
    """Load a word atomically."""
    return builder.load_atomic(ffi.word_pointer(builder, address, word), "acquire", 8)


@instruction(lambda address, word, value: types.void)
def _write(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    word: ir.Value,
    value: ir.Value,
) -> None:
    """Store a word atomically."""
    builder.store_atomic(value, ffi.word_pointer(builder, address, word), "release", 8)


@instruction(lambda address, word, value: types.int64)
def _add(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    word: ir.Value,
    value: ir.Value,
) -> ir.Value:
    """Add to a word atomically."""
    return builder.atomic_rmw("add", ffi.word_pointer(builder, address, word), value, "acq_rel")


@instruction(lambda address, word, old, new: types.boolean)
def _compare_and_swap(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    word: ir.Value,
    *values: ir.Value,
) -> ir.Value:
    """Replace a word if it has the old value, and say whether it had."""
    outcome = builder.cmpxchg(
        ffi.word_pointer(builder, address, word), *values, "acq_rel", "acquire"
    )
    return builder.extract_value(outcome, 1)


@instruction(lambda spins: types.void)
def _relax(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, spins: ir.Value
) -> None:
    """Pause for one turn of a busy wait. Some turns offer the core to another thread."""

    def call(name: str, result: ir.Type) -> None:
        function_type = ir.FunctionType(result, [])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [])

    if platform.machine().lower() in ("x86_64", "amd64"):
        call("llvm.x86.sse2.pause", ir.VoidType())
    if os.name == "posix":
        turn = builder.and_(spins, spins.type(255))
        with builder.if_then(builder.icmp_signed("==", turn, spins.type(255))):
            call("sched_yield", ir.IntType(32))


@helper
def offer(address: int, count: int) -> None:
    """Put so many items up for `claim`, in one word."""
    _write(address, 0, count * _HIGH_HALF)


@helper
def claim(address: int, from_back: bool) -> int:
    """Take an item that was offered; -1 if none is left.

    Threads that take from opposite ends each stay on the data in their own cache.
    """
    while True:
        unclaimed = _read(address, 0)
        start = unclaimed % _HIGH_HALF
        end = unclaimed // _HIGH_HALF
        if start == end:
            return -1
        remaining = unclaimed - _HIGH_HALF if from_back else unclaimed + 1
        if _compare_and_swap(address, 0, unclaimed, remaining):
            return end - 1 if from_back else start


@helper
def _work(from_back: bool) -> int:
    """Do parts until none is left, and give their number."""
    slot = _job_slot()
    n_done = 0
    while True:
        part = claim(slot + 8 * _UNCLAIMED, from_back)
        if part < 0:
            return n_done
        # The job is read only after the claim, which keeps its owner from replacing it.
        posted = ffi.words(slot, JOB_SLOT_WORDS)
        if from_back and n_done == 0:
            ffi.prefetch_buffers(posted[_FRAME])
        ffi.call(posted[_TASK], posted[_FRAME], posted[_JOB], part)
        _add(slot, _FINISHED, 1)
        n_done += 1


@ffi.task
def _worker(unused: int) -> int:
    """Do the parts of any job that is posted, until there has been none for a while."""
    spins = 0
    while spins < _LINGER_SPINS and _read(_job_slot(), _DISMISSED) == 0:
        spins = 0 if _work(np.bool_(True)) else spins + 1
        _relax(spins)
    _add(_job_slot(), _WORKERS, -1)
    return 0


@ffi.task
def _run_job(task: int, frame: int, job: int, parts: int) -> int:
    """Post a job, work on it and wait for it; or do it all, if the slot is taken."""
    slot = _job_slot()
    if parts == 1 or not _compare_and_swap(slot, _TAKEN, 0, 1):
        for part in range(parts):
            ffi.call(task, frame, job, part)
        return 0
    posted = ffi.words(slot, JOB_SLOT_WORDS)
    posted[_TASK], posted[_FRAME], posted[_JOB] = task, frame, job
    _write(slot, _FINISHED, 0)
    _write(slot, _DISMISSED, 0)
    offer(slot + 8 * _UNCLAIMED, parts)
    for _ in range(min(parts, posted[THREAD_LIMIT]) - 1 - _read(slot, _WORKERS)):
        if ffi.schedule(frame, _worker()):
            _add(slot, _WORKERS, 1)
    _work(np.bool_(False))
    spins = 0
    while _read(slot, _FINISHED) < parts:
        spins += 1
        _relax(spins)
    _write(slot, _TAKEN, 0)
    return 0


@helper
def run(task: int, frame: int, job: int, parts: int) -> None:
    """Call `task(frame, job, part)` for each part, and return when all are done."""
    ffi.call(_run_job(), task, frame, job, parts)


@helper
def at_hand() -> int:
    """How many threads a job could have now."""
    return 1 if _read(_job_slot(), _TAKEN) else _read(_job_slot(), THREAD_LIMIT)


@helper
def dismiss(n_values: int) -> None:
    """Hand the workers back to XLA, if it is about to need them for a pass over so many values."""
    if n_values > MOST_SERIAL_VALUES:
        _write(_job_slot(), _DISMISSED, 1)


@helper
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one part."""
    return count * part // parts, count * (part + 1) // parts
