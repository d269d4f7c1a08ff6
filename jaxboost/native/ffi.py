"""The bridge from XLA's foreign function interface to Numba.

XLA calls a handler with the address of a *call frame*, a C struct that describes the buffers of
its arguments and results. Everything that depends on the layout of the structs in jaxlib's
`xla/ffi/api/c_api.h` is here, and `tests/test_native.py` checks it against that header.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from jaxboost.native.compiler import c_function, helper
from jaxboost.native.simd import instruction, prefetch

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Signature

# The positions of fields, in 8-byte words. Every struct starts with its size in bytes.
_STRUCT_SIZE = 0

# XLA_FFI_CallFrame. Its lists of arguments and results are structs within it.
_FRAME_EXTENSION = 1
_FRAME_API = 2
_FRAME_CONTEXT = 3
_FRAME_ARGUMENTS = 9
_FRAME_RESULTS = 14
_FRAME_WORDS = 16  # enough to hold those
_LIST_WORDS = 5  # a list's struct ends in the pointer to its buffers
_COUNT_BEFORE_LIST = 2  # and has their number this many words earlier

# XLA_FFI_Buffer, and the types in use that are not four bytes wide.
_BUFFER_TYPE = 2
_BUFFER_DATA = 3
_BUFFER_RANK = 4
_BUFFER_DIMS = 5
_BUFFER_WORDS = 6
_PRED = 1
_U8 = 6
_C64 = 15

# XLA_FFI_Metadata_Extension and XLA_FFI_Metadata, through which XLA asks for a handler's version.
_EXTENSION_TYPE = 1
_EXTENSION_METADATA = 3
_ASKS_FOR_METADATA = 1
_METADATA_VERSION = 3
_METADATA_TRAITS = 4
_VERSION = 0 | 3 << 32  # major in the low half, minor in the high half

# XLA_FFI_Api is a table of functions. Each takes a struct whose own fields start at one word.
_API_CREATE_ERROR = 6
_API_DESTROY_ERROR = 8
_API_SCHEDULE = 17
_API_WORDS = 18  # enough to hold those
_REQUEST_EXTENSION = 1
_REQUEST_FIELDS = 2
_FAILED_PRECONDITION = 9

_HUGE_PAGE = 1 << 21
_MAX_BUFFERS = 48
MEMBER_FRAME_WORDS = _FRAME_WORDS + _MAX_BUFFERS * (1 + _BUFFER_WORDS)

_WORD = ir.IntType(64)


def word_pointer(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """Emit a pointer to the word at an index from an address."""
    index = _WORD(index) if isinstance(index, int) else index
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [index])


def _array(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    address: ir.Value,
    shape: list[ir.Value],
) -> ir.Value:
    """Emit a C-contiguous Numba array over memory that it does not own."""
    element = context.get_data_type(array_type.dtype)
    item_size = _WORD(context.get_abi_sizeof(element))
    strides = [item_size]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type)(context, builder)
    data = builder.inttoptr(address, element.as_pointer())
    populate_array(array, data, shape, strides, item_size, meminfo=None)
    return array._getvalue()


def _buffer_reader(frame_word: int) -> Any:
    """Define the instruction that views a buffer from one of a frame's two lists."""

    def array_type(frame: Any, index: Any, dtype: Any, rank: Any, *last: Any) -> Any:
        return types.Array(dtype.instance_type, rank.literal_value + len(last), "C")

    @instruction(array_type)
    def buffer(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, *values: ir.Value
    ) -> ir.Value:
        def read(address: ir.Value, position: ir.Value | int) -> ir.Value:
            return builder.load(word_pointer(builder, address, position))

        frame, index, _, _, *last = values
        description = read(read(frame, frame_word), index)
        dims = read(description, _BUFFER_DIMS)
        shape = [read(dims, axis) for axis in range(signature.args[3].literal_value)] + last
        return _array(
            context, builder, signature.return_type, read(description, _BUFFER_DATA), shape
        )

    return buffer


# `argument(frame, index, dtype, rank[, last])` views a buffer as an array of its first `rank` axes,
# and one more of length `last`. So two uint32 can be seen as an int64, which JAX cannot hold unless
# x64 is on, and a complex64 as two float32.
argument = _buffer_reader(_FRAME_ARGUMENTS)
result = _buffer_reader(_FRAME_RESULTS)


def _memory_reader(dtype: Any) -> Any:
    """Define the instruction that views memory as an array of one type."""

    @instruction(lambda address, count: dtype[::1])
    def memory(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        address: ir.Value,
        count: ir.Value,
    ) -> ir.Value:
        return _array(context, builder, signature.return_type, address, [count])

    return memory


# `words(address, count)` views memory as an array.
words = _memory_reader(types.int64)
floats = _memory_reader(types.float64)
singles = _memory_reader(types.float32)
integers = _memory_reader(types.int32)
octets = _memory_reader(types.uint8)


