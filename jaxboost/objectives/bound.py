"""A loss bound to a set of rows."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, Real

from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.objectives import hessians
from jaxboost.objectives.expansion import Expansion, FrozenUnit, trace_expansion
from jaxboost.objectives.groups import Bucket, Groups, lay_out
from jaxboost.objectives.objective import MASK, SAMPLE_WEIGHT, Objective, keywords_taken
from jaxboost.objectives.parameters import flatten

Margins = Float[Array, "outputs rows"]
LossParams = Float[Array, " params"]

# How many of an `Expansion`'s terms to compute.
VALUE_ONLY, WITH_GRADIENT, ALL_TERMS = 1, 2, 4

MODEST_MARGIN = 4.0  # how far a loss with an open loop is explored
NEARLY_ZERO = 1e-30

_NARROW = 1e-4  # of a number's size; float32 keeps three digits of a difference this small
_NARROW_SHARE = 0.02
_INTERVAL_SAMPLE = 1024
_MOST_BOUND_COLUMNS = 8  # more labels and extras than this are a vector, and not bounds


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """Which rows these are, inside `shard_map`."""

    numbers: Int32[Array, " rows"]
    axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    n_padded: int = dataclasses.field(metadata={"static": True})  # of all rows, on one device


class Rows(NamedTuple):
    """What the loss sees of a data set. Padding has weight 0."""

    y: Real[Array, "rows *label"]
    weight: Real[Array, " rows"]  # bytes of 1 or 0 if there are none, or the loss weighs the rows
    extras: Mapping[str, Array]
    hyper: Mapping[str, Array]
    groups: Groups | None
    total_weight: Float[Array, ""]
    row_weight: Float[Array, ""]  # what counts as one row: 1, or the mean weight if that is less
    shard: Shard | None = None

    @property
    def dtype(self) -> np.dtype:
        """The precision of training."""
        return self.total_weight.dtype

    def without_columns(self) -> "Rows":
        """Keep only what is not an entry for each row."""
        nothing: Any = None
        return self._replace(y=nothing, weight=nothing, extras=nothing)

    @property
    def loss_divisor(self) -> Any:
        """Turns the total loss into the mean over rows or groups."""
        if self.groups is None:
            return self.total_weight
        return sum(len(bucket.rows) for bucket in self.groups.buckets)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrozenLoss:
    """An objective's expansion, traced for a row or for each bucket of groups."""

    units: tuple[FrozenUnit, ...]

    @property
    def has_matrices(self) -> bool:
        shapes = self.units[0].traced.result_shapes
        return bool(shapes.curvature.ndim > shapes.gradient.ndim)

    @property
    def has_open_loop(self) -> bool:
        """Whether the time that the loss takes can depend on the margins, as a solver's does."""
        return self.units[0].traced.has_open_loop

    @property
    def n_equations(self) -> int:
        return sum(unit.traced.n_equations for unit in self.units)

    @property
    def literal_bytes(self) -> bytes:
        """The numbers that are written in the loss."""
        return b"".join(np.asarray(literals).tobytes() for literals in jax.tree.leaves(self))

    def work(self, rows: Rows, n_rows: int) -> float:
        """Estimate the arithmetic operations that all terms take, for so many of the rows."""
        if rows.groups is None:
            return n_rows * self.units[0].traced.work
        pairs = zip(self.units, rows.groups.buckets, strict=True)
        return sum(len(bucket.rows) * unit.traced.work for unit, bucket in pairs)

    def expand(
        self, rows: Rows, margins: Margins, params: LossParams, n_terms: int = ALL_TERMS
    ) -> Expansion:
        """Compute each row's first terms, before weighting. The others are None.

        Rows of weight 0 get 0. A group's value, and its gradient for the parameters, are entered
        under its first row.
        """
        units = [functools.partial(unit, n_terms) for unit in self.units]
        if rows.groups is None:

            def row(margin: Array, y: Array, extras: Mapping[str, Array]) -> Expansion:
                return units[0](margin, y, {**rows.hyper, **extras}, params)

            terms = jax.vmap(row, (1, 0, 0), -1)(margins, rows.y, rows.extras)
        else:
            pairs = zip(units, rows.groups.buckets, strict=True)
            parts = [_expand_bucket(unit, bucket, rows, margins, params) for unit, bucket in pairs]
            places = rows.groups.places
            terms = jax.tree.map(lambda *pieces: jnp.concatenate(pieces, -1)[..., places], *parts)
        return jax.tree.map(
            lambda term: jnp.where(jnp.broadcast_to(rows.weight > 0, term.shape), term, 0), terms
        )

    def expand_off_zero(
        self, rows: Rows, margins: Margins, params: LossParams, n_terms: int
    ) -> Expansion:
        """Compute `expand` with margins of 0 moved by next to nothing.

        Fits often start at 0, where a smooth loss that is written with `maximum` and `abs` has
        kinks that cancel, and automatic derivatives that do not.
        """
        nudged = margins + jnp.where(margins == 0, NEARLY_ZERO, 0).astype(margins.dtype)
        return self.expand(rows, nudged, params, n_terms)

    def hessian_product(
        self, rows: Rows, margins: Margins, params: LossParams, direction: Margins
    ) -> Margins:
        """Multiply the Hessian of the total loss, over all rows, by a direction."""

        def gradient(margins: Margins) -> Margins:
            return self.expand_off_zero(rows, margins, params, WITH_GRADIENT).gradient

        if hessians.has_forward_mode(gradient, margins):
            _, product = jax.jvp(gradient, (margins,), (direction,))
            return product
        return hessians.difference_product(gradient, margins, direction)


