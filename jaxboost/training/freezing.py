"""Making parts of a round from users' plain functions. `docs/parts.md` has the contracts.

Each is traced as it is now, like a loss, so an edit takes effect and a repeat compiles nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxboost.boosting.custom import LeafSolver, RowFunction, SamplerFromFunction, row_keywords
from jaxboost.boosting.loss_params import (
    NoParams,
    OptimiserState,
    ParamsFromFunction,
    ParamsOptimiser,
    ParamsRule,
    without_padding,
)
from jaxboost.data.targets import Targets
from jaxboost.objectives.bound import LossParams, Margins, Rows, first_params
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import SAMPLE_WEIGHT, Objective, call_with, keywords_taken
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.objectives.tracing import Traced
from jaxboost.training.params import Function

Keywords = Mapping[str, Any]
NodeSums = tuple[Array, Array, Array]  # G, H and the count, with outputs first

_DEFAULT_PARAMS_RATE = 0.05


class Sums(NamedTuple):
    """Weighted sums over the rows of a node. A tree that outputs share has an entry for each."""

    gradient: Float[Array, "..."]
    curvature: Float[Array, "..."]
    count: Float[Array, "..."]  # type: ignore[assignment]  # of rows, whatever their weights


class Sizes(NamedTuple):
    """What a user's function of the rows is traced for."""

    rows: Rows
    n_rows: int  # without padding
    n_outputs: int

    @property
    def zeros(self) -> np.ndarray:
        return np.broadcast_to(self.rows.dtype.type(0), (self.n_outputs, self.n_rows))

    @property
    def keywords(self) -> dict[str, Any]:
        return row_keywords(self.rows, self.zeros, np.int32(0), self.n_rows)


def _traced(name: str, function: Function, *examples: PyTree) -> Traced:
    try:
        return Traced(function, *examples)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"{name} uses NumPy or Python's `if` on its arguments; use jax.numpy instead"
        ) from error


