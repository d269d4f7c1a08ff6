"""The parts of a round that a user can replace with functions. `docs/parts.md` has the contracts.

Each is frozen as a loss is, and compiled into the round. It sees the real rows, without padding.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives.bound import Margins, Rows
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import call_with
from jaxboost.objectives.tracing import Traced


class Sums(NamedTuple):
    """Weighted sums over the rows of a node. A tree that outputs share has an entry for each."""

    gradient: Float[Array, "*entries"]
    curvature: Float[Array, "*entries"]
    count: Float[Array, "*nodes"]  # type: ignore[assignment]  # of rows, whatever their weights


def _frozen(name: str, function: Callable[..., Any], *examples: Any) -> Traced:
    try:
        return Traced(function, *examples)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"{name} uses NumPy or Python's `if` on its arguments; use jax.numpy instead"
        ) from error


def _shaped(name: str, found: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    if isinstance(found, tuple) or np.shape(found) not in ((), shape):
        got = "a tuple" if isinstance(found, tuple) else np.shape(found)
        raise ValueError(f"{name} must return shape {shape}, not {got}")
    return jnp.broadcast_to(jnp.asarray(found, dtype), shape)


def _padded(values: Array, n_rows: int) -> Array:
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, n_rows - values.shape[-1])])


def row_keywords(rows: Rows, margins: Margins, round_: Any, n_rows: int) -> dict[str, Any]:
    """What any part that sees the rows may name in its signature."""
    columns = {
        **rows.extras,
        "pred": as_prediction(margins),
        "y": rows.y,
        "weight": rows.weight.astype(rows.dtype),
    }
    return {**rows.hyper, **{name: own[:n_rows] for name, own in columns.items()}, "round": round_}


@dataclasses.dataclass(frozen=True)
class RowPart:
    """A function of every row's gradient and curvature, whose results have rows last."""

    function: Traced
    n_rows: int

    def __call__(
        self, rows: Rows, margins: Margins, round_: Array, g: Margins, h: Margins, *others: Any
    ) -> Any:
        keywords = row_keywords(rows, margins, round_, self.n_rows)
        found = self.function(g[:, : self.n_rows], h[:, : self.n_rows], keywords, *others)
        return jax.tree.map(lambda own: _padded(own, margins.shape[1]), found)


def _row_part(
    name: str, call: Callable[..., Any], rows: Rows, n_rows: int, n_outputs: int, *others: Any
) -> RowPart:
    terms = np.broadcast_to(rows.dtype.type(0), (n_outputs, n_rows))
    keywords = row_keywords(rows, terms, np.int32(0), n_rows)  # type: ignore[arg-type]
    return RowPart(_frozen(name, call, terms, terms, keywords, *others), n_rows)


def freeze_update(rule: Callable[..., Any], rows: Rows, n_rows: int, n_outputs: int) -> RowPart:
    def call(g: Margins, h: Margins, keywords: Mapping[str, Any]) -> list[Margins]:
        found = call_with(rule, (as_prediction(g), as_prediction(h)), keywords)
        if not isinstance(found, tuple) or len(found) not in (2, 3):
            raise ValueError("update must return (g, h), or (g, h for splits, h for leaves)")
        shape = as_prediction(g).shape
        return [_shaped("update", own, shape, g.dtype).T.reshape(g.shape) for own in found]

    return _row_part("update", call, rows, n_rows, n_outputs)


def freeze_sampler(sampler: Callable[..., Any], rows: Rows, n_rows: int, n_outputs: int) -> RowPart:
    def call(g: Margins, h: Margins, keywords: Any, seed: Array, subsample: Array) -> Array:
        arguments = (jax.random.key(seed), as_prediction(g), as_prediction(h))
        found = call_with(sampler, arguments, {**keywords, "subsample": subsample})
        return _shaped("row_sampler", found, (n_rows,), g.dtype)

    return _row_part("row_sampler", call, rows, n_rows, n_outputs, np.uint32(0), rows.dtype.type(1))


def _as_sums(gradient: Array, curvature: Array, count: Array) -> Sums:
    """From outputs first, as the trees hold them, to outputs last or absent."""
    if len(gradient) == 1:
        return Sums(gradient[0], curvature.reshape(count.shape), count)
    return Sums(gradient.T, curvature.T, count)


def _per_output(penalty: Float[Array, " width"]) -> Array:
    return penalty[0] if len(penalty) == 1 else penalty


def _example_sums(width: int, is_full: bool, nodes: tuple[int, ...], dtype: Any) -> tuple[Any, ...]:
    shapes = [(width, *nodes), ((width, width) if is_full else (width,)) + nodes, nodes]
    return tuple(np.zeros(shape, dtype) for shape in shapes)


def freeze_criterion(criterion: Callable[..., Any], width: int, is_full: bool) -> Traced:
    """A function of one candidate's two sides, each `(G, H, count)`, and of λ."""

    def call(left: Any, right: Any, l2: Array) -> Array:
        sides = (_as_sums(*left), _as_sums(*right))
        found = call_with(criterion, sides, {"reg_lambda": _per_output(l2)})
        return _shaped("split_criterion", found, (), np.float32)

    side = _example_sums(width, is_full, (), np.float32)
    return _frozen("split_criterion", call, side, side, np.zeros(width, np.float32))


def counts_rows(criterion: Traced) -> bool:
    """Counting doubles the cost of histograms, so it is done only for a criterion that asks."""
    return criterion.uses_argument(2) or criterion.uses_argument(5)


@dataclasses.dataclass(frozen=True)
class LeafSolver:
    """A function of `(G, H, count)` for every node, λ, and keywords that describe the rows."""

    function: Traced
    n_rows: int

    def __call__(self, sums: Any, l2: Array, keywords: Mapping[str, Any], leaves: Array) -> Array:
        return self.function(sums, l2, {**keywords, "leaf": leaves[: self.n_rows]})


def freeze_solver(
    solver: Callable[..., Any],
    rows: Rows,
    n_rows: int,
    n_outputs: int,
    shape: tuple[int, int],
    is_full: bool,
) -> LeafSolver:
    """`shape` is that of one tree's values: its width and its nodes."""

    def call(sums: Any, l2: Array, keywords: Mapping[str, Any]) -> Array:
        leaves = _as_sums(*sums)
        found = call_with(solver, (leaves,), {**keywords, "reg_lambda": _per_output(l2)})
        return _shaped("leaf_solver", found, leaves.gradient.shape, l2.dtype).T.reshape(shape)

    margins: Any = np.broadcast_to(rows.dtype.type(0), (n_outputs, n_rows))
    keywords = row_keywords(rows, margins, np.int32(0), n_rows)
    keywords |= {"leaf": np.zeros(n_rows, np.int32), "output": np.int32(0)}
    sums = _example_sums(shape[0], is_full, shape[1:], rows.dtype)
    l2 = np.zeros(shape[0], rows.dtype)
    return LeafSolver(_frozen("leaf_solver", call, sums, l2, keywords), n_rows)