def group_inputs(rows: Rows, members: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
    """One group's labels and keywords."""
    return rows.y[members], {
        **rows.hyper,
        MASK: mask,
        **{name: column[members] for name, column in rows.extras.items()},
    }


def _expand_bucket(
    unit: Callable[..., Expansion], bucket: Bucket, rows: Rows, margins: Margins, params: LossParams
) -> Expansion:
    def group(members: Array, mask: Array) -> Expansion:
        terms = unit(margins[:, members], *group_inputs(rows, members, mask), params)
        is_first = jnp.arange(len(members)) == 0
        terms = terms._replace(value=jnp.where(is_first, terms.value, 0))
        if terms.params_gradient is None:
            return terms
        under_first = jnp.where(is_first[None], terms.params_gradient[:, None], 0)
        return terms._replace(params_gradient=under_first)

    terms = jax.vmap(group, out_axes=-2)(*bucket)
    return jax.tree.map(lambda term: term.reshape(*term.shape[:-2], bucket.mask.size), terms)


def _has_narrow_intervals(columns: list[np.ndarray]) -> bool:
    """Whether two numbers of one row, such as the bounds of an interval, all but coincide.

    A loss that subtracts functions of the two would be left with few of float32's digits, or none.
    """
    widths = [math.prod(column.shape[1:]) for column in columns]
    if not 2 <= sum(widths) <= _MOST_BOUND_COLUMNS:
        return False
    stride = 1 + len(columns[0]) // _INTERVAL_SAMPLE
    samples = [column[::stride].reshape(len(column[::stride]), -1) for column in columns]
    table = np.sort(np.hstack(samples).astype(np.float64), axis=1)
    with np.errstate(invalid="ignore"):
        gaps = np.diff(table, axis=1)
        is_narrow = (gaps > 0) & (gaps < _NARROW * np.abs(table[:, 1:]))
    # Unrelated columns also come that close, by chance, but far more rarely.
    return bool(is_narrow.any(axis=1).mean() > _NARROW_SHARE)


def precision_for(data: Targets) -> np.dtype:
    """float32, unless JAX is in x64 mode or float32 would lose what the loss needs to see."""
    seen = [column[data.counted] for column in (data.y, *data.extras.values())]
    offsets = [] if data.base_margin is None else [data.base_margin[data.counted]]
    is_wide = (
        jax.enable_x64.value
        or any(map(arrays.float32_would_blur, seen + offsets))
        or _has_narrow_intervals(seen)
    )
    return np.dtype(np.float64 if is_wide else np.float32)


def _groups(objective: Objective, data: Targets, n_rows: int) -> Groups:
    counted = np.arange(len(data))[data.counted]
    if objective.coupling == "all":
        # Sampling draws rows, since there is only the one group.
        ids: Any = np.arange(n_rows, dtype=np.int32)
        return lay_out(counted, np.zeros_like(counted), n_rows)._replace(ids=ids)
    if data.group is None:
        raise ValueError("the loss couples the rows of a group, so the data needs group=")
    groups = lay_out(counted, data.group[counted], n_rows)
    if not all(bucket.mask.all() for bucket in groups.buckets) and not keywords_taken(
        objective.loss, [MASK], 2
    ):
        raise ValueError(
            "groups differ in size and so are padded: the loss must take `mask`, and ignore rows "
            "where it is False"
        )
    return groups


def _has_unit_weight_by_default(objective: Objective) -> bool:
    """A loss that says `sample_weight=1` is spared an array of ones, and the work of weighing."""
    parameter = inspect.signature(objective.loss).parameters.get(SAMPLE_WEIGHT)
    return parameter is not None and type(parameter.default) is int and parameter.default == 1


def make_rows(
    objective: Objective,
    data: Targets,
    weight: np.ndarray | None,
    peers: Sequence[Targets],
    dtype: np.dtype,
    wanted: Collection[str] = (),
) -> Rows:
    """Padded NumPy arrays, in types common to all `peers`, with the extras of the first.

    Extras that the objective does not take are left out, unless they are `wanted`.
    """
    if objective.check_labels is not None:
        needed = objective.check_labels.__doc__ or "other labels"
        data.check_labels(objective.check_labels(data.y), f"the objective needs {needed}")
    n_rows = data.n_padded
    groups = None

    def padded(values: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
        return arrays.for_device(
            values, n_rows, arrays.device_dtype(np.result_type(*others), dtype), values[0]
        )

    names = objective.names_taken(peers[0].extras).union(wanted)
    extras = {
        name: padded(data.extras[name], [peer.extras[name] for peer in peers]) for name in names
    }
    if weight is None:
        weights = (np.arange(n_rows, dtype=np.int32) < len(data)).view(np.uint8)
    else:
        weights = arrays.for_device(weight, n_rows, dtype)
    if objective.coupling != "row":
        if keywords_taken(objective.loss, [SAMPLE_WEIGHT], 2):
            if weight is not None or not _has_unit_weight_by_default(objective):
                extras[SAMPLE_WEIGHT] = weights.astype(dtype)
        elif weight is not None:
            raise ValueError(
                "a loss that couples rows must weigh them itself: it needs a `sample_weight` "
                "argument"
            )
        groups = _groups(objective, data, n_rows)
        weights = (weights > 0).view(np.uint8)
    total = weights.sum(dtype=np.float64)
    if not 0 < total < np.finfo(np.float32).max:
        raise ValueError("sample_weight is too large or too small for float32; rescale it")
    hyper = {
        name: arrays.as_numbers(f"hyper[{name!r}]", value).astype(dtype)
        for name, value in (objective.hyper or {}).items()
    }
    row_weight = min(1, total / np.count_nonzero(weights))
    y = padded(data.y, [peer.y for peer in peers])
    on_host: dict[str, Any] = {"y": y, "weight": weights, "extras": extras, "hyper": hyper}
    return Rows(
        **on_host, groups=groups, total_weight=dtype.type(total), row_weight=dtype.type(row_weight)
    )


def first_params(objective: Objective, dtype: np.dtype) -> Float[np.ndarray, " params"]:
    return flatten(objective.params).astype(dtype)


def trace_group(
    objective: Objective,
    rows: Rows,
    members: np.ndarray,
    needs_curvature: bool,
    lifts_literals: bool = True,
) -> FrozenUnit:
    """Trace the objective for groups of the size of this one."""
    margins = np.zeros((objective.n_outputs, len(members)), rows.dtype)
    y, keywords = group_inputs(rows, members, np.ones(len(members), bool))
    example = (margins, y, keywords, first_params(objective, rows.dtype))
    return trace_expansion(objective, example, needs_curvature, lifts_literals)


def freeze(
    objective: Objective, rows: Rows, needs_curvature: bool = True, lifts_literals: bool = True
) -> FrozenLoss:
    """Trace the objective, as it is now, for the NumPy arrays that `make_rows` gave."""
    if rows.groups is not None:
        examples = [np.asarray(bucket.rows[0]) for bucket in rows.groups.buckets]
        units = [
            trace_group(objective, rows, members, needs_curvature, lifts_literals)
            for members in examples
        ]
        return FrozenLoss(tuple(units))
    y, extras = jax.tree.map(lambda column: np.asarray(column[0]), (rows.y, rows.extras))
    margins = np.zeros(objective.n_outputs, rows.dtype)
    example = (margins, y, {**rows.hyper, **extras}, first_params(objective, rows.dtype))
    return FrozenLoss((trace_expansion(objective, example, needs_curvature, lifts_literals),))