def _shaped(name: str, result: Any, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    if isinstance(result, tuple) or np.shape(result) not in ((), shape):
        got = "a tuple" if isinstance(result, tuple) else np.shape(result)
        raise ValueError(f"{name} must return shape {shape}, not {got}")
    return jnp.broadcast_to(jnp.asarray(result, dtype), shape)


def _row_function(name: str, call: Function, sizes: Sizes, *others: np.generic) -> RowFunction:
    traced = _traced(name, call, sizes.zeros, sizes.zeros, sizes.keywords, *others)
    return RowFunction(traced, sizes.n_rows)


def freeze_update(update: Function, sizes: Sizes) -> RowFunction:
    def call(g: Margins, h: Margins, keywords: Keywords) -> list[Margins]:
        terms = call_with(update, (as_prediction(g), as_prediction(h)), keywords)
        if not isinstance(terms, tuple) or len(terms) not in (2, 3):
            raise ValueError("update must return (g, h), or (g, h for splits, h for leaves)")
        shape = as_prediction(g).shape
        return [_shaped("update", term, shape, g.dtype).T.reshape(g.shape) for term in terms]

    return _row_function("update", call, sizes)


def freeze_safeguard(safeguard: Function, dtype: np.dtype) -> Traced:
    zero = np.zeros((), dtype)
    return Traced(lambda g, h: jnp.asarray(safeguard(g, h), dtype).reshape(()), zero, zero)


def freeze_sampler(sampler: Function, sizes: Sizes) -> SamplerFromFunction:
    def call(g: Margins, h: Margins, keywords: Keywords, seed: Array, subsample: Array) -> Array:
        arguments = (jax.random.key(seed), as_prediction(g), as_prediction(h))
        counts = call_with(sampler, arguments, {**keywords, "subsample": subsample})
        return _shaped("row_sampler", counts, (sizes.n_rows,), g.dtype)

    others = (np.uint32(0), sizes.rows.dtype.type(1))
    return SamplerFromFunction(_row_function("row_sampler", call, sizes, *others))


def _as_sums(gradient: Array, curvature: Array, count: Array) -> Sums:
    """Go from outputs first, as the trees hold them, to outputs last or absent."""
    if len(gradient) == 1:
        return Sums(gradient[0], curvature.reshape(count.shape), count)
    return Sums(gradient.T, curvature.T, count)


def _per_output(penalty: Float[Array, " width"]) -> Array:
    return penalty[0] if len(penalty) == 1 else penalty


def _example_sums(
    width: int, is_full: bool, nodes: tuple[int, ...], dtype: DTypeLike
) -> tuple[np.ndarray, ...]:
    curvature_shape = (width, width, *nodes) if is_full else (width, *nodes)
    return tuple(np.zeros(shape, dtype) for shape in ((width, *nodes), curvature_shape, nodes))


def freeze_criterion(criterion: Function, width: int, is_full: bool) -> Traced:
    """Trace a function of one candidate's two sides, and of λ."""

    def call(left: NodeSums, right: NodeSums, l2: Array) -> Array:
        sides = (_as_sums(*left), _as_sums(*right))
        gain = call_with(criterion, sides, {"reg_lambda": _per_output(l2)})
        return _shaped("split_criterion", gain, (), np.float32)

    side = _example_sums(width, is_full, (), np.float32)
    return _traced("split_criterion", call, side, side, np.zeros(width, np.float32))


def counts_rows(criterion: Traced) -> bool:
    """Tell whether a criterion reads either side's count, which doubles the cost of histograms."""
    left_count, right_count = 2, 5
    return criterion.uses_argument(left_count) or criterion.uses_argument(right_count)


def freeze_solver(
    solver: Function, sizes: Sizes, width: int, n_nodes: int, is_full: bool
) -> LeafSolver:
    def call(sums: NodeSums, l2: Array, keywords: Keywords) -> Array:
        leaves = _as_sums(*sums)
        values = call_with(solver, (leaves,), {**keywords, "reg_lambda": _per_output(l2)})
        values = _shaped("leaf_solver", values, leaves.gradient.shape, l2.dtype)
        return values.T.reshape(width, n_nodes)

    dtype = sizes.rows.dtype
    keywords = sizes.keywords | {"leaf": np.zeros(sizes.n_rows, np.int32), "output": np.int32(0)}
    sums = _example_sums(width, is_full, (n_nodes,), dtype)
    traced = _traced("leaf_solver", call, sums, np.zeros(width, dtype), keywords)
    return LeafSolver(traced, sizes.n_rows)


def freeze_params_rule(
    objective: Objective, data: Targets, rows: Rows
) -> tuple[ParamsRule, OptimiserState]:
    """Make the rule that trains the loss's own parameters, and its first state."""
    if objective.params is None:
        return NoParams(), ()
    if callable(objective.params_update):
        return _freeze_params_update(objective, objective.params_update, data, rows), ()
    return _freeze_optimiser(objective, rows.dtype)


def _freeze_params_update(
    objective: Objective, update: Callable[..., PyTree], data: Targets, rows: Rows
) -> ParamsFromFunction:
    template = objective.params
    if data.sample_weight is not None and not keywords_taken(update, [SAMPLE_WEIGHT], 3):
        raise ValueError("the rows are weighted, so params_update must take sample_weight")

    def call(params: LossParams, margins: Margins, y: Array, keywords: Keywords) -> LossParams:
        arguments = (unflatten(template, params), as_prediction(margins), y)
        updated = call_with(update, arguments, keywords)
        if jax.tree.map(np.shape, updated) != jax.tree.map(np.shape, template):
            raise ValueError(
                "params_update must return parameters shaped like the ones that it gets"
            )
        return jnp.asarray(flatten(updated, jnp), rows.dtype)

    margins = np.zeros((objective.n_outputs, len(data)), rows.dtype)
    params = first_params(objective, rows.dtype)
    traced = Traced(call, params, *without_padding(rows, margins, len(data)))
    return ParamsFromFunction(traced, len(data))


def _freeze_optimiser(
    objective: Objective, dtype: np.dtype
) -> tuple[ParamsOptimiser, OptimiserState]:
    import optax  # slow to import, and needed only here

    template = objective.params
    optimiser = objective.params_update or optax.adam(_DEFAULT_PARAMS_RATE)
    params = first_params(objective, dtype)
    leaves, structure = jax.tree.flatten(optimiser.init(unflatten(template, jnp.asarray(params))))
    first_state: Any = tuple(np.array(leaf) for leaf in leaves)

    def descend(
        params: LossParams, gradient: LossParams, state: OptimiserState
    ) -> tuple[LossParams, OptimiserState]:
        current = unflatten(template, params)
        gradients = unflatten(template, gradient)
        steps, after = optimiser.update(gradients, jax.tree.unflatten(structure, state), current)
        updated = params + jnp.asarray(flatten(steps, jnp), dtype)
        pairs = zip(jax.tree.leaves(after), state, strict=True)
        return updated, tuple(jnp.asarray(new, old.dtype) for new, old in pairs)

    return ParamsOptimiser(Traced(descend, params, params, first_state)), first_state