@instruction(lambda count: types.int64)
def stack_space(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, count: ir.Value
) -> ir.Value:
    """Give the address of `count` aligned words that last until the caller returns."""
    space = cgutils.alloca_once(builder, ir.ArrayType(_WORD, signature.args[0].literal_value))
    space.align = 64
    return builder.ptrtoint(space, _WORD)


@instruction(lambda *words: types.int64)
def call(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    address: ir.Value,
    *values: ir.Value,
) -> ir.Value:
    """Call the C function at an address with words as arguments."""
    function_type = ir.FunctionType(_WORD, [_WORD] * len(values))
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)


@instruction(lambda array: types.void)
def prefer_huge_pages(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, array: ir.Value
) -> None:
    """Ask Linux to back an array with huge pages.

    XLA maps its scratch memory anew for each call, and small pages are slow to fault in.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    whole = context.make_array(signature.args[0])(context, builder, array)
    first = builder.ptrtoint(whole.data, _WORD)
    size = builder.mul(whole.nitems, whole.itemsize)
    start = builder.and_(builder.add(first, _WORD(_HUGE_PAGE - 1)), _WORD(-_HUGE_PAGE))
    length = builder.sub(builder.and_(builder.add(first, size), _WORD(-_HUGE_PAGE)), start)
    function_type = ir.FunctionType(ir.IntType(32), [_WORD, _WORD, ir.IntType(32)])
    with builder.if_then(builder.icmp_signed(">", length, _WORD(0))):
        madvise = cgutils.get_or_insert_function(builder.module, function_type, "madvise")
        builder.call(madvise, [start, length, ir.IntType(32)(mmap.MADV_HUGEPAGE)])


def symbol(name: str, address: int) -> Any:
    """Make a function that gives `address` to compiled code. Names must be distinct.

    The linker fills it in, so code that was cached by another process gets this one's address.
    """
    name = f"jaxboost_{name}"
    binding.add_symbol(name, address)

    @instruction(lambda: types.int64)
    def address_of(context: BaseContext, builder: ir.IRBuilder, signature: Signature) -> ir.Value:
        module = builder.module
        variable = module.globals.get(name) or ir.GlobalVariable(module, _WORD, name)
        return builder.ptrtoint(variable, _WORD)

    return address_of


_kept_alive: list[Any] = []  # machine code and C strings are freed with their Python objects


def text(name: str, message: str) -> Any:
    """Make a C string. In compiled code, calling the result gives its address."""
    _kept_alive.append(ctypes.create_string_buffer(message.encode()))
    return symbol(name, ctypes.addressof(_kept_alive[-1]))


def task(function: Callable[..., int]) -> Any:
    """Compile a C function. In compiled code, `function()` then gives its address."""
    _kept_alive.append(c_function(function))
    return symbol(function.__name__, _kept_alive[-1].address)


def handler(function: Callable[[int], int]) -> str:
    """Compile and register a handler, which takes a call frame and returns 0; give its name."""
    _kept_alive.append(c_function(function))
    name = f"jaxboost_{function.__name__}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_kept_alive[-1].ctypes), platform="cpu")
    return name


@helper
def answered_metadata_query(frame: int) -> bool:
    """If XLA is only asking for the handler's version, answer it and return True."""
    extension = words(frame, _FRAME_WORDS)[_FRAME_EXTENSION]
    if extension == 0 or np.int32(words(extension, 4)[_EXTENSION_TYPE]) != _ASKS_FOR_METADATA:
        return False
    metadata = words(words(extension, 4)[_EXTENSION_METADATA], 5)
    metadata[_METADATA_VERSION] = _VERSION
    metadata[_METADATA_TRAITS] = 0
    return True


@helper
def argument_count(frame: int) -> int:
    """How many arguments the call has."""
    return words(frame, _FRAME_WORDS)[_FRAME_ARGUMENTS - _COUNT_BEFORE_LIST]


@helper
def _buffer_field(frame: int, frame_word: int, index: int, field: int) -> int:
    """Read one word of the description of an argument or a result."""
    buffers = words(frame, _FRAME_WORDS)[frame_word]
    description = words(buffers, index + 1)[index]
    return words(description, _BUFFER_WORDS)[field]


@helper
def has_expected_layout(frame: int) -> bool:
    """Whether the structs of a call frame state sizes that agree with the positions above.

    A struct may have grown at its end, unless it lies within the frame and would move the rest.
    """
    fields = words(frame, _FRAME_WORDS)
    return (
        fields[_STRUCT_SIZE] >= 8 * _FRAME_WORDS
        and fields[_FRAME_ARGUMENTS + 1 - _LIST_WORDS] == 8 * _LIST_WORDS
        and fields[_FRAME_RESULTS + 1 - _LIST_WORDS] == 8 * _LIST_WORDS
        and words(fields[_FRAME_API], 1)[_STRUCT_SIZE] >= 8 * _API_WORDS
        and words(words(fields[_FRAME_ARGUMENTS], 1)[0], 1)[_STRUCT_SIZE] >= 8 * _BUFFER_WORDS
    )


