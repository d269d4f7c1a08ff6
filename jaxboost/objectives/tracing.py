"""Freezing a user's function as it is now.

Compiled code is keyed on what a function computes, not on the function object. An edited global
therefore takes effect, and a lambda that is written twice compiles once.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxboost.objectives.guarded_sums import with_guarded_sums
from jaxboost.objectives.wide_log1p import with_wide_log1p


class Traced:
    """A function traced for arguments like the examples; equal to any that computes the same."""

    def __init__(self, function: Callable[..., Any], *examples: Any) -> None:
        # JAX remembers traces by function object, so it must be shown a new one.
        trace = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)
        traced, self.result_shapes = trace(*examples)
        self.jaxpr = _rebuilt(traced, _with_own_literals)
        self.structure = str(jax.tree.structure((examples, self.result_shapes)))
        parts = [self.structure, *describe(self.jaxpr)]
        self.indexes_by_data = not {"gather", "dynamic_slice"}.isdisjoint(parts)
        self.has_open_loop = "while" in parts
        self.has_callback = "pure_callback" in parts
        self.digest = hashlib.sha256(" ".join(parts).encode()).hexdigest()
        self._functions: dict[int, Callable[..., list[jax.Array]]] = {}

    def _function(self, n_results: int) -> Callable[..., list[jax.Array]]:
        """The function of flat arguments that computes only the first so many arrays."""
        if n_results not in self._functions:
            closed = self.jaxpr
            for rewrite in (with_wide_log1p, with_guarded_sums, _with_callback_for_rows):
                closed = _rebuilt(closed, rewrite)
            self._functions[n_results] = core.jaxpr_as_fun(only_results(closed, range(n_results)))
        return self._functions[n_results]

    @functools.cached_property
    def n_equations(self) -> int:
        return _count_equations(self.jaxpr.jaxpr)

    @functools.cached_property
    def work(self) -> float:
        """About how many numbers a call computes; infinite if that cannot be known."""
        return math.inf if self.has_open_loop or self.has_callback else _work(self.jaxpr.jaxpr)

    @property
    def rules(self) -> tuple[int, ...]:
        """The identities of its custom derivative rules, which the digest cannot see into.

        They last from trace to trace only inside `jit`, where JAX would not look at them again.
        """
        return tuple(map(id, _rules(self.jaxpr.jaxpr)))

    def __call__(self, *arguments: Any) -> Any:
        return self.first_results(len(self.jaxpr.jaxpr.outvars), *arguments)

    def first_results(self, n_results: int, *arguments: Any) -> Any:
        """The function's results, with None for all arrays but the first so many.

        XLA would drop what is not used, but only after JAX had traced and lowered it.
        """
        shapes, structure = jax.tree.flatten(self.result_shapes)
        results = self._function(n_results)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, [*results, *[None] * (len(shapes) - n_results)])

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self.digest == other.digest

    def uses_argument(self, index: int) -> bool:
        """Whether the first result is computed from that array among the arguments."""
        jaxpr = self.jaxpr.jaxpr
        reached = {id(jaxpr.invars[index])}
        for equation in jaxpr.eqns:
            if any(id(variable) in reached for variable in equation.invars):
                reached.update(id(variable) for variable in equation.outvars)
        return id(jaxpr.outvars[0]) in reached


def only_results(closed: core.ClosedJaxpr, wanted: Container[int]) -> core.ClosedJaxpr:
    """Drop a jaxpr's other results, and whatever only they need."""
    is_used = [index in wanted for index in range(len(closed.jaxpr.outvars))]
    if all(is_used):
        return closed
    pruned, _ = partial_eval.dce_jaxpr(closed.jaxpr, is_used, instantiate=True)
    return core.ClosedJaxpr(pruned, closed.consts)


def _count_equations(jaxpr: core.Jaxpr) -> int:
    return len(jaxpr.eqns) + sum(map(_count_equations, core.subjaxprs(jaxpr)))


