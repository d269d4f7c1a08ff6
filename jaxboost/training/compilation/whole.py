"""Compiling a function, with its loss inside, as one program."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxboost.native import executables, xla
from jaxboost.training.compilation.options import cpu_options
from jaxboost.training.compilation.store import Store
from jaxboost.trees.kernels import on_cpu

Result = TypeVar("Result")

_DEBUGGING_FLAGS = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
_MIN_SECONDS_TO_KEEP = 0.2  # a quicker compilation would only crowd the disk


class Signature(NamedTuple):
    """All that a compiled function depends on."""

    function: Callable[..., PyTree]
    structure: Hashable  # of the arguments, with their static fields
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]
    options: xla.Options
    settings: tuple[Hashable, ...]  # JAX's own

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in self.types]

    def of_arrays(self, *arrays: jax.Array) -> PyTree:
        """Call the function on the leaves of its arguments."""
        return self.function(*jax.tree.unflatten(self.structure, arrays))


class Program(NamedTuple):
    function: executables.Function
    result_structure: PyTree


programs: Store[Program] = Store(16)
loss_programs: Store[Program] = Store(64)
jitted: Store[Callable[..., PyTree]] = Store(24)


def compiles_ahead() -> bool:
    """Tell whether programs can be compiled ahead of time, and so be kept on disk."""
    is_debugged = any(getattr(jax.config, name) for name in _DEBUGGING_FLAGS)
    return on_cpu() and jax.default_device.value is None and not is_debugged


def signature_of(function: Callable[..., PyTree], arguments: PyTree, size: int) -> Signature:
    arrays, structure = jax.tree.flatten(arguments)
    return Signature(
        function=function,
        structure=structure,
        types=tuple((array.shape, array.dtype) for array in arrays),
        options=cpu_options(size) if on_cpu() else (),
        settings=(jax.enable_x64.value, jax.default_matmul_precision.value),
    )


def is_compiled(signature: Signature) -> bool:
    return signature in programs


def program_for(signature: Signature, store: Store[Program], n_consumed: int = 0) -> Program:
    """Find or compile the program, as a function of the leaves of the arguments."""

    def make() -> Program:
        structures = []

        def of_arrays(*arrays: jax.Array) -> list[jax.Array]:
            results, structure = jax.tree.flatten(signature.of_arrays(*arrays))
            structures.append(structure)
            return results

        lowered = executables.lower(of_arrays, signature.shapes, tuple(range(n_consumed)))
        executable = executables.compile_lowered(lowered, signature.options, _MIN_SECONDS_TO_KEEP)
        return Program(executable.function, structures[0])

    return store.get(signature, make)


def run(
    function: Callable[..., Result],
    arguments: tuple[PyTree, ...],
    size: int,
    *,
    consumes_first: bool = False,
    is_spread: bool = False,
) -> Result:
    """Compute `function(*arguments)`. If they are spread over a mesh, say so."""
    signature = signature_of(function, arguments, size)
    if is_spread or not compiles_ahead():

        def jit() -> Callable[..., PyTree]:
            # JAX keeps compiled code for as long as the function lives, so each has its own.
            return jax.jit(
                functools.partial(function),
                donate_argnums=(0,) if consumes_first else (),
                compiler_options=dict(signature.options),
            )

        return jitted.get(signature, jit)(*arguments)
    program = program_for(
        signature, programs, len(jax.tree.leaves(arguments[0])) if consumes_first else 0
    )
    results = program.function(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(program.result_structure, results)
