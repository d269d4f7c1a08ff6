"""Calling Numba kernels from inside `jit`.

XLA sees one handler, whose last argument says which kernel to run. Under `vmap` the members of the
batch are shared out among the cores, and each kernel sees a call frame without the batch axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxboost.native import ffi, thread_pool
from jaxboost.native.compiler import c_function
from jaxboost.native.ffi import MEMBER_FRAME_WORDS

_kernels: list[Any] = []
_addresses = np.zeros(32, np.int64)
_table = ffi.symbol("kernels", _addresses.ctypes.data)


@ffi.task
def _run_member(frame: int, kernel: int, member: int) -> int:
    space = ffi.stack_space(MEMBER_FRAME_WORDS)
    return ffi.call(kernel, ffi.member_frame(frame, member, space))


@ffi.handler
def _dispatch(frame: int) -> int:
    if ffi.answered_metadata_query(frame):
        return 0
    number = ffi.argument(frame, ffi.argument_count(frame) - 1, np.int32, 0, 1)[0]
    kernel, members = ffi.words(_table(), number + 1)[number], ffi.member_count(frame)
    thread_pool.run(_run_member(), frame, kernel, members)
    return 0


def xla_kernel(function: Callable[[int], int]) -> Callable[..., Any]:
    """Compile a function of a call frame, and give `call(result_shapes, *arguments, **options)`."""
    number = len(_kernels)
    _kernels.append(c_function(function))
    _addresses[number] = _kernels[number].address

    def call(results: Any, *arguments: Any, **options: Any) -> Any:
        run = jax.ffi.ffi_call(_dispatch, results, vmap_method="expand_dims", **options)
        return run(*arguments, np.int32(number))

    return call


def in_place(kernel: Callable[..., Any], fixed: Sequence[Any], updated: Sequence[Any]) -> Any:
    """Call a kernel whose results are its last arguments, which it overwrites."""
    aliases = {len(fixed) + index: index for index in range(len(updated))}
    shapes = tuple(jax.ShapeDtypeStruct(own.shape, own.dtype) for own in updated)
    return tuple(kernel(shapes, *fixed, *updated, input_output_aliases=aliases))
