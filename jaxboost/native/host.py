"""Threads and memory for the kernels that run outside `jit`."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

Item = TypeVar("Item")
Result = TypeVar("Result")

_ALIGNMENT = 64
_LEAST_SHARED_WORK = 150_000  # in steps of about a nanosecond; waking a thread takes 50,000

_thread_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("limit", default=None)


def available_cores() -> int:
    """The number of cores in this process's CPU affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _omp_num_threads() -> int | None:
    # OpenMP allows a list, with a number for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


def core_count() -> int:
    """The number of cores to use now: as `using_cores` says, or `OMP_NUM_THREADS`, or all."""
    cores = available_cores()
    return min(_thread_limit.get() or _omp_num_threads() or cores, cores)


@contextlib.contextmanager
def using_cores(count: int) -> Iterator[None]:
    """Set the calling thread's `core_count` for a while."""
    token = _thread_limit.set(count)
    try:
        yield
    finally:
        _thread_limit.reset(token)


@functools.cache
def memory_limit() -> float:
    """The bytes that this process could ever have, where the system says."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    files = (
        Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
    )
    stated = [file.read_text().strip() for file in files if file.exists()]
    return min([limit, *(int(text) for text in stated if text.isdigit())])


def require_memory(n_bytes: float, what: str) -> None:
    """Raise a `MemoryError` if `what` cannot fit.

    The system would grant the memory, and kill the process once it is used.
    """
    if n_bytes > memory_limit():
        raise MemoryError(
            f"{what} needs at least {n_bytes / 1e9:,.1f} GB, but there are "
            f"{memory_limit() / 1e9:,.1f} GB"
        )


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """The pool of threads for a process. A forked child has none of its parent's."""
    return ThreadPoolExecutor(max(available_cores() - 1, 1), "jaxboost")


def map_on_cores(
    function: Callable[[Item], Result], items: Sequence[Item], *, work: int
) -> list[Result]:
    """Apply a function that releases the GIL to each item, on all cores if `work` repays it."""
    threads = min(core_count(), len(items), work // _LEAST_SHARED_WORK)
    if threads < 2:
        return [function(item) for item in items]
    turns = iter(range(len(items)))
    results = {}

    def take_turns() -> None:
        try:
            for index in turns:
                results[index] = function(items[index])
        finally:
            list(turns)  # after an error or Ctrl-C, the others stop too

    futures = [_workers(os.getpid()).submit(take_turns) for _ in range(threads - 1)]
    take_turns()
    for future in futures:
        if not future.cancel():  # a worker that is busy with another caller's items is not awaited
            future.result()
    return [results[index] for index in range(len(items))]


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Make zeros that start on a cache line, which JAX can use on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def read_only(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Give a contiguous, read-only view or copy, so that a kernel is compiled only once."""
    with np.errstate(over="ignore"):
        view = np.require(array, dtype, ["C", "A"]).view()
    view.flags.writeable = False
    return view
