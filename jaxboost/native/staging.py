"""Cutting a traced function into stages, around calls to functions that are not known yet.

A fit spends most of its compilation on code that never looks inside the loss. So the loss is traced
as `outside_call`, a placeholder, and the trace is cut at each of them. The pieces between are the
stages, which serve every loss. A loop that holds such a call becomes a Python loop; all other loops
stay inside their stage.

The result is a plan: a list of instructions that read and write numbered slots, one for each array.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

Slot = int
Slots = tuple[Slot, ...]
Function = Callable[..., Sequence[jax.Array]]

_MAX_COPIED_SIZE = 128

_outside = core.Primitive("outside_call")
_outside.multiple_results = True
_outside.def_abstract_eval(
    lambda *_, request, results: [jax.core.ShapedArray(*result) for result in results]
)
# These only wrap a function, and name the parameter that holds it.
_WRAPPERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def outside_call(
    request: Hashable, results: Sequence[jax.ShapeDtypeStruct], *arguments: jax.Array
) -> list[jax.Array]:
    """Stand in for a function that `run` will be given, under the name `request`."""
    types = tuple((result.shape, result.dtype) for result in results)
    return _outside.bind(*arguments, request=request, results=types)


class Stage(NamedTuple):
    """An instruction to call a compiled program."""

    program: int  # its number
    inputs: Slots
    outputs: Slots


class OutsideCall(NamedTuple):
    """An instruction to call a function that was not known."""

    request: Hashable
    inputs: Slots
    outputs: Slots


class Loop(NamedTuple):
    """An instruction to repeat others. The first of the carried slots says whether to go on."""

    carried: Slots
    firsts: Slots  # their values before the first turn
    nexts: Slots  # and after each
    body: list[Any]


class Plan(NamedTuple):
    """A function as instructions. Its arguments are in the first slots."""

    instructions: list[Stage | OutsideCall | Loop]
    results: Slots
    n_slots: int


class Source(NamedTuple):
    """A stage that is still to be compiled."""

    function: Function
    types: list[jax.ShapeDtypeStruct]
    consumed: tuple[int, ...]  # the arguments whose memory it may reuse


def run(
    plan: Plan,
    programs: Sequence[Function],
    outside: Mapping[Hashable, Function],
    arguments: Sequence[jax.Array],
) -> tuple[list[jax.Array], int]:
    """Follow a plan. Returns its results, and how many calls it took."""
    slots: list[Any] = [*arguments, *[None] * (plan.n_slots - len(arguments))]

    def copy(sources: Slots, targets: Slots) -> None:
        for target, value in zip(targets, [slots[source] for source in sources], strict=True):
            slots[target] = value

    def follow(instructions: list[Any]) -> int:
        n_calls = 0
        for instruction in instructions:
            if type(instruction) is Loop:
                copy(instruction.firsts, instruction.carried)
                while np.asarray(slots[instruction.carried[0]]):
                    n_calls += follow(instruction.body)
                    copy(instruction.nexts, instruction.carried)
                continue
            name, inputs, outputs = instruction
            function = programs[name] if type(instruction) is Stage else outside[name]
            values = function(*[slots[slot] for slot in inputs])
            # A function may give more results than were asked for.
            for slot, value in zip(outputs, values, strict=False):
                slots[slot] = value
            n_calls += 1
        return n_calls

    n_calls = follow(plan.instructions)
    return [slots[slot] for slot in plan.results], n_calls


def link(
    plan: Plan,
    stages: Sequence[Function],
    outside: Mapping[Hashable, Function],
    arguments: Sequence[jax.Array],
) -> list[jax.Array]:
    """Follow a plan under `jit`, to make one program that rounds exactly as `run` does.

    XLA fuses a product into a sum wherever it can, which saves a rounding. So every function stays
    a call, into which nothing is fused.
    """

    def call(function: Function, inputs: list[jax.Array]) -> list[jax.Array]:
        first, *others = jax.jit(lambda *arrays: function(*arrays))(*inputs)
        return [set_xla_metadata(first, inlineable="false"), *others]

    def follow(instructions: list[Any], slots: dict[Slot, jax.Array]) -> dict[Slot, jax.Array]:
        for instruction in instructions:
            if type(instruction) is Loop:
                outputs, values = instruction.carried, repeat(instruction, slots)
            else:
                name, inputs, outputs = instruction
                function = stages[name] if type(instruction) is Stage else outside[name]
                values = call(function, [slots[slot] for slot in inputs])
            slots = slots | dict(zip(outputs, values, strict=True))
        return slots

    def repeat(loop: Loop, slots: dict[Slot, jax.Array]) -> list[jax.Array]:
        def turn(carried: list[jax.Array]) -> list[jax.Array]:
            after = follow(loop.body, slots | dict(zip(loop.carried, carried, strict=True)))
            return [after[slot] for slot in loop.nexts]

        firsts = [slots[slot] for slot in loop.firsts]
        return lax.while_loop(lambda carried: carried[0], turn, firsts)

    slots = follow(plan.instructions, dict(enumerate(arguments)))
    return [slots[slot] for slot in plan.results]


def cut(traced: core.ClosedJaxpr) -> tuple[Plan, list[Source]]:
    """Cut a trace at its outside calls. Returns the plan, and its stages by number.

    Raises:
        NotImplementedError: If a call lies inside anything but a loop or a plain function.
    """
    graph = _Graph()
    has_loop = any(equation.primitive.name == "while" for equation in traced.jaxpr.eqns)
    arguments = [graph.new_slot(variable.aval) for variable in traced.jaxpr.invars]
    nodes: list[_Node] = []
    # A NumPy argument is sent again at each call that reads it, so the small ones, of which there
    # are many, first pass through a stage.
    arguments = [
        graph.apply(jnp.asarray, (slot,), graph.types[slot], nodes)
        if graph.types[slot].size <= _MAX_COPIED_SIZE and has_loop
        else slot
        for slot in arguments
    ]
    results = graph.stored(graph.inline(traced, arguments, nodes), nodes)
    sources: list[Source] = []
    instructions = _schedule(graph, nodes, results, (), sources)
    return Plan(instructions, results, len(graph.types)), sources


class _Operation(NamedTuple):
    """One equation of the trace, which holds no outside call."""

    function: Function
    inputs: Slots
    outputs: Slots


_Node = _Operation | OutsideCall | Loop


def _calls_outside(equation: core.JaxprEqn) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return equation.primitive is _outside or any(map(_calls_outside, inner))


def _evaluate(equation: Any, *arguments: jax.Array) -> Sequence[jax.Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


class _Graph:
    """A trace with every function and loop that holds an outside call laid open."""

    def __init__(self) -> None:
        self.types: list[jax.ShapeDtypeStruct] = []
        # Each stage computes the constants that it needs, so that XLA can fold them as usual.
        self.constants: dict[Slot, _Operation] = {}
        self.unshared: set[Slot] = set()  # arrays that were made for a single reader

    def new_slot(self, like: Any) -> Slot:
        self.types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        return len(self.types) - 1

    def add(self, operation: _Operation, nodes: list[_Node]) -> Slots:
        if all(slot in self.constants for slot in operation.inputs):
            self.constants |= dict.fromkeys(operation.outputs, operation)
        else:
            nodes.append(operation)
        return operation.outputs

    def apply(
        self, function: Callable[..., jax.Array], inputs: Slots, like: Any, nodes: list[_Node]
    ) -> Slot:
        """Add a function that has one result, of the shape and type of `like`."""
        output = self.new_slot(like)
        self.add(_Operation(lambda *arrays: [function(*arrays)], inputs, (output,)), nodes)
        return output

    def stored(self, slots: Iterable[Slot], nodes: list[_Node]) -> Slots:
        """Give constants arrays of their own, for readers that are not stages."""

        def store(slot: Slot) -> Slot:
            if slot not in self.constants:
                return slot
            copy, dtype = self.new_slot(self.types[slot]), self.types[slot].dtype
            nodes.append(_Operation(lambda value: [jnp.asarray(value, dtype)], (slot,), (copy,)))
            self.unshared.add(copy)
            return copy

        return tuple(map(store, slots))

    def inline(self, traced: Any, arguments: Sequence[Slot], nodes: list[_Node]) -> Slots:
        """Add a closed jaxpr's equations to the nodes, and give the slots of its results."""
        jaxpr = traced.jaxpr
        slots = dict(zip(jaxpr.invars, arguments, strict=True))

        def constant(value: Any, aval: Any) -> Slot:
            return self.apply(lambda: value, (), aval, nodes)

        def slot_of(atom: Any) -> Slot:
            return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else slots[atom]

        for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
            slots[variable] = constant(value, variable.aval)
        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, tuple(map(slot_of, equation.invars)), nodes)
            slots.update(zip(equation.outvars, outputs, strict=True))
        return tuple(map(slot_of, jaxpr.outvars))

    def _add_equation(self, equation: Any, inputs: Slots, nodes: list[_Node]) -> Slots:
        name, params = equation.primitive.name, equation.params
        if name == "while" and _calls_outside(equation):
            return self._add_while(params, inputs, nodes)
        if name == "scan" and _calls_outside(equation) and not params["reverse"]:
            return self._add_scan(equation, inputs, nodes)
        if name in _WRAPPERS and _calls_outside(equation):
            return self.inline(params[_WRAPPERS[name]], inputs, nodes)

        outputs = tuple(self.new_slot(variable.aval) for variable in equation.outvars)
        if equation.primitive is _outside:
            nodes.append(OutsideCall(params["request"], self.stored(inputs, nodes), outputs))
            return outputs
        if _calls_outside(equation) or equation.effects:
            raise NotImplementedError(f"{name} cannot be run in stages")
        function = functools.partial(_evaluate, equation)
        return self.add(_Operation(function, inputs, outputs), nodes)

    def _add_loop(
        self,
        test: Callable[[Slots, list[_Node]], Slot],
        advance: Callable[[Slots, list[_Node]], Slots],
        firsts: Slots,
        nodes: list[_Node],
    ) -> Slots:
        """Add a loop. Its test ends the stage before it and each turn, and so needs no stage."""
        firsts = self.stored((test(firsts, nodes), *firsts), nodes)
        carried = tuple(self.new_slot(self.types[slot]) for slot in firsts)
        body: list[_Node] = []
        nexts = advance(carried[1:], body)
        nexts = self.stored((test(nexts, body), *nexts), body)
        nodes.append(Loop(carried, firsts, nexts, body))
        return carried[1:]

    def _add_while(self, params: Mapping[str, Any], inputs: Slots, nodes: list[_Node]) -> Slots:
        n_for_test = params["cond_nconsts"]
        n_fixed = n_for_test + params["body_nconsts"]

        def test(carried: Slots, nodes: list[_Node]) -> Slot:
            return self.inline(params["cond_jaxpr"], inputs[:n_for_test] + carried, nodes)[0]

        def advance(carried: Slots, nodes: list[_Node]) -> Slots:
            return self.inline(params["body_jaxpr"], inputs[n_for_test:n_fixed] + carried, nodes)

        return self._add_loop(test, advance, inputs[n_fixed:], nodes)

    def _add_scan(self, equation: Any, inputs: Slots, nodes: list[_Node]) -> Slots:
        """Add a scan as a loop that carries a counter and the stacked outputs."""
        body, length = equation.params["jaxpr"], equation.params["length"]

        # Versions of JAX record these counts differently, but the extra axis always shows them.
        def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True))

        n_carried = len(equation.outvars) - count_stacked(equation.outvars, body.jaxpr.outvars)
        n_whole = len(inputs) - count_stacked(equation.invars, body.jaxpr.invars)
        n_fixed = n_whole - n_carried
        counter = jax.ShapeDtypeStruct((), np.int32)
        take = functools.partial(lax.dynamic_index_in_dim, axis=0, keepdims=False)
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=0)

        def test(carried: Slots, nodes: list[_Node]) -> Slot:
            flag = jax.ShapeDtypeStruct((), bool)
            return self.apply(lambda turn: turn < length, carried[:1], flag, nodes)

        def advance(carried: Slots, nodes: list[_Node]) -> Slots:
            turn, values, stacks = carried[0], carried[1 : 1 + n_carried], carried[1 + n_carried :]
            entries = [
                self.apply(take, (stack, turn), variable.aval, nodes)
                for stack, variable in zip(
                    inputs[n_whole:], body.jaxpr.invars[n_whole:], strict=True
                )
            ]
            results = self.inline(body, (*inputs[:n_fixed], *values, *entries), nodes)
            filled = [
                self.apply(put, (stack, result, turn), self.types[stack], nodes)
                for stack, result in zip(stacks, results[n_carried:], strict=True)
            ]
            next_turn = self.apply(lambda turn: turn + 1, (turn,), counter, nodes)
            return (next_turn, *results[:n_carried], *filled)

        def zeros(like: Any) -> Slot:
            return self.apply(lambda: jnp.zeros(like.shape, like.dtype), (), like, nodes)

        stacks = [zeros(variable.aval) for variable in equation.outvars[n_carried:]]
        firsts = (zeros(counter), *inputs[n_fixed:n_whole], *stacks)
        return self._add_loop(test, advance, firsts, nodes)[1:]


