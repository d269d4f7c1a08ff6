"""The bridge from XLA's foreign function interface to Numba.

Everything that depends on the layout of the structs in jaxlib's `xla/ffi/api/c_api.h` is here.
Positions are in 8-byte words.
"""

import mmap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from jaxboost.native.compiler import c_function, helper
from jaxboost.native.simd import instruction, prefetch

_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT, _FRAME_ARGUMENTS, _FRAME_RESULTS = 1, 2, 3, 9, 14
_FRAME_WORDS, _BUFFER_WORDS = 16, 6
_COUNT_BEFORE_LIST = 2  # a list of buffers has its length this many words earlier
_BUFFER_TYPE, _BUFFER_DATA, _BUFFER_RANK, _BUFFER_DIMS = 2, 3, 4, 5
_PRED, _U8, _C64 = 1, 6, 15  # the types in use that are not four bytes wide
_EXTENSION_TYPE, _EXTENSION_METADATA, _ASKS_FOR_METADATA = 1, 3, 1
_METADATA_VERSION, _METADATA_TRAITS = 3, 4
_API_DESTROY_ERROR, _API_SCHEDULE = 8, 17
_VERSION = 0 | 3 << 32  # major in the low half, minor in the high half

_HUGE_PAGE = 1 << 21
_MAX_BUFFERS = 48
MEMBER_FRAME_WORDS = _FRAME_WORDS + _MAX_BUFFERS * (1 + _BUFFER_WORDS)

_WORD = ir.IntType(64)


def word_pointer(builder: Any, address: Any, index: Any) -> Any:
    index = _WORD(index) if isinstance(index, int) else index
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [index])


def _array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    element = context.get_data_type(kind.dtype)
    item_size = _WORD(context.get_abi_sizeof(element))
    strides = [item_size]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, element.as_pointer())
    populate_array(array, data, shape, strides, item_size, meminfo=None)
    return array._getvalue()


def _buffer_reader(frame_word: int) -> Any:
    def array_type(frame: Any, index: Any, dtype: Any, rank: Any, *last: Any) -> Any:
        return types.Array(dtype.instance_type, rank.literal_value + len(last), "C")

    @instruction(array_type)
    def buffer(context: Any, builder: Any, signature: Any, *values: Any) -> Any:
        def read(address: Any, position: Any) -> Any:
            return builder.load(word_pointer(builder, address, position))

        frame, index, _, _, *last = values
        described = read(read(frame, frame_word), index)
        dims = read(described, _BUFFER_DIMS)
        shape = [read(dims, axis) for axis in range(signature.args[3].literal_value)] + last
        return _array(context, builder, signature.return_type, read(described, _BUFFER_DATA), shape)

    return buffer


# `argument(frame, index, dtype, rank[, last])` views a buffer as an array of its first `rank` axes,
# and one more of length `last`. So two uint32 can be seen as an int64, which JAX cannot hold unless
# x64 is on, and a complex64 as two float32.
argument = _buffer_reader(_FRAME_ARGUMENTS)
result = _buffer_reader(_FRAME_RESULTS)


def _memory_reader(dtype: Any) -> Any:
    @instruction(lambda address, count: dtype[::1])
    def memory(context: Any, builder: Any, signature: Any, address: Any, count: Any) -> Any:
        return _array(context, builder, signature.return_type, address, [count])

    return memory


# `words(address, count)` views memory as an array.
words = _memory_reader(types.int64)
floats = _memory_reader(types.float64)
singles = _memory_reader(types.float32)
integers = _memory_reader(types.int32)
octets = _memory_reader(types.uint8)


@instruction(lambda count: types.int64)
def stack_space(context: Any, builder: Any, signature: Any, count: Any) -> Any:
    """The address of `count` aligned words that last until the calling function returns."""
    space = cgutils.alloca_once(builder, ir.ArrayType(_WORD, signature.args[0].literal_value))
    space.align = 64
    return builder.ptrtoint(space, _WORD)


@instruction(lambda *words: types.int64)
def call(context: Any, builder: Any, signature: Any, address: Any, *values: Any) -> Any:
    """Call the C function at an address with words as arguments."""
    kind = ir.FunctionType(_WORD, [_WORD] * len(values))
    return builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@instruction(lambda array: types.void)
