"""Compiling programs for XLA, and keeping a bounded number of them."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax

from jaxboost.native.team import MOST_SERIAL_VALUES
from jaxboost.trees.kernels import on_cpu

_CACHED_PROGRAMS = 64
_MOST_HASTY_MARGINS = 1 << 11
_MOST_ROOMY_MARGINS = 1 << 21

Options = tuple[tuple[str, int | str], ...]


@functools.cache
def _is_known(option: tuple[str, int | str]) -> bool:
    """XLA's options come and go, and one that has gone is left out."""
    try:
        jax.jit(lambda: (), compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _cpu_options(n_margins: int, is_brief: bool) -> Options:
    # Left alone, XLA uses half of a 512-bit vector unit, wakes its threads for very little work,
    # and keeps arrays alive to save a little more.
    options: dict[str, int | str] = {"xla_cpu_prefer_vector_width": 512}
    if n_margins <= (MOST_SERIAL_VALUES if is_brief else _MOST_HASTY_MARGINS):
        options["xla_cpu_use_fusion_emitters"] = False  # compiles 30% sooner, and runs 5% slower
    if n_margins <= MOST_SERIAL_VALUES:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    elif n_margins > _MOST_ROOMY_MARGINS:
        options["xla_disable_hlo_passes"] = "while-loop-invariant-code-motion"
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if jax.__version_info__ < (0, 12):
        # There, this fusion can return garbage for two sums that share a broadcast factor.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return tuple(filter(_is_known, options.items()))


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
