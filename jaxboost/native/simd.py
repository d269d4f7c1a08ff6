"""Short vectors as a Numba type.

LLVM maps them to whatever vector instructions the processor has. Arithmetic and comparisons work
lane by lane, and a scalar on the right is broadcast. Arrays must be C-contiguous, and are indexed
by the position of the first lane: an integer, or a tuple with one integer per axis.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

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

_I32 = ir.IntType(32)
_REGISTER_BITS = 512
_MOST_SELECTED_BITS = 256  # a smaller table is quicker to select from than to index


class Lanes(types.Type):
    """The type of `count` numbers held in registers."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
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
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                inner = signature.return_type(*arguments)
                result = emit(context, builder, inner, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if result is None else result

            return result_type(*arguments)(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return define


def _shuffle(builder: Any, first: Any, picks: Sequence[int], second: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(_I32, len(picks)), list(picks))
    return builder.shuffle_vector(first, second or ir.Constant(first.type, None), mask)


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    scalar = context.cast(builder, value, given, lanes.dtype)
    empty = ir.Constant(context.get_value_type(lanes), None)
    return _shuffle(builder, builder.insert_element(empty, scalar, _I32(0)), [0] * lanes.count)


def _pointer(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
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
        [context.cast(builder, value, given, types.intp) for value, given in indices],
    )


def _check_bounds(
    context: Any, builder: Any, kind: Any, array: Any, first: Any, count: int
) -> None:
    """If `NUMBA_BOUNDSCHECK` is set, raise unless `count` items from a pointer are in the array."""
    if config.BOUNDSCHECK:
        whole = context.make_array(kind)(context, builder, array)
        start, base = (builder.ptrtoint(own, cgutils.intp_t) for own in (first, whole.data))
        index = builder.sdiv(builder.sub(start, base), whole.itemsize)
        for place in (index, builder.add(index, index.type(count - 1))):
            cgutils.do_boundscheck(context, builder, place, whole.nitems)


@instruction(lambda array, index, count: Lanes(array.dtype, count.literal_value))
def load(context: Any, builder: Any, signature: Any, array: Any, index: Any, count: Any) -> Any:
    pointer = _pointer(context, builder, signature, array, index)
    vector = context.get_value_type(signature.return_type)
    _check_bounds(context, builder, signature.args[0], array, pointer, vector.count)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


@instruction(lambda array, index, lanes: types.void)
def store(context: Any, builder: Any, signature: Any, array: Any, index: Any, lanes: Any) -> None:
    pointer = _pointer(context, builder, signature, array, index)
    _check_bounds(context, builder, signature.args[0], array, pointer, lanes.type.count)
    builder.store(lanes, builder.bitcast(pointer, lanes.type.as_pointer()), align=1)


@instruction(lambda array, index: types.void)
def prefetch(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> None:
    address = builder.bitcast(
        _pointer(context, builder, signature, array, index), cgutils.voidptr_t
    )
    kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _I32(0), _I32(3), _I32(1)])


@instruction(lambda value, count: Lanes(types.unliteral(value), count.literal_value))
def splat(context: Any, builder: Any, signature: Any, value: Any, count: Any) -> Any:
    return _as_lanes(context, builder, value, signature.args[0], signature.return_type)


@instruction(lambda lanes, dtype: Lanes(dtype.instance_type, lanes.count))
def cast(context: Any, builder: Any, signature: Any, lanes: Any, dtype: Any) -> Any:
    """Convert as C does. Integers are signed when they meet floats, and else unsigned."""
    source, target = signature.args[0].dtype, signature.return_type.dtype
    narrower = target.bitwidth < getattr(source, "bitwidth", 1)
    convert = {
        (True, True): builder.fptrunc if narrower else builder.fpext,
        (True, False): builder.fptosi,
        (False, True): builder.sitofp,
        (False, False): builder.trunc if narrower else builder.zext,
    }[isinstance(source, types.Float), isinstance(target, types.Float)]
    return convert(lanes, context.get_value_type(signature.return_type))


@instruction(lambda mask, chosen, other: other if isinstance(other, Lanes) else chosen)
def where(context: Any, builder: Any, signature: Any, mask: Any, *values: Any) -> Any:
    chosen, other = (
        _as_lanes(context, builder, value, given, signature.return_type)
        for value, given in zip(values, signature.args[1:], strict=True)
    )
    return builder.select(mask, chosen, other)


def define_where(function: Callable[..., Any]) -> None:
    """Make another library's `where` mean this one, for lanes in compiled code."""

    def of_lanes(mask: Any, chosen: Any, other: Any) -> Any:
        return where(mask, chosen, other)

    def choose(mask: Any, chosen: Any, other: Any) -> Any:
        return of_lanes if isinstance(mask, Lanes) else None

    overload(function, jit_options={"forceinline": True, "_nrt": False})(choose)


@instruction(
    lambda lanes, dtype: Lanes(
        dtype.instance_type, lanes.count * lanes.dtype.bitwidth // dtype.instance_type.bitwidth
    )
)
def reinterpret(context: Any, builder: Any, signature: Any, lanes: Any, dtype: Any) -> Any:
    return builder.bitcast(lanes, context.get_value_type(signature.return_type))


@instruction(lambda lanes, first: Lanes(lanes.dtype, lanes.count // 2))
def every_other(context: Any, builder: Any, signature: Any, lanes: Any, first: Any) -> Any:
    return _shuffle(builder, lanes, range(signature.args[1].literal_value, lanes.type.count, 2))


@instruction(lambda lanes, count: Lanes(lanes.dtype, lanes.count * count.literal_value))
def tile(context: Any, builder: Any, signature: Any, lanes: Any, count: Any) -> Any:
    return _shuffle(builder, lanes, [*range(lanes.type.count)] * signature.args[1].literal_value)


@instruction(lambda lanes: lanes.dtype)
def last(context: Any, builder: Any, signature: Any, lanes: Any) -> Any:
    return builder.extract_element(lanes, _I32(lanes.type.count - 1))


def _scan(builder: Any, lanes: Any, combine: Callable[[Any, Any], Any], fill: Any) -> Any:
    count, shift = lanes.type.count, 1
    while shift < count:
        lanes = combine(
            lanes, _shuffle(builder, fill, range(count - shift, 2 * count - shift), lanes)
        )
        shift *= 2
    return lanes


@instruction(lambda lanes: lanes)
def running_sum(context: Any, builder: Any, signature: Any, lanes: Any) -> Any:
    add = builder.fadd if isinstance(signature.return_type.dtype, types.Float) else builder.add
    return _scan(builder, lanes, add, ir.Constant(lanes.type, None))


@instruction(lambda lanes: lanes)
def running_max(context: Any, builder: Any, signature: Any, lanes: Any) -> Any:
    def larger(a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return _scan(builder, lanes, larger, lanes)


@instruction(lambda mask: types.int64)
def count_true(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.zext(builder.ctpop(bits), ir.IntType(64))


@instruction(lambda mask, lanes: lanes)
def compress(context: Any, builder: Any, signature: Any, mask: Any, lanes: Any) -> Any:
    """Move the chosen integer lanes to the front, in order. The rest are undefined."""
    name = f"llvm.experimental.vector.compress.v{lanes.type.count}{lanes.type.element}"
    kind = ir.FunctionType(lanes.type, [lanes.type, mask.type, lanes.type])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, [lanes, mask, ir.Constant(lanes.type, ir.Undefined)])


@instruction(lambda lanes: lanes)
def reverse(context: Any, builder: Any, signature: Any, lanes: Any) -> Any:
    return _shuffle(builder, lanes, range(lanes.type.count)[::-1])


@instruction(lambda table, indices, start, count: Lanes(table.dtype, count.literal_value))
def gather(context: Any, builder: Any, signature: Any, *values: Any) -> Any:
    """`table[indices[start : start + count]]`, for one-dimensional arrays and unsigned indices."""
    table, indices = (
        context.make_array(kind)(context, builder, array).data
        for kind, array in zip(signature.args[:2], values[:2], strict=True)
    )
    start = values[2]
    lanes = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
    for lane in range(lanes.type.count):
        index = builder.load(builder.gep(indices, [builder.add(start, start.type(lane))]))
        pointer = builder.gep(table, [builder.zext(index, ir.IntType(64))])
        _check_bounds(context, builder, signature.args[0], values[0], pointer, 1)
        lanes = builder.insert_element(lanes, builder.load(pointer), _I32(lane))
    return lanes


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        picks = range(2 * parts[0].type.count)
        parts = [
            _shuffle(builder, a, picks, b) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _by_bits(builder: Any, options: list[Any], indices: Any, bit: int) -> Any:
    """For each lane, the option that its index names, from that bit up."""
    while len(options) > 1:
        is_set = builder.icmp_unsigned(
            "!=", builder.and_(indices, indices.type(bit)), indices.type(0)
        )
        options = [
            builder.select(is_set, b, a) for a, b in zip(options[::2], options[1::2], strict=True)
        ]
        bit *= 2
    return options[0]


def _permuted(builder: Any, table: Any, indices: Any) -> Any:
    """AVX-512 looks up a register of indices in a table of two registers, in one instruction."""
    size, count = table.type.count, _REGISTER_BITS // table.type.element.width
    register, suffix = ir.VectorType(table.type.element, count), {64: "qi", 16: "d", 8: "q"}[count]
    kind = ir.FunctionType(register, [register] * 3)
    permute = cgutils.get_or_insert_function(
        builder.module, kind, f"llvm.x86.avx512.vpermi2var.{suffix}.512"
    )
    parts = [
        _shuffle(builder, table, [(first + at) % size for at in range(count)])
        for first in range(0, max(size, 2 * count), count)
    ]
    found, n_lanes = [], indices.type.count
    for first in range(0, n_lanes, count):
        own = _shuffle(builder, indices, [(first + at) % n_lanes for at in range(count)])
        options = [
            builder.call(permute, [a, own, b]) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
        found.append(_by_bits(builder, options, own, 2 * count))
    return _shuffle(builder, _joined(builder, found), range(n_lanes))


@instruction(lambda table, start, size, indices: Lanes(table.dtype, indices.count))
def pick(context: Any, builder: Any, signature: Any, *values: Any) -> Any:
    """`table[start + indices]`, for indices below `size`, a power of two."""
    (table, start, _, indices), size = values, signature.args[2].literal_value
    pointer, lanes = _pointer(context, builder, signature, table, start), signature.return_type
    _check_bounds(context, builder, signature.args[0], table, pointer, size)
    item, result = ir.IntType(lanes.dtype.bitwidth), context.get_value_type(lanes)
    pointer, whole = builder.bitcast(pointer, item.as_pointer()), ir.VectorType(item, lanes.count)
    indices = builder.zext(indices, whole)
    if "+avx512vbmi" in context.codegen().magic_tuple()[2].split(","):
        entries = builder.load(
            builder.bitcast(pointer, ir.VectorType(item, size).as_pointer()), align=1
        )
        return builder.bitcast(_permuted(builder, entries, indices), result)
    found = ir.Constant(whole, ir.Undefined)
    if size * item.width <= _MOST_SELECTED_BITS:
        entries = (builder.load(builder.gep(pointer, [_I32(at)])) for at in range(size))
        options = [
            _shuffle(builder, builder.insert_element(found, own, _I32(0)), [0] * lanes.count)
            for own in entries
        ]
        return builder.bitcast(_by_bits(builder, options, indices, 1), result)
    for lane in map(_I32, range(lanes.count)):
        entry = builder.load(builder.gep(pointer, [builder.extract_element(indices, lane)]))
        found = builder.insert_element(found, entry, lane)
    return builder.bitcast(found, result)


def _define_operator(function: Any, emit: Callable[..., Any], *, compares: bool) -> None:
    @type_callable(function)
    def result_type(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Lanes | None:
            if not isinstance(left, Lanes):
                return None
            return Lanes(types.boolean, left.count) if compares else left

        return typer

    @lower_builtin(function, Lanes, types.Any)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = _as_lanes(context, builder, values[1], signature.args[1], signature.args[0])
        return emit(builder, signature.args[0].dtype, values[0], right)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        return getattr(builder, "f" + name if isinstance(dtype, types.Float) else name)(left, right)

    return emit


def _shift_right(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
    return builder.ashr(left, right) if dtype.signed else builder.lshr(left, right)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return compare(symbol, left, right)

    return emit


@type_callable(operator.neg)
def _negated_type(context: Any) -> Any:
    return lambda lanes: lanes if isinstance(lanes, Lanes) else None


@lower_builtin(operator.neg, Lanes)
def _negated(context: Any, builder: Any, signature: Any, values: Any) -> Any:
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
