"""How many threads the kernels may use, and the memory through which they share a job.

`jobs` has the compiled code that works on that memory. This module compiles and loads nothing, so
that importing the package does not.
"""

import contextlib
import numbers
import threading
from collections.abc import Iterator

import numpy as np

from jaxboost.native.host import aligned_zeros, available_cores, core_count, using_cores

MAX_THREADS = 64
MOST_SERIAL_VALUES = 1 << 15  # XLA is told to pass over so few on one thread

# The job slot, whose other words `jobs` lists.
JOB_SLOT_WORDS = 64
THREAD_LIMIT = 1  # the word that holds the most threads that a job may use


def thread_count() -> int:
    """How many threads kernels make room for. It ignores limits, as programs outlive those."""
    return min(available_cores(), MAX_THREADS)


# A worker may turn up long after its job is over, so the slot lives as long as the process.
job_slot = aligned_zeros((JOB_SLOT_WORDS,), np.int64)
job_slot[THREAD_LIMIT] = min(core_count(), MAX_THREADS)

_limits: list[int] = []  # one for each caller that is inside `_asking_for_at_most`
_limits_lock = threading.Lock()


@contextlib.contextmanager
def _asking_for_at_most(n_threads: int) -> Iterator[None]:
    """Limit the threads of a job. Fits that run at once all get the least limit."""

    def post() -> None:
        job_slot[THREAD_LIMIT] = min(min(_limits, default=core_count()), MAX_THREADS)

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
    """A context in which a job uses only its share of the cores. No result depends on it."""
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