def prefer_huge_pages(context: Any, builder: Any, signature: Any, array: Any) -> None:
    """XLA maps its scratch memory anew for each call, and small pages are slow to fault in."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    whole = context.make_array(signature.args[0])(context, builder, array)
    first, size = builder.ptrtoint(whole.data, _WORD), builder.mul(whole.nitems, whole.itemsize)
    start = builder.and_(builder.add(first, _WORD(_HUGE_PAGE - 1)), _WORD(-_HUGE_PAGE))
    length = builder.sub(builder.and_(builder.add(first, size), _WORD(-_HUGE_PAGE)), start)
    kind = ir.FunctionType(ir.IntType(32), [_WORD, _WORD, ir.IntType(32)])
    with builder.if_then(builder.icmp_signed(">", length, _WORD(0))):
        madvise = cgutils.get_or_insert_function(builder.module, kind, "madvise")
        builder.call(madvise, [start, length, ir.IntType(32)(mmap.MADV_HUGEPAGE)])


def symbol(name: str, address: int) -> Any:
    """A function that gives `address` to compiled code.

    The linker fills it in, so code that was cached by another process gets this one's address.
    """
    name = f"jaxboost_{name}"
    binding.add_symbol(name, address)

    @instruction(lambda: types.int64)
    def address_of(context: Any, builder: Any, signature: Any) -> Any:
        found = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, _WORD, name)
        return builder.ptrtoint(found, _WORD)

    return address_of


_compiled: list[Any] = []  # machine code is freed with its Python object


def task(function: Callable[..., int]) -> Any:
    """Compile a C function. In compiled code, `function()` then gives its address."""
    _compiled.append(c_function(function))
    return symbol(function.__name__, _compiled[-1].address)


def handler(function: Callable[[int], int]) -> str:
    """Compile and register a handler, which takes a call frame and returns 0; give its name."""
    _compiled.append(c_function(function))
    name = f"jaxboost_{function.__name__}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_compiled[-1].ctypes), platform="cpu")
    return name


@helper
def answered_metadata_query(frame: int) -> bool:
    """A handler starts with this, and returns at once if it is true."""
    extension = words(frame, _FRAME_WORDS)[_FRAME_EXTENSION]
    if extension == 0 or np.int32(words(extension, 4)[_EXTENSION_TYPE]) != _ASKS_FOR_METADATA:
        return False
    metadata = words(words(extension, 4)[_EXTENSION_METADATA], 5)
    metadata[_METADATA_VERSION] = _VERSION
    metadata[_METADATA_TRAITS] = 0
    return True


@helper
def argument_count(frame: int) -> int:
    return words(frame, _FRAME_WORDS)[_FRAME_ARGUMENTS - _COUNT_BEFORE_LIST]


@helper
def _described(frame: int, frame_word: int, index: int, word: int) -> int:
    """One word of the description of an argument or a result."""
    return words(words(words(frame, _FRAME_WORDS)[frame_word], index + 1)[index], _BUFFER_WORDS)[
        word
    ]


@helper
def prefetch_buffers(frame: int) -> None:
    """Another core has just described them, and fetching each in turn would add up the waits."""
    for frame_word in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        for index in range(words(frame, _FRAME_WORDS)[frame_word - _COUNT_BEFORE_LIST]):
            for word in (_BUFFER_DIMS, _BUFFER_DATA):
                prefetch(words(_described(frame, frame_word, index, word), 1), 0)


@helper
def _batch_axes(frame: int) -> tuple[int, int]:
    """How many there are, and the address of their lengths. The last argument must be a scalar."""
    arguments, results, first = np.int64(_FRAME_ARGUMENTS), np.int64(_FRAME_RESULTS), np.int64(0)
    rank = _described(frame, arguments, argument_count(frame) - 1, np.int64(_BUFFER_RANK))
    return rank, _described(frame, results, first, np.int64(_BUFFER_DIMS))


@helper
def member_count(frame: int) -> int:
    (rank, lengths), count = _batch_axes(frame), 1
    for axis in range(rank):
        count *= words(lengths, rank)[axis]
    return count


@helper
def _narrow_to_member(buffer: np.ndarray, member: int, rank: int, lengths: int) -> None:
    """An axis of length 1 is shared by all members."""
    dims, kind = words(buffer[_BUFFER_DIMS], buffer[_BUFFER_RANK]), np.int32(buffer[_BUFFER_TYPE])
    stride = 1 if kind in (_PRED, _U8) else 8 if kind == _C64 else 4
    for axis in range(dims.size - 1, -1, -1):
        if axis < rank:
            member, index = divmod(member, words(lengths, rank)[axis])
            buffer[_BUFFER_DATA] += stride * min(index, dims[axis] - 1)
        stride *= dims[axis]
    buffer[_BUFFER_RANK] -= rank
    buffer[_BUFFER_DIMS] += 8 * rank


@helper
def member_frame(frame: int, member: int, space: int) -> int:
    """The call frame as one member of a batch would have had it, built in `space` if need be."""
    rank, lengths = _batch_axes(frame)
    if rank == 0:
        return frame
    own, used = words(space, MEMBER_FRAME_WORDS), _FRAME_WORDS
    for word in range(_FRAME_WORDS):
        own[word] = words(frame, _FRAME_WORDS)[word]
    for frame_word in (_FRAME_ARGUMENTS, _FRAME_RESULTS):
        count, listed = own[frame_word - _COUNT_BEFORE_LIST], used
        own[frame_word], used = space + 8 * listed, used + count
        for index in range(count):
            own[listed + index] = space + 8 * used
            for word in range(_BUFFER_WORDS):
                own[used + word] = _described(frame, frame_word, index, word)
            _narrow_to_member(own[used:], member, rank, lengths)
            used += _BUFFER_WORDS
    return space


@helper
def schedule(frame: int, function: int) -> bool:
    """Ask XLA's thread pool to call a C function some time; say whether it agreed."""
    api = words(words(frame, _FRAME_WORDS)[_FRAME_API], 18)
    address = stack_space(5)
    request = words(address, 5)
    request[0], request[1], request[2] = 40, 0, words(frame, _FRAME_WORDS)[_FRAME_CONTEXT]
    request[3], request[4] = function, 0
    error = call(api[_API_SCHEDULE], address)
    if error != 0:
        request[0], request[2] = 24, error
        call(api[_API_DESTROY_ERROR], address)
    return error == 0
