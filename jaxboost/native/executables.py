"""Compiling a function of arrays for the CPU, unless the same program is already on disk."""

import functools
import hashlib
import os
import pickle
import platform
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.interpreters import partial_eval
from llvmlite import binding

from jaxboost.native import disk_cache
from jaxboost.native.host import available_cores
from jaxboost.native.xla import Options

Function = Callable[..., Sequence[jax.Array]]


class Executable(NamedTuple):
    function: Function
    key: str | None  # under which it is on disk; None if it is not


class Lowered(NamedTuple):
    """A program for XLA. Its text leaves out the arguments that it does not use."""

    program: jax.stages.Lowered
    arguments: list[
        tuple[tuple[int, ...], str, bool]
    ]  # each one's shape and type, and if it is used


@functools.cache
def _machine() -> str:
    """Describe all that machine code depends on, apart from its program and options."""
    processor = (binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
    versions = (jax.__version__, jaxlib.__version__, platform.python_version())
    return repr((processor, versions, os.environ.get("XLA_FLAGS"), available_cores()))


def key_of(*parts: object) -> str:
    """Name an entry that holds for this machine and these parts."""
    return hashlib.sha256(repr((_machine(), parts)).encode()).hexdigest()


def load(key: str) -> Executable | None:
    """Load a program from the disk, or return None."""
    payload = disk_cache.read(key)
    if payload is None:
        return None
    try:
        code, in_structure, out_structure = pickle.loads(payload)
        function = serialize_executable.deserialize_and_load(
            code,
            in_structure,
            out_structure,
            execution_devices=jax.local_devices(backend="cpu")[:1],
        )
    except Exception:  # whatever is wrong with the entry, compiling again mends it
        return None
    return Executable(function, key)


class _JaxCacheHits(threading.local):
    """Counts the programs that this thread has had from JAX's own cache, if the user has one."""

    count = 0

    def __call__(self, event: str, **_: object) -> None:
        self.count += event == "/jax/compilation_cache/cache_hits"


_jax_cache_hits = _JaxCacheHits()


@functools.cache
def _listen_to_jax() -> None:
    jax.monitoring.register_event_listener(_jax_cache_hits)


def lower(
    function: Function, types: Sequence[jax.ShapeDtypeStruct], consumed: tuple[int, ...] = ()
) -> Lowered:
    """Trace a function and translate it for XLA. It may reuse the `consumed` arguments' memory."""

    # The name is part of the text, by which equal programs are found.
    def program(*arrays: jax.Array) -> list[jax.Array]:
        return list(function(*arrays))

    # `keep_unused` would be simpler, but JAX 0.12 then never frees the compiled code.
    traced = jax.jit(program, donate_argnums=consumed).trace(*types)
    jaxpr = traced.jaxpr.jaxpr
    _, are_used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    pairs = zip(types, are_used, strict=True)
    return Lowered(traced.lower(), [(kind.shape, str(kind.dtype), used) for kind, used in pairs])


def compile_lowered(lowered: Lowered, options: Options, min_seconds: float = 0.0) -> Executable:
    """Compile a program, and keep it on disk if that took at least so long."""
    text = lowered.program.as_text()
    # A call back into Python refers to an object of this process.
    key = None if "callback" in text else key_of(text, lowered.arguments, options)
    if key and (executable := load(key)):
        return executable
    _listen_to_jax()
    hits_before = _jax_cache_hits.count
    began = time.perf_counter()
    function = lowered.program.compile(dict(options))  # type: ignore[arg-type]
    # A program that JAX has loaded would be saved without its machine code.
    was_loaded = _jax_cache_hits.count > hits_before
    if key is None or was_loaded or time.perf_counter() - began < min_seconds:
        return Executable(function, None)
    try:
        payload = pickle.dumps(serialize_executable.serialize(function))
    except (ValueError, NotImplementedError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        return Executable(function, None)
    disk_cache.write(key, payload)
    return Executable(function, key)
