"""Running the parts of a job on all cores, from inside an FFI handler.

The handler posts the job on a board, and it and its helpers claim parts from an atomic counter.
It waits only for parts that were claimed, so it never depends on a helper turning up. Helpers are
borrowed from XLA's thread pool, and linger briefly, since waking a thread takes longer than most
jobs. There is one board: a fit that finds another using it does the parts itself.
"""

import contextlib
import numbers
import os
import platform
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.native import ffi
from jaxboost.native.compiler import helper
from jaxboost.native.host import aligned_zeros, available_cores, core_count, using_cores
from jaxboost.native.simd import instruction

MAX_THREADS = 64
MOST_SERIAL_VALUES = 1 << 15  # XLA is told to pass over so few on one thread

# Words of the board. Those that are written by different threads lie on different cache lines.
_TAKEN, _THREADS = 0, 1
_UNCLAIMED, _TASK, _FRAME, _JOB, _DISMISSED = 16, 17, 18, 19, 20
_FINISHED = 32
_HELPERS = 48

_BACK = 1 << 32  # _UNCLAIMED is a range of parts: its start in the low half, its end in the high
_LINGER_SPINS = 4096  # about 100 microseconds


def thread_count() -> int:
    """The threads that kernels make room for. It ignores limits, as programs outlive those."""
    return min(available_cores(), MAX_THREADS)


# A helper may turn up long after its job is over, so the board lives as long as the process.
_memory = aligned_zeros((64,), np.int64)
_memory[_THREADS] = min(core_count(), MAX_THREADS)
_board = ffi.symbol("board", _memory.ctypes.data)

_limits: list[int] = []  # one for each caller that is inside `_asking_for_at_most`
_limits_lock = threading.Lock()


@contextlib.contextmanager
def _asking_for_at_most(n_threads: int) -> Iterator[None]:
    """Limit the threads of a job. Fits that run at once share the board, and so the least limit."""

    def post() -> None:
        _memory[_THREADS] = min(min(_limits, default=core_count()), MAX_THREADS)

    with _limits_lock:
        _limits.append(n_threads)
        post()
    try:
        yield
    finally:
        with _limits_lock:
            _limits.remove(n_threads)
            post()


def shared_by(n_fits: int) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, a job asks for no more than its share of the cores. No result depends on it."""
    return _asking_for_at_most(max(core_count() // n_fits, 1))


@contextlib.contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """A context in which binning, training and prediction use at most `n_jobs` threads.

    None, 0 and -1 set no limit beyond `OMP_NUM_THREADS` and the process's CPU affinity. As in
    joblib, -2 leaves one of those cores free, and so on. No result depends on the limit.
    """
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, numbers.Integral | None):
        raise TypeError(f"n_jobs must be an integer, not {n_jobs!r}")
    count = int(n_jobs or -1)
    if count < 0:
        count = max(core_count() + 1 + count, 1)
    with _asking_for_at_most(min(count, available_cores())), using_cores(count):
        yield


@instruction(lambda address, word: types.int64)
def _read(context: Any, builder: Any, signature: Any, address: Any, word: Any) -> Any:
    return builder.load_atomic(ffi.word_pointer(builder, address, word), "acquire", 8)


@instruction(lambda address, word, value: types.void)
def _write(context: Any, builder: Any, signature: Any, address: Any, word: Any, value: Any) -> None:
    builder.store_atomic(value, ffi.word_pointer(builder, address, word), "release", 8)


@instruction(lambda address, word, value: types.int64)
def _add(context: Any, builder: Any, signature: Any, address: Any, word: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", ffi.word_pointer(builder, address, word), value, "acq_rel")


@instruction(lambda address, word, old, new: types.boolean)
def _swap(context: Any, builder: Any, signature: Any, address: Any, word: Any, *values: Any) -> Any:
    outcome = builder.cmpxchg(
        ffi.word_pointer(builder, address, word), *values, "acq_rel", "acquire"
    )
    return builder.extract_value(outcome, 1)


@instruction(lambda spins: types.void)
def _relax(context: Any, builder: Any, signature: Any, spins: Any) -> None:
    """One turn of a busy wait. Some turns offer the core to whichever thread is being awaited."""

    def call(name: str, result: Any) -> None:
        kind = ir.FunctionType(result, [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

    if platform.machine().lower() in ("x86_64", "amd64"):
        call("llvm.x86.sse2.pause", ir.VoidType())
    if os.name == "posix":
        turn = builder.and_(spins, spins.type(255))
        with builder.if_then(builder.icmp_signed("==", turn, spins.type(255))):
            call("sched_yield", ir.IntType(32))


@helper
def offer(address: int, count: int) -> None:
    """Put so many items up for `claim`, in one word."""
    _write(address, 0, count * _BACK)


@helper
def claim(address: int, from_back: bool) -> int:
    """An item, or -1. Opposite ends keep each thread on the data in its own cache."""
    while True:
        unclaimed = _read(address, 0)
        start, end = unclaimed % _BACK, unclaimed // _BACK
        if start == end:
            return -1
        if _swap(address, 0, unclaimed, unclaimed - _BACK if from_back else unclaimed + 1):
            return end - 1 if from_back else start


@helper
def _work(from_back: bool) -> int:
    """Do parts until none is left."""
    board, done = _board(), 0
    while True:
        part = claim(board + 8 * _UNCLAIMED, from_back)
        if part < 0:
            return done
        # The job is read only after the claim, which keeps its owner from replacing it.
        posted = ffi.words(board, 64)
        if from_back and done == 0:
            ffi.prefetch_buffers(posted[_FRAME])
        ffi.call(posted[_TASK], posted[_FRAME], posted[_JOB], part)
        _add(board, _FINISHED, 1)
        done += 1


@ffi.task
def _help(unused: int) -> int:
    spins = 0
    while spins < _LINGER_SPINS and _read(_board(), _DISMISSED) == 0:
        spins = 0 if _work(np.bool_(True)) else spins + 1
        _relax(spins)
    _add(_board(), _HELPERS, -1)
    return 0


@ffi.task
def _share(task: int, frame: int, job: int, parts: int) -> int:
    board = _board()
    if parts == 1 or not _swap(board, _TAKEN, 0, 1):
        for part in range(parts):
            ffi.call(task, frame, job, part)
        return 0
    posted = ffi.words(board, 64)
    posted[_TASK], posted[_FRAME], posted[_JOB] = task, frame, job
    _write(board, _FINISHED, 0)
    _write(board, _DISMISSED, 0)
    offer(board + 8 * _UNCLAIMED, parts)
    for _ in range(min(parts, posted[_THREADS]) - 1 - _read(board, _HELPERS)):
        if ffi.schedule(frame, _help()):
            _add(board, _HELPERS, 1)
    _work(np.bool_(False))
    spins = 0
    while _read(board, _FINISHED) < parts:
        spins += 1
        _relax(spins)
    _write(board, _TAKEN, 0)
    return 0


@helper
def run(task: int, frame: int, job: int, parts: int) -> None:
    """Call `task(frame, job, part)` for each part, and return when all are done."""
    ffi.call(_share(), task, frame, job, parts)


@helper
def at_hand() -> int:
    """How many threads a job could have now."""
    return 1 if _read(_board(), _TAKEN) else _read(_board(), _THREADS)


@helper
def dismiss(n_values: int) -> None:
    """Hand the helpers back to XLA, if it is about to need them for a pass over so many values."""
    if n_values > MOST_SERIAL_VALUES:
        _write(_board(), _DISMISSED, 1)


@helper
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The range of `count` items that falls to one part."""
    return count * part // parts, count * (part + 1) // parts