def _reads(node: _Node) -> set[Slot]:
    """Find the slots that a node reads, and does not write itself."""
    if not isinstance(node, Loop):
        return set(node.inputs)
    written = set(node.carried).union(*map(_writes, node.body))
    return set(node.nexts).union(*map(_reads, node.body)) - written | set(node.firsts)


def _writes(node: _Node) -> Slots:
    return node.carried if isinstance(node, Loop) else node.outputs


def _needed_for(nodes: Sequence[_Node], slots: Iterable[Slot]) -> list[bool]:
    """Mark the nodes on which some slots depend."""
    wanted = set(slots)
    is_needed = [False] * len(nodes)
    for index in reversed(range(len(nodes))):
        if not wanted.isdisjoint(_writes(nodes[index])):
            is_needed[index] = True
            wanted |= _reads(nodes[index])
    return is_needed


def _schedule(
    graph: _Graph, nodes: list[_Node], results: Slots, reusable: Slots, sources: list[Source]
) -> list[Stage | OutsideCall | Loop]:
    """Group operations into stages. Each is put off for as long as it can be, so they are few."""
    nodes = [node for node, live in zip(nodes, _needed_for(nodes, results), strict=True) if live]
    groups: list[list[Any]] = []  # a stage's operations, or a single other node
    waiting: list[_Node] = []
    for node in nodes:
        if isinstance(node, _Operation):
            waiting.append(node)
            continue
        is_due = _needed_for(waiting, _reads(node))
        groups += [[each for each, due in zip(waiting, is_due, strict=True) if due], [node]]
        waiting = [each for each, due in zip(waiting, is_due, strict=True) if not due]
    groups = [group for group in (*groups, waiting) if group]

    instructions: list[Stage | OutsideCall | Loop] = []
    for index, group in enumerate(groups):
        first = group[0]
        if isinstance(first, Loop):
            body = _schedule(graph, first.body, first.nexts, _buffers_of(graph, first), sources)
            instructions.append(first._replace(body=body))
        elif isinstance(first, OutsideCall):
            instructions.append(first)
        else:
            later = [node for later_group in groups[index + 1 :] for node in later_group]
            wanted = set(results).union(*map(_reads, later))
            instructions.append(_stage(graph, group, wanted, reusable, sources))
    return instructions


