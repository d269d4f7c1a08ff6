"""XLA's options for a CPU."""

import functools

from jaxboost.native import xla
from jaxboost.native.host import available_cores, core_count
from jaxboost.native.thread_pool import MOST_SERIAL_VALUES

_LOW_MEMORY_MIN_SIZE = 1 << 21


@functools.lru_cache(maxsize=256)
def _options(n_margins: int, is_limited: bool) -> xla.Options:
    # Left alone, XLA uses half of a 512-bit vector unit, wakes its threads for very little work,
    # and keeps arrays alive to save a little more.
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if n_margins <= MOST_SERIAL_VALUES:
        options["xla_cpu_use_fusion_emitters"] = False  # compiles 30% sooner, and runs 5% slower
    disabled_passes = []
    # XLA splits a pass among all of its threads or none, so under a limit it must be none.
    if n_margins <= MOST_SERIAL_VALUES or is_limited:
        disabled_passes.append("cpu-parallel-task-assigner")
    if n_margins > _LOW_MEMORY_MIN_SIZE:
        disabled_passes.append("while-loop-invariant-code-motion")
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if disabled_passes:
        options["xla_disable_hlo_passes"] = ",".join(disabled_passes)
    return tuple(filter(xla.is_known, (options | xla.PROTECTING_OPTIONS).items()))


def cpu_options(n_margins: int) -> xla.Options:
    """Choose the options for programs that pass over so many margins."""
    return _options(n_margins, is_limited=core_count() < available_cores())
