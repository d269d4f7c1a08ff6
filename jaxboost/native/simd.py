"""Short vectors as a Numba type.

LLVM maps them to whatever vector instructions the processor has. Arithmetic and comparisons work
lane by lane, and a scalar on the right is broadcast. Arrays must be C-contiguous, and are indexed
by the position of the first lane: an integer, or a tuple with one integer per axis.

Each `instruction` below is written as the code that emits it, but is called with the arguments of
the lambda above it: `load(array, index, 8)`. A count of lanes must be a constant.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Signature

Vector = Any  # annotates a value of a `Lanes` type, which exists only in compiled code

_I32 = ir.IntType(32)
_REGISTER_BITS = 512
_MOST_SELECTED_BITS = 256  # a smaller table is quicker to select from than to index


class Lanes(types.Type):
    """The type of `count` numbers held in registers."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype = dtype
        self.count = count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def instruction(result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(context, builder, signature, *values)` callable, inline, from compiled code.

    `result_type` maps the types of the arguments to the type of the result.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *arguments: Any) -> Any:
            def generate(
                context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: ir.Value
            ) -> ir.Value:
                inner = signature.return_type(*arguments)
                result = emit(context, builder, inner, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if result is None else result

            return result_type(*arguments)(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return define


def _shuffle(
    builder: ir.IRBuilder, first: ir.Value, picks: Sequence[int], second: ir.Value = None
) -> ir.Value:
    """Emit the lanes at constant positions of one vector, or of two end to end."""
    mask = ir.Constant(ir.VectorType(_I32, len(picks)), list(picks))
    return builder.shuffle_vector(first, second or ir.Constant(first.type, None), mask)


def _as_lanes(
    context: BaseContext,
    builder: ir.IRBuilder,
    value: ir.Value,
    value_type: types.Type,
    lanes: Lanes,
) -> ir.Value:
    """Emit a scalar in every lane; a vector is left as it is."""
    if isinstance(value_type, Lanes):
        return value
    scalar = context.cast(builder, value, value_type, lanes.dtype)
    empty = ir.Constant(context.get_value_type(lanes), None)
    return _shuffle(builder, builder.insert_element(empty, scalar, _I32(0)), [0] * lanes.count)


def _pointer(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    array: ir.Value,
    index: ir.Value,
) -> ir.Value:
    """Emit the address of an array's item. They are the instruction's first two arguments."""
    array_type, index_type = signature.args[:2]
    if isinstance(index_type, types.BaseTuple):
        indices = zip(cgutils.unpack_tuple(builder, index), index_type, strict=True)
    else:
        indices = zip([index], [index_type], strict=True)
    return cgutils.get_item_pointer(
        context,
        builder,
        array_type,
        context.make_array(array_type)(context, builder, array),
        [context.cast(builder, value, value_type, types.intp) for value, value_type in indices],
    )


def _check_bounds(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    first: ir.Value,
    count: int,
) -> None:
    """If `NUMBA_BOUNDSCHECK` is set, raise unless `count` items from a pointer are in the array."""
    if config.BOUNDSCHECK:
        whole = context.make_array(array_type)(context, builder, array)
        start = builder.ptrtoint(first, cgutils.intp_t)
        base = builder.ptrtoint(whole.data, cgutils.intp_t)
        index = builder.sdiv(builder.sub(start, base), whole.itemsize)
        for place in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, place, whole.nitems)


@instruction(lambda array, index, count: Lanes(array.dtype, count.literal_value))
def load(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    array: ir.Value,
    index: ir.Value,
    count: ir.Value,
) -> ir.Value:
    """Read `count` consecutive items."""
    pointer = _pointer(context, builder, signature, array, index)
    vector = context.get_value_type(signature.return_type)
    _check_bounds(context, builder, signature.args[0], array, pointer, vector.count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


@instruction(lambda array, index, lanes: types.void)
def store(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    array: ir.Value,
    index: ir.Value,
    lanes: ir.Value,
) -> None:
    """Write the lanes to consecutive items."""
    pointer = _pointer(context, builder, signature, array, index)
    _check_bounds(context, builder, signature.args[0], array, pointer, lanes.type.count)
    builder.store(lanes, builder.bitcast(pointer, lanes.type.as_pointer()), align=1)


@instruction(lambda array, index: types.void)
def prefetch(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    array: ir.Value,
    index: ir.Value,
) -> None:
    """Start fetching an item into the cache. Any address is harmless."""
    address = builder.bitcast(
        _pointer(context, builder, signature, array, index), cgutils.voidptr_t
    )
    function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])


@instruction(lambda value, count: Lanes(types.unliteral(value), count.literal_value))
def splat(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    value: ir.Value,
    count: ir.Value,
) -> ir.Value:
    """Repeat a scalar in `count` lanes."""
    return _as_lanes(context, builder, value, signature.args[0], signature.return_type)


@instruction(lambda lanes, dtype: Lanes(dtype.instance_type, lanes.count))
def cast(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    lanes: ir.Value,
    dtype: ir.Value,
) -> ir.Value:
    """Convert as C does. Integers are signed when they meet floats, and else unsigned."""
    source = signature.args[0].dtype
    target = signature.return_type.dtype
    narrower = target.bitwidth < getattr(source, "bitwidth", 1)
    convert = {
        (True, True): builder.fptrunc if narrower else builder.fpext,
        (True, False): builder.fptosi,
        (False, True): builder.sitofp,
        (False, False): builder.trunc if narrower else builder.zext,
    }[isinstance(source, types.Float), isinstance(target, types.Float)]
    return convert(lanes, context.get_value_type(signature.return_type))


@instruction(lambda mask, chosen, other: other if isinstance(other, Lanes) else chosen)
def where(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    mask: ir.Value,
    *values: ir.Value,
) -> ir.Value:
    """Choose by a mask, lane by lane. One of the two choices may be a scalar."""
    chosen, other = (
        _as_lanes(context, builder, value, value_type, signature.return_type)
        for value, value_type in zip(values, signature.args[1:], strict=True)
    )
    return builder.select(mask, chosen, other)


def define_where(function: Callable[..., Any]) -> None:
    """Make a plain function of three arguments mean `where` in compiled code."""

    def of_lanes(mask: Vector, chosen: Vector, other: Vector) -> Vector:
        return where(mask, chosen, other)

    def choose(mask: Vector, chosen: Vector, other: Vector) -> object:
        return of_lanes if isinstance(mask, Lanes) else None

    overload(function, jit_options={"forceinline": True, "_nrt": False})(choose)


@instruction(
    lambda lanes, dtype: Lanes(
        dtype.instance_type, lanes.count * lanes.dtype.bitwidth // dtype.instance_type.bitwidth
    )
)
def reinterpret(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    lanes: ir.Value,
    dtype: ir.Value,
) -> ir.Value:
    """View the same bits as lanes of another type."""
    return builder.bitcast(lanes, context.get_value_type(signature.return_type))


@instruction(lambda lanes, first: Lanes(lanes.dtype, lanes.count // 2))
def every_other(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    lanes: ir.Value,
    first: ir.Value,
) -> ir.Value:
    """Take `lanes[first::2]`."""
    return _shuffle(builder, lanes, range(signature.args[1].literal_value, lanes.type.count, 2))


@instruction(lambda lanes, count: Lanes(lanes.dtype, lanes.count * count.literal_value))
def tile(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    lanes: ir.Value,
    count: ir.Value,
) -> ir.Value:
    """Repeat all the lanes `count` times."""
    return _shuffle(builder, lanes, [*range(lanes.type.count)] * signature.args[1].literal_value)


@instruction(lambda lanes: lanes.dtype)
def last(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, lanes: ir.Value
) -> ir.Value:
    """Take the last lane, as a scalar."""
    return builder.extract_element(lanes, _I32(lanes.type.count - 1))


def _scan(
    builder: ir.IRBuilder,
    lanes: ir.Value,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    fill: ir.Value,
) -> ir.Value:
    """Emit a prefix scan in log2(lanes) steps. `fill` is shifted in from the left."""
    count = lanes.type.count
    shift = 1
    while shift < count:
        lanes = combine(
            lanes, _shuffle(builder, fill, range(count - shift, 2 * count - shift), lanes)
        )
        shift *= 2
    return lanes


@instruction(lambda lanes: lanes)
def running_sum(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, lanes: ir.Value
) -> ir.Value:
    """Give each lane the sum of itself and the lanes before it."""
    add = builder.fadd if isinstance(signature.return_type.dtype, types.Float) else builder.add
    return _scan(builder, lanes, add, ir.Constant(lanes.type, None))


@instruction(lambda lanes: lanes)
def running_max(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, lanes: ir.Value
) -> ir.Value:
    """Give each lane the greatest of itself and the lanes before it."""

    def larger(a: ir.Value, b: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return _scan(builder, lanes, larger, lanes)


@instruction(lambda mask: types.int64)
def count_true(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, mask: ir.Value
) -> ir.Value:
    """Count the lanes of a mask that are set."""
    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.zext(builder.ctpop(bits), ir.IntType(64))


@instruction(lambda mask, lanes: lanes)
def compress(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    mask: ir.Value,
    lanes: ir.Value,
) -> ir.Value:
    """Move the chosen integer lanes to the front, in order. The rest are undefined."""
    name = f"llvm.experimental.vector.compress.v{lanes.type.count}{lanes.type.element}"
    function_type = ir.FunctionType(lanes.type, [lanes.type, mask.type, lanes.type])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [lanes, mask, ir.Constant(lanes.type, ir.Undefined)])


@instruction(lambda lanes: lanes)
def reverse(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, lanes: ir.Value
) -> ir.Value:
    """Take `lanes[::-1]`."""
    return _shuffle(builder, lanes, range(lanes.type.count)[::-1])


@instruction(lambda table, indices, start, count: Lanes(table.dtype, count.literal_value))
def gather(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, *values: ir.Value
) -> ir.Value:
    """`table[indices[start : start + count]]`, for one-dimensional arrays and unsigned indices."""
    table, indices = (
        context.make_array(array_type)(context, builder, array).data
        for array_type, array in zip(signature.args[:2], values[:2], strict=True)
    )
    start = values[2]
    lanes = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
    for lane in range(lanes.type.count):
        index = builder.load(builder.gep(indices, [builder.add(start, start.type(lane))]))
        pointer = builder.gep(table, [builder.zext(index, ir.IntType(64))])
        _check_bounds(context, builder, signature.args[0], values[0], pointer, 1)
        lanes = builder.insert_element(lanes, builder.load(pointer), _I32(lane))
    return lanes


def _joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """Emit some vectors end to end. Their number is a power of two."""
    while len(parts) > 1:
        picks = range(2 * parts[0].type.count)
        parts = [
            _shuffle(builder, a, picks, b) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _by_bits(
    builder: ir.IRBuilder, options: list[ir.Value], indices: ir.Value, bit: int
) -> ir.Value:
    """Emit, for each lane, the option that its index names, from that bit up."""
    while len(options) > 1:
        is_set = builder.icmp_unsigned(
            "!=", builder.and_(indices, indices.type(bit)), indices.type(0)
        )
        options = [
            builder.select(is_set, b, a) for a, b in zip(options[::2], options[1::2], strict=True)
        ]
        bit *= 2
    return options[0]


def _has_wide_permutes(context: BaseContext) -> bool:
    """Whether the processor that Numba compiles for has AVX-512's permutes of bytes."""
    _, _, features = context.codegen().magic_tuple()
    return "+avx512vbmi" in features.split(",")


def _permuted(builder: ir.IRBuilder, table: ir.Value, indices: ir.Value) -> ir.Value:
    """Emit `table[indices]` with AVX-512, which indexes two registers in one instruction."""
    size = table.type.count
    count = _REGISTER_BITS // table.type.element.width
    register = ir.VectorType(table.type.element, count)
    suffix = {64: "qi", 16: "d", 8: "q"}[count]
    function_type = ir.FunctionType(register, [register] * 3)
    permute = cgutils.get_or_insert_function(
        builder.module, function_type, f"llvm.x86.avx512.vpermi2var.{suffix}.512"
    )
    parts = [
        _shuffle(builder, table, [(first + at) % size for at in range(count)])
        for first in range(0, max(size, 2 * count), count)
    ]
    results = []
    n_lanes = indices.type.count
    for first in range(0, n_lanes, count):
        some_indices = _shuffle(builder, indices, [(first + at) % n_lanes for at in range(count)])
        options = [
            builder.call(permute, [a, some_indices, b])
            for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
        results.append(_by_bits(builder, options, some_indices, 2 * count))
    return _shuffle(builder, _joined(builder, results), range(n_lanes))


@instruction(lambda table, start, size, indices: Lanes(table.dtype, indices.count))
def pick(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, *values: ir.Value
) -> ir.Value:
    """`table[start + indices]`, for indices below `size`, a power of two."""
    table, start, _, indices = values
    size = signature.args[2].literal_value
    pointer = _pointer(context, builder, signature, table, start)
    lanes = signature.return_type
    _check_bounds(context, builder, signature.args[0], table, pointer, size)
    item = ir.IntType(lanes.dtype.bitwidth)
    result = context.get_value_type(lanes)
    pointer = builder.bitcast(pointer, item.as_pointer())
    whole = ir.VectorType(item, lanes.count)
    indices = builder.zext(indices, whole)
    if _has_wide_permutes(context):
        entries = builder.load(
            builder.bitcast(pointer, ir.VectorType(item, size).as_pointer()), align=1
        )
        return builder.bitcast(_permuted(builder, entries, indices), result)
    picked = ir.Constant(whole, ir.Undefined)
    if size * item.width <= _MOST_SELECTED_BITS:
        entries = (builder.load(builder.gep(pointer, [_I32(at)])) for at in range(size))
        options = [
            _shuffle(builder, builder.insert_element(picked, entry, _I32(0)), [0] * lanes.count)
            for entry in entries
        ]
        return builder.bitcast(_by_bits(builder, options, indices, 1), result)
    for lane in map(_I32, range(lanes.count)):
        entry = builder.load(builder.gep(pointer, [builder.extract_element(indices, lane)]))
        picked = builder.insert_element(picked, entry, lane)
    return builder.bitcast(picked, result)


def _define_operator(function: Any, emit: Callable[..., Any], *, compares: bool) -> None:
    """Define a binary operator for lanes on its left, and lanes or a scalar on its right."""

    @type_callable(function)
    def result_type(context: object) -> object:
        def typer(left: types.Type, right: types.Type) -> Lanes | None:
            if not isinstance(left, Lanes):
                return None
            return Lanes(types.boolean, left.count) if compares else left

        return typer

    @lower_builtin(function, Lanes, types.Any)
    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: ir.Value
    ) -> ir.Value:
        right = _as_lanes(context, builder, values[1], signature.args[1], signature.args[0])
        return emit(builder, signature.args[0].dtype, values[0], right)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: ir.IRBuilder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, "f" + name if isinstance(dtype, types.Float) else name)(left, right)

    return emit


def _shift_right(
    builder: ir.IRBuilder, dtype: types.Type, left: ir.Value, right: ir.Value
) -> ir.Value:
    return builder.ashr(left, right) if dtype.signed else builder.lshr(left, right)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: ir.IRBuilder, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(dtype, types.Float):
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return compare(symbol, left, right)

    return emit


@type_callable(operator.neg)
def _negated_type(context: object) -> object:
    return lambda lanes: lanes if isinstance(lanes, Lanes) else None


@lower_builtin(operator.neg, Lanes)
def _negated(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: ir.Value
) -> ir.Value:
    return builder.fneg(values[0])


for _name in ("add", "sub", "mul", "and_"):
    _define_operator(getattr(operator, _name), _arithmetic(_name), compares=False)
_define_operator(operator.rshift, _shift_right, compares=False)
_define_operator(operator.truediv, _arithmetic("div"), compares=False)
for _name, _symbol in {
    "eq": "==",
    "ne": "!=",
    "gt": ">",
    "ge": ">=",
    "lt": "<",
    "le": "<=",
}.items():
    _define_operator(getattr(operator, _name), _comparison(_symbol), compares=True)
