"""Compiling programs for XLA, and keeping a bounded number of them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxboost.native import xla
from jaxboost.native.host import available_cores, core_count
from jaxboost.native.thread_pool import MOST_SERIAL_VALUES
from jaxboost.trees.kernels import on_cpu

_CACHED_PROGRAMS = 64
_MOST_HASTY_MARGINS = 1 << 11
_MOST_ROOMY_MARGINS = 1 << 21

Options = tuple[xla.Option, ...]


def _cpu_options(n_margins: int, is_brief: bool) -> Options:
    # Left alone, XLA uses half of a 512-bit vector unit, wakes its threads for very little work,
    # and keeps arrays alive to save a little more.
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if n_margins <= (MOST_SERIAL_VALUES if is_brief else _MOST_HASTY_MARGINS):
        options["xla_cpu_use_fusion_emitters"] = False  # compiles 30% sooner, and runs 5% slower
    disabled_passes = []
    # XLA splits a pass among all of its threads or none, so under a limit it must be none.
    if n_margins <= MOST_SERIAL_VALUES or core_count() < available_cores():
        disabled_passes.append("cpu-parallel-task-assigner")
    if n_margins > _MOST_ROOMY_MARGINS:
        disabled_passes.append("while-loop-invariant-code-motion")
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if disabled_passes:
        options["xla_disable_hlo_passes"] = ",".join(disabled_passes)
    return tuple(filter(xla.is_known, (options | xla.PROTECTING_OPTIONS).items()))


class _Jitted:
    """Threads that make the first call together wait for one of them to compile."""

    def __init__(self, function: Callable[..., Any], options: Options, donates: bool) -> None:
        # JAX keeps compiled code for as long as the function lives, so each of these has its own.
        self.function = jax.jit(
            functools.partial(function),
            static_argnums=0,
            donate_argnums=(1,) * donates,
            compiler_options=dict(options),
        )
        self.lock, self.has_run = threading.Lock(), False

    def __call__(self, *arguments: Any) -> Any:
        with self.lock:
            if not self.has_run:
                result, self.has_run = self.function(*arguments), True
                return result
        return self.function(*arguments)


@functools.lru_cache(maxsize=_CACHED_PROGRAMS)
def _jitted(function: Callable[..., Any], static: Any, options: Options, donates: bool) -> _Jitted:
    return _Jitted(function, options, donates)


def run_compiled(
    function: Callable[..., Any],
    static: Any,
    *arguments: Any,
    size: int,
    donates: bool = False,
    is_brief: bool = False,
) -> Any:
    """`function(static, *arguments)`, compiled once for equal `static`s.

    `size` is the number of margins. If it `donates`, the first argument is consumed. If it
    `is_brief`, it runs about once a fit, and is better compiled quickly than well.
    """
    options = _cpu_options(size, is_brief) if on_cpu() else ()
    return _jitted(function, static, options, donates)(static, *arguments)
