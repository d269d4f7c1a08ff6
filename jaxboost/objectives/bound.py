"""A loss bound to a set of rows."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, Real

from jaxboost.data import arrays
from jaxboost.data.targets import Targets
from jaxboost.objectives.expansion import Expansion, trace_expansion
from jaxboost.objectives.groups import Bucket, Groups, lay_out
from jaxboost.objectives.objective import MASK, SAMPLE_WEIGHT, Objective, keywords_taken
from jaxboost.objectives.parameters import flatten
from jaxboost.objectives.tracing import Traced

Margins = Float[Array, "outputs rows"]
Params = Float[Array, " params"]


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

    @property
    def loss_divisor(self) -> Any:
        """Turns the total loss into the mean over rows or groups."""
        if self.groups is None:
            return self.total_weight
        return sum(len(bucket.rows) for bucket in self.groups.buckets)


@dataclasses.dataclass(frozen=True)
class FrozenLoss:
    """An objective's expansion, traced for a row or for each bucket of groups."""

    units: tuple[Traced, ...]

    @property
    def has_matrices(self) -> bool:
        shapes = self.units[0].result_shapes
        return bool(shapes.curvature.ndim > shapes.gradient.ndim)

    def expand(self, rows: Rows, margins: Margins, params: Params) -> Expansion:
        """Each row's terms, before weighting; 0 for rows of weight 0.

        A group's value and gradient for the parameters are entered under its first row.
        """
        if rows.groups is None:

            def row(margin: Array, y: Array, extras: Mapping[str, Array]) -> Expansion:
                return self.units[0](margin, y, {**rows.hyper, **extras}, params)

            terms = jax.vmap(row, (1, 0, 0), -1)(margins, rows.y, rows.extras)
        else:
            pairs = zip(self.units, rows.groups.buckets, strict=True)
            parts = [_expand_bucket(unit, bucket, rows, margins, params) for unit, bucket in pairs]
            terms = Expansion(
                *(
                    jnp.concatenate(own, -1)[..., rows.groups.places]
                    for own in zip(*parts, strict=True)
                )
            )
        return Expansion(
            *(jnp.where(jnp.broadcast_to(rows.weight > 0, term.shape), term, 0) for term in terms)
        )


def group_inputs(rows: Rows, members: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
    """One group's labels and keywords."""
    return rows.y[members], {
        **rows.hyper,
        MASK: mask,
        **{name: own[members] for name, own in rows.extras.items()},
    }


def _expand_bucket(
    unit: Traced, bucket: Bucket, rows: Rows, margins: Margins, params: Params
) -> Expansion:
    def group(members: Array, mask: Array) -> Expansion:
        value, g, h, params_gradient = unit(
            margins[:, members], *group_inputs(rows, members, mask), params
        )
        is_first = jnp.arange(len(members)) == 0
        return Expansion(
            jnp.where(is_first, value, 0),
            g,
            h,
            jnp.where(is_first[None], params_gradient[:, None], 0),
        )

    terms = jax.vmap(group, out_axes=-2)(*bucket)
    return Expansion(*(term.reshape(*term.shape[:-2], bucket.mask.size) for term in terms))


def precision_for(data: Targets) -> np.dtype:
    columns = [
        data.y,
        *data.extras.values(),
        *([] if data.base_margin is None else [data.base_margin]),
    ]
    wide = jax.enable_x64.value or any(
        arrays.float32_would_blur(column[data.counted]) for column in columns
    )
    return np.dtype(np.float64 if wide else np.float32)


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
    n_rows, groups = data.n_padded, None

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
            extras[SAMPLE_WEIGHT] = weights.astype(dtype)
        elif weight is not None:
            raise ValueError(
                "a loss that couples rows must weigh them itself: it needs a `sample_weight` "
                "argument"
            )
        groups, weights = _groups(objective, data, n_rows), (weights > 0).view(np.uint8)
    total = weights.sum(dtype=np.float64)
    if not 0 < total < np.finfo(np.float32).max:
        raise ValueError("sample_weight is too large or too small for float32; rescale it")
    hyper = {
        name: arrays.as_numbers(f"hyper[{name!r}]", value).astype(dtype)
        for name, value in (objective.hyper or {}).items()
    }
    row_weight = min(1, total / np.count_nonzero(weights))
    y = padded(data.y, [peer.y for peer in peers])
    return Rows._make(
        (y, weights, extras, hyper, groups, dtype.type(total), dtype.type(row_weight), None)
    )


def first_params(objective: Objective, dtype: np.dtype) -> Float[np.ndarray, " params"]:
    return flatten(objective.params).astype(dtype)


def trace_group(objective: Objective, rows: Rows, members: np.ndarray) -> Traced:
    margins = np.zeros((objective.n_outputs, len(members)), rows.dtype)
    inputs = group_inputs(rows, members, np.ones(len(members), bool))
    return trace_expansion(objective, margins, *inputs, first_params(objective, margins.dtype))


def freeze(objective: Objective, rows: Rows) -> FrozenLoss:
    """Trace the objective, as it is now, for the NumPy arrays that `make_rows` gave."""
    if rows.groups is not None:
        return FrozenLoss(
            tuple(
                trace_group(objective, rows, np.asarray(bucket.rows[0]))
                for bucket in rows.groups.buckets
            )
        )
    y, extras = jax.tree.map(lambda column: np.asarray(column[0]), (rows.y, rows.extras))
    margins, params = (
        np.zeros(objective.n_outputs, rows.dtype),
        first_params(objective, rows.dtype),
    )
    return FrozenLoss((trace_expansion(objective, margins, y, {**rows.hyper, **extras}, params),))