def _work(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        n_turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += n_turns * sum(map(_work, core.jaxprs_in_params(equation.params)))
        total += sum(math.prod(variable.aval.shape) for variable in equation.outvars)
    return total


def _copied(value: Any) -> Any:
    # An array may be edited in place, and JAX reuses its conversion of one while that lives.
    return np.array(value) if isinstance(value, np.ndarray) else value


def _with_own_literals(equation: Any) -> Any:
    inputs = [
        core.Literal(_copied(atom.val), atom.aval) if isinstance(atom, core.Literal) else atom
        for atom in equation.invars
    ]
    return equation.replace(invars=inputs)


def _with_callback_for_rows(equation: core.JaxprEqn) -> core.JaxprEqn:
    """A callback that was written for one row is called once for each, unless it says otherwise.

    It is also tried at wild margins on purpose, so NumPy is not to warn of overflow in it.
    """
    if equation.primitive.name != "pure_callback":
        return equation
    changes = {
        "vmap_method": equation.params["vmap_method"] or "sequential",
        "callback": functools.partial(_call_quietly, equation.params["callback"]),
    }
    return equation.replace(params={**equation.params, **changes})


def _call_quietly(
    callback: Callable[..., list[np.ndarray]], *arrays: jax.Array
) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        return callback(*arrays)


def primitives_in(jaxpr: core.Jaxpr) -> set[str]:
    """The names of the primitives that a jaxpr uses, at any depth."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names.union(*map(primitives_in, core.subjaxprs(jaxpr)))


def _rebuilt(value: Any, rewrite: Callable[[Any], Any]) -> Any:
    """A closed jaxpr with its constants copied, and its equations rewritten at every depth."""
    if type(value) is tuple:
        return tuple(_rebuilt(item, rewrite) for item in value)
    if not hasattr(value, "consts"):
        return value
    equations = []
    for equation in value.jaxpr.eqns:
        params = {name: _rebuilt(inner, rewrite) for name, inner in equation.params.items()}
        equations.append(rewrite(equation.replace(params=params)))
    return core.ClosedJaxpr(value.jaxpr.replace(eqns=equations), list(map(_copied, value.consts)))


def _has_rule(equation: Any) -> bool:
    return equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def _rules(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if _has_rule(equation):
            yield from (rule for key, rule in equation.params.items() if key != "call_jaxpr")
        for inner in core.jaxprs_in_params(equation.params):
            yield from _rules(inner)


def describe(value: Any) -> Iterator[str]:
    """Spell out a jaxpr, or one of its parameters, in words that are the same in every process."""
    if hasattr(value, "consts") and hasattr(value, "jaxpr"):
        yield from map(_describe_constant, value.consts)
        yield from _describe_jaxpr(value.jaxpr)
    elif isinstance(value, core.Jaxpr):
        yield from _describe_jaxpr(value)
    elif type(value).__name__ == "PRNGImpl":  # a tuple of functions, which print their addresses
        yield value.name
    elif isinstance(value, tuple | list):
        yield f"sequence{len(value)}"
        for item in value:
            yield from describe(item)
    else:
        yield _describe_constant(value) if isinstance(value, np.ndarray) else repr(value)


def _describe_constant(value: Any) -> str:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return f"{array.dtype.str}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def _describe_jaxpr(jaxpr: Any) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> str:
        if isinstance(variable, core.Literal):
            return _describe_constant(variable.val)
        return f"v{numbers.setdefault(variable, len(numbers))}"

    yield from (
        f"{name(variable)}:{variable.aval}" for variable in [*jaxpr.constvars, *jaxpr.invars]
    )
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        yield from map(name, [*equation.invars, *equation.outvars])
        # A custom derivative rule is a new object on every trace. Its effect is already in the
        # jaxpr, since derivatives are taken before freezing.
        for key, parameter in sorted(equation.params.items()):
            is_rule = _has_rule(equation) and key != "call_jaxpr"
            if not is_rule and (equation.primitive.name, key) != ("custom_vmap_call", "rule"):
                yield key
                yield from describe(parameter)
    yield "returns"
    yield from map(name, jaxpr.outvars)
