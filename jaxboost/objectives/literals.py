"""Lifting the numbers out of a traced loss, so that changing one compiles nothing.

`(pred - y) ** 2 / 3` becomes `(pred - y) ** 2 / literals[0]`, where the literals are an argument.
Two losses that differ only in their numbers are then the same program.
"""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array, Float

from jaxboost.objectives.tracing import Traced, describe, only_results

_MAX_LIFTED_SIZE = 1024  # a larger array is a table, which would be copied for each fit
_MAX_LIFTED_INTEGER = 1 << 24  # float32 holds every integer up to here
# An integer that goes into one of these is a number in a formula, and not an index or a count.
_TAKE_NUMBERS = {"convert_element_type", "_where", "clip", "true_divide", "maximum", "minimum"}


class Lifted:
    """A traced function, whose first argument is the vector of the numbers that were in it."""

    def __init__(self, jaxpr: core.ClosedJaxpr, types: list[Any], structure: str) -> None:
        self._jaxpr = jaxpr
        self._types = types
        self.digest = hashlib.sha256(" ".join([structure, *describe(jaxpr)]).encode()).hexdigest()

    def __call__(
        self, index: int, literals: Float[Array, " literals"] | None, *arguments: Any
    ) -> Array:
        """Compute one of the results alone, since the others need not have a derivative."""
        numbers = []
        start = 0
        for aval in self._types:
            assert literals is not None
            piece = literals[start : start + aval.size]
            numbers.append(piece.reshape(aval.shape).astype(aval.dtype))
            start += aval.size
        function = core.jaxpr_as_fun(only_results(self._jaxpr, [index]))
        return function(*numbers, *jax.tree.leaves(arguments))[0]


def _is_number(value: Any, aval: Any, equation: Any, place: int) -> bool:
    """Tell whether a constant is one of the formula's numbers, given where it is used."""
    if aval.size > _MAX_LIFTED_SIZE:
        return False
    name = equation and equation.params.get("name", equation.primitive.name)
    if jnp.issubdtype(aval.dtype, jnp.floating):
        # XLA multiplies out a whole power that it knows, which is many times faster.
        is_exponent = name in ("pow", "_power") and place == 1
        return not (is_exponent and (np.asarray(value) % 1 == 0).all())
    is_integer = jnp.issubdtype(aval.dtype, jnp.signedinteger)
    return is_integer and name in _TAKE_NUMBERS and np.abs(value).max() <= _MAX_LIFTED_INTEGER


def _lift(traced: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """Make a closed jaxpr's numbers its first arguments. Also gives their variables and values."""
    jaxpr = traced.jaxpr
    lifted: list[tuple[Any, Any]] = []

    def as_argument(value: Any, aval: Any) -> Any:
        lifted.append((core.Var(aval), value))
        return lifted[-1][0]

    kept: list[tuple[Any, Any]] = []
    for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
        (lifted if _is_number(value, variable.aval, None, 0) else kept).append((variable, value))

    equations = []
    for equation in jaxpr.eqns:
        inputs = [
            as_argument(atom.val, atom.aval)
            if isinstance(atom, core.Literal) and _is_number(atom.val, atom.aval, equation, place)
            else atom
            for place, atom in enumerate(equation.invars)
        ]
        equations.append(equation.replace(invars=inputs))

    arguments = [*(variable for variable, _ in lifted), *jaxpr.invars]
    opened = core.Jaxpr(
        [variable for variable, _ in kept],
        arguments,
        jaxpr.outvars,
        equations,
        jaxpr.effects,
        jaxpr.debug_info.with_unknown_names(),
    )
    return core.ClosedJaxpr(opened, [value for _, value in kept]), lifted


def lift_literals(written: Traced, dtype: np.dtype) -> tuple[Lifted, np.ndarray | None]:
    """Split a function into its form and its numbers, which are None if it has none.

    Numbers inside a loop, a custom derivative or the user's own `jit` stay where they are.
    """
    jaxpr, numbers = _lift(written.jaxpr)
    lifted = Lifted(jaxpr, [variable.aval for variable, _ in numbers], written.structure)
    values = [np.asarray(value, variable.aval.dtype).ravel() for variable, value in numbers]
    return lifted, np.concatenate(values, dtype=dtype) if values else None