@helper
def prefetch_buffers(frame: int) -> None:
    """Start fetching the shapes and the first data of all of a frame's buffers.

    Another core has just written them, and fetching each in turn would add up the waits.
    """
    for frame_word in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        for index in range(words(frame, _FRAME_WORDS)[frame_word - _COUNT_BEFORE_LIST]):
            for word in (_BUFFER_DIMS, _BUFFER_DATA):
                prefetch(words(_buffer_field(frame, frame_word, index, word), 1), 0)


@helper
def _batch_axes(frame: int) -> tuple[int, int]:
    """Give the number of axes that `vmap` has added, and the address of their lengths.

    The last argument must be a scalar, so that all its axes are those.
    """
    # Plain integers would each have Numba compile `_buffer_field` again, for that very value.
    last = argument_count(frame) - 1
    rank = _buffer_field(frame, np.int64(_FRAME_ARGUMENTS), last, np.int64(_BUFFER_RANK))
    dims = _buffer_field(frame, np.int64(_FRAME_RESULTS), np.int64(0), np.int64(_BUFFER_DIMS))
    return rank, dims


@helper
def member_count(frame: int) -> int:
    """How many members the batch has; 1 outside `vmap`."""
    rank, lengths = _batch_axes(frame)
    count = 1
    for axis in range(rank):
        count *= words(lengths, rank)[axis]
    return count


@helper
def _narrow_to_member(buffer: np.ndarray, member: int, rank: int, lengths: int) -> None:
    """Make a buffer's description that of one member. All share an axis of length 1."""
    dims = words(buffer[_BUFFER_DIMS], buffer[_BUFFER_RANK])
    dtype = np.int32(buffer[_BUFFER_TYPE])
    stride = 1 if dtype in (_PRED, _U8) else 8 if dtype == _C64 else 4
    for axis in range(dims.size - 1, -1, -1):
        if axis < rank:
            member, index = divmod(member, words(lengths, rank)[axis])
            buffer[_BUFFER_DATA] += stride * min(index, dims[axis] - 1)
        stride *= dims[axis]
    buffer[_BUFFER_RANK] -= rank
    buffer[_BUFFER_DIMS] += 8 * rank


@helper
def member_frame(frame: int, member: int, space: int) -> int:
    """Give the call frame as one member of a batch would have had it, built in `space`."""
    rank, lengths = _batch_axes(frame)
    if rank == 0:
        return frame
    copy = words(space, MEMBER_FRAME_WORDS)
    for word in range(_FRAME_WORDS):
        copy[word] = words(frame, _FRAME_WORDS)[word]
    # After the frame come, for arguments and then results, a list of pointers and the descriptions.
    n_used = _FRAME_WORDS
    for frame_word in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        count = copy[frame_word - _COUNT_BEFORE_LIST]
        list_start = n_used
        copy[frame_word] = space + 8 * list_start
        n_used += count
        for index in range(count):
            copy[list_start + index] = space + 8 * n_used
            for word in range(_BUFFER_WORDS):
                copy[n_used + word] = _buffer_field(frame, frame_word, index, word)
            _narrow_to_member(copy[n_used:], member, rank, lengths)
            n_used += _BUFFER_WORDS
    return space


@helper
def _call_api(frame: int, function: int, fields: tuple[int, ...]) -> int:
    """Call a function of XLA's table, with a struct of up to three fields."""
    address = stack_space(8)
    request = words(address, 8)
    request[_STRUCT_SIZE] = 8 * (_REQUEST_FIELDS + len(fields))
    request[_REQUEST_EXTENSION] = 0
    for index, field in enumerate(fields):
        request[_REQUEST_FIELDS + index] = field
    api = words(words(frame, _FRAME_WORDS)[_FRAME_API], _API_WORDS)
    return call(api[function], address)


@helper
def error(frame: int, message: int) -> int:
    """Make an error from a C string. If a handler returns it, JAX raises it."""
    return _call_api(frame, _API_CREATE_ERROR, (message, np.int64(_FAILED_PRECONDITION)))


@helper
def schedule(frame: int, function: int) -> bool:
    """Ask XLA's thread pool to call a C function some time; say whether it agreed."""
    context = words(frame, _FRAME_WORDS)[_FRAME_CONTEXT]
    refusal = _call_api(frame, _API_SCHEDULE, (context, function, np.int64(0)))
    if refusal != 0:
        _call_api(frame, _API_DESTROY_ERROR, (refusal,))
    return refusal == 0