def _buffers_of(graph: _Graph, loop: Loop) -> Slots:
    """Find the carried arrays that a loop only fills in, which need not be copied each turn."""
    reads = [_reads(node) for node in loop.body]
    buffers = []
    for carried, first, following in zip(loop.carried, loop.firsts, loop.nexts, strict=True):
        readers = [node for node, slots in zip(loop.body, reads, strict=True) if carried in slots]
        if len(readers) != 1 or not isinstance(readers[0], _Operation):
            continue
        is_filled = readers[0].outputs == (following,) and graph.types[carried].size > 1
        is_private = first in graph.unshared and loop.nexts.count(following) == 1
        if is_filled and is_private and carried not in loop.nexts:
            buffers.append(carried)
    return tuple(buffers)


def _stage(
    graph: _Graph,
    operations: list[_Operation],
    wanted: set[Slot],
    reusable: Slots,
    sources: list[Source],
) -> Stage:
    """Make some operations one function, which returns those of their results that are wanted."""
    written = {slot for operation in operations for slot in operation.outputs}
    read = dict.fromkeys(slot for operation in operations for slot in operation.inputs)
    inputs = tuple(slot for slot in read if slot not in written and slot not in graph.constants)
    outputs = tuple(sorted(written & wanted))

    def stage(*arguments: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arguments, strict=True))

        def compute(operation: _Operation) -> None:
            for slot in operation.inputs:
                if slot not in values:
                    compute(graph.constants[slot])
            results = operation.function(*[values[slot] for slot in operation.inputs])
            values.update(zip(operation.outputs, results, strict=True))

        for operation in operations:
            compute(operation)
        return [values[slot] for slot in outputs]

    consumed = tuple(index for index, slot in enumerate(inputs) if slot in reusable)
    sources.append(Source(stage, [graph.types[slot] for slot in inputs], consumed))
    return Stage(len(sources) - 1, inputs, outputs)
