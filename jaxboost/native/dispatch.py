"""Calling Numba kernels from inside `jit`.

XLA sees one handler, whose last argument is the number of the kernel to run. Under `vmap` the
members of the batch are shared out among the cores, and each kernel sees a call frame without the
batch axes.

A kernel's number is a checksum of its name. A compiled program therefore means the same in every
process, whatever that has imported, and can be kept on disk.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxboost.native import ffi, jobs
from jaxboost.native.compiler import c_function, helper
from jaxboost.native.ffi import MEMBER_FRAME_WORDS

_MAX_KERNELS = 32

# The number and the address of each kernel that has been loaded, pair after pair.
_table = np.zeros(2 * _MAX_KERNELS, np.int64)
_table_address = ffi.symbol("kernels", _table.ctypes.data)
_loaded: list[object] = []  # machine code is freed with its Python object

_unknown_layout = ffi.text("unknown_layout", "this XLA lays out its call frames in an unknown way")
_not_loaded = ffi.text("not_loaded", "a program calls a jaxboost kernel that has not been imported")


def kernel_number(function: Callable[..., object]) -> int:
    """The positive int32 by which programs name a kernel."""
    name = f"{function.__module__}.{function.__name__}"
    return zlib.crc32(name.encode()) >> 1 | 1


@helper
def _address_of_kernel(number: int) -> int:
    """Look a kernel up; 0 if it has not been loaded."""
    table = ffi.words(_table_address(), 2 * _MAX_KERNELS)
    for entry in range(0, table.size, 2):
        if table[entry] == number:
            return table[entry + 1]
    return 0


@ffi.task
def _run_member(frame: int, kernel: int, member: int) -> int:
    """Run a kernel on one member of a batch."""
    space = ffi.stack_space(MEMBER_FRAME_WORDS)
    return ffi.call(kernel, ffi.member_frame(frame, member, space))


@ffi.handler
def _dispatch(frame: int) -> int:
    """Run the kernel that the last argument names. The result is 0, or an error for XLA."""
    if ffi.answered_metadata_query(frame):
        return 0
    if not ffi.has_expected_layout(frame):
        return ffi.error(frame, _unknown_layout())
    number = ffi.argument(frame, ffi.argument_count(frame) - 1, np.int32, 0, 1)[0]
    kernel = _address_of_kernel(number)
    if kernel == 0:
        return ffi.error(frame, _not_loaded())
    jobs.run(_run_member(), frame, kernel, ffi.member_count(frame))
    return 0


def xla_kernel(function: Callable[[int], int]) -> Callable[..., Any]:
    """Compile a function of a call frame, and give `call(result_shapes, *arguments, **options)`."""
    number = kernel_number(function)
    compiled = c_function(function)
    entry = 2 * len(_loaded)
    _loaded.append(compiled)
    # The address comes first, since a running program may be reading the table.
    _table[entry + 1] = compiled.address
    _table[entry] = number

    def call(results: Any, *arguments: Any, **options: Any) -> Any:
        run = jax.ffi.ffi_call(_dispatch, results, vmap_method="expand_dims", **options)
        return run(*arguments, np.int32(number))

    return call


def in_place(
    kernel: Callable[..., Any],
    fixed: Sequence[jax.typing.ArrayLike],
    updated: Sequence[jax.Array],
) -> tuple[jax.Array, ...]:
    """Call a kernel whose results are its last arguments, which it overwrites."""
    aliases = {len(fixed) + index: index for index in range(len(updated))}
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in updated)
    return tuple(kernel(shapes, *fixed, *updated, input_output_aliases=aliases))
