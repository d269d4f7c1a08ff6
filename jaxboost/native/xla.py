"""Calling XLA safely: around a wrong fusion in JAX 0.10, and not at all in a forked process."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax

# No public function says whether a trace is under way, or whether JAX has started its threads.
from jax._src import core, xla_bridge

Option = tuple[str, int | str]
Options = tuple[Option, ...]

# On a CPU, the YNNPACK fusion can return garbage for two sums that share a broadcast factor.
HAS_WRONG_FUSION = jax.__version_info__ < (0, 12)
PROTECTING_OPTIONS: dict[str, int | str] = (
    {"xla_cpu_experimental_ynn_fusion_type": ""} if HAS_WRONG_FUSION else {}
)

_process_that_started_jax: int | None = None


def _note_whether_jax_has_started() -> None:
    global _process_that_started_jax
    if _process_that_started_jax is None and xla_bridge.backends_are_initialized():
        _process_that_started_jax = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_whether_jax_has_started)


def is_forked() -> bool:
    """Whether this process was forked after JAX had started, and so lacks JAX's threads."""
    return _process_that_started_jax not in (None, os.getpid())


def refuse_if_forked() -> None:
    """Raise an error where JAX would wait for ever for threads that a fork did not copy."""
    if is_forked():
        raise RuntimeError(
            "JAX cannot run here, since this process was forked from one that had used it. Start "
            'workers with multiprocessing.get_context("spawn") or "forkserver", or with joblib; '
            "or fork before the first fit or prediction"
        )


@functools.cache
def is_known(option: Option) -> bool:
    """Whether this version of XLA has a compiler option. They come and go."""
    try:
        jax.jit(lambda: (), compiler_options=dict([option])).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def protected_jit(function: Callable[..., Any], **jit_options: Any) -> Callable[..., Any]:
    """`jax.jit` with the wrong fusion turned off.

    JAX takes compiler options only for the outermost `jit`. Inside another transformation this is
    therefore a plain `jit`, and the function is compiled under the caller's options.
    """
    plain = jax.jit(function, **jit_options)

    @functools.cache
    def protected() -> Callable[..., Any]:
        options = dict(filter(is_known, PROTECTING_OPTIONS.items()))
        return jax.jit(function, compiler_options=options, **jit_options)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        refuse_if_forked()
        is_outermost = HAS_WRONG_FUSION and core.trace_state_clean()
        return (protected() if is_outermost else plain)(*arguments, **keywords)

    return call
