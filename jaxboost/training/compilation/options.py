"""XLA's options for a CPU."""

from jaxboost.native import xla
from jaxboost.native.host import available_cores, core_count
from jaxboost.native.team import MOST_SERIAL_VALUES

_FAST_COMPILE_MAX_SIZE = 1 << 11
_LOW_MEMORY_MIN_SIZE = 1 << 21


def cpu_options(n_margins: int, is_brief: bool) -> xla.Options:
    """Choose options. A program that `is_brief` is better compiled quickly than well."""
    # Left alone, XLA uses half of a 512-bit vector unit, wakes its threads for very little work,
    # and keeps arrays alive to save a little more.
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if n_margins <= (MOST_SERIAL_VALUES if is_brief else _FAST_COMPILE_MAX_SIZE):
        options["xla_cpu_use_fusion_emitters"] = False  # compiles 30% sooner, and runs 5% slower
    disabled_passes = []
    # XLA splits a pass among all of its threads or none, so under a limit it must be none.
    if n_margins <= MOST_SERIAL_VALUES or core_count() < available_cores():
        disabled_passes.append("cpu-parallel-task-assigner")
    if n_margins > _LOW_MEMORY_MIN_SIZE:
        disabled_passes.append("while-loop-invariant-code-motion")
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if disabled_passes:
        options["xla_disable_hlo_passes"] = ",".join(disabled_passes)
    return tuple(filter(xla.is_known, (options | xla.PROTECTING_OPTIONS).items()))
