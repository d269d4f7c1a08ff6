"""Cheap checks, made before every fit, for losses that would train wrongly without a sign."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array

from jaxboost.data.targets import Targets
from jaxboost.native.xla import protected_jit
from jaxboost.objectives.bound import (
    VALUE_ONLY,
    WITH_GRADIENT,
    FrozenLoss,
    Rows,
    first_params,
    group_inputs,
    trace_group,
)
from jaxboost.objectives.expansion import FrozenUnit
from jaxboost.objectives.objective import GROUP, PARAMS, RESERVED_KEYWORDS, Objective


def check_keywords(
    objective: Objective, data: Targets, taken_elsewhere: Collection[str] = ()
) -> None:
    hyper = set(objective.hyper or {})
    if shared := hyper & set(data.extras):
        raise ValueError(f"{min(shared)!r} is both an extra and a hyper entry")
    offered = hyper | set(data.extras)
    if reserved := offered & set(RESERVED_KEYWORDS):
        raise ValueError(
            f"{min(reserved)!r} has a meaning of its own; give the extra or hyper entry another "
            "name"
        )
    offered |= {GROUP} if data.group is not None and objective.coupling != "group" else set()
    offered |= set() if objective.params is None else {PARAMS}
    if unused := offered.difference(objective.names_taken(offered - {GROUP}), taken_elsewhere):
        raise ValueError(
            f"nothing takes {min(unused)!r}: name it in the signature of the loss, the link or a "
            "metric"
        )


@protected_jit
def _value_and_gradient(unit: FrozenUnit, *arguments: Any) -> tuple[Array, Array]:
    terms = unit(WITH_GRADIENT, *arguments)
    return terms.value, terms.gradient


@protected_jit
def _index_error(unit: FrozenUnit, *arguments: Any) -> checkify.Error:
    value = functools.partial(unit, VALUE_ONLY)
    error, _ = checkify.checkify(value, checkify.index_checks)(*arguments)
    return error


def _check_indices(objective: Objective, unit: FrozenUnit, data: Targets, rows: Rows) -> None:
    """JAX clamps an index that is out of range. Try the rows with the extreme labels and extras."""
    counted = np.arange(len(data))[data.counted]
    columns = [
        np.asarray(column)[counted].reshape(len(counted), -1)
        for column in (rows.y, *rows.extras.values())
    ]
    extremes = {
        int(counted[pick(column) // column.shape[1]])
        for column in columns
        for pick in (np.argmax, np.argmin)
    }
    for row in sorted(extremes):
        if _index_error(unit, *_row_at_zero(objective, rows, row)).get() is not None:
            raise ValueError(
                f"the loss indexes out of range in row {row}, where y is {data.y[row]}. Classes "
                f"must be numbered from 0 to n_outputs - 1, and n_outputs is {objective.n_outputs}"
            )


def _row_at_zero(objective: Objective, rows: Rows, row: int) -> tuple[Any, ...]:
    """Gather the arguments of one row's loss, with margins of 0."""
    keywords = {**rows.hyper, **{name: column[row] for name, column in rows.extras.items()}}
    margins = np.zeros(objective.n_outputs, rows.dtype)
    return margins, rows.y[row], keywords, first_params(objective, rows.dtype)


def _check_classes(objective: Objective, unit: FrozenUnit, data: Targets, rows: Rows) -> None:
    """One-hot encoding hides a class out of range, but its row stops looking like a softmax."""

    def is_softmax_row(row: int) -> bool:
        _, gradient = jax.device_get(_value_and_gradient(unit, *_row_at_zero(objective, rows, row)))
        return bool(abs(gradient.sum()) < 1e-4 * np.abs(gradient).sum())

    counted = np.arange(len(data))[data.counted]
    y = data.y[counted]
    inside = np.isin(y, range(objective.n_outputs))
    outside = (y >= objective.n_outputs) | (y < 0)
    if not (inside.any() and outside.any() and (y % 1 == 0).all()):
        return
    row = int(counted[np.argmax(outside)])
    _, firsts = np.unique(y[inside], return_index=True)
    if all(map(is_softmax_row, counted[inside][firsts])) and not is_softmax_row(row):
        raise ValueError(
            f"y is {data.y[row]} in row {row}, but classes must be numbered from 0 to n_outputs - "
            f"1, and n_outputs is {objective.n_outputs}"
        )


def _check_mask(objective: Objective, loss: FrozenLoss, rows: Rows) -> None:
    """Compare the loss of some padded groups with that of the same rows alone."""
    assert rows.groups is not None
    unit, bucket = max(
        zip(loss.units, rows.groups.buckets, strict=True), key=lambda pair: (~pair[1].mask).sum()
    )
    all_members, masks = np.asarray(bucket.rows), np.asarray(bucket.mask)
    sizes = masks.sum(axis=1)
    padded = sizes[sizes < masks.shape[1]]
    if not padded.size:
        return
    size = np.sort(padded)[len(padded) // 2]
    dtype = rows.dtype
    margins = (
        np.random.default_rng(0)
        .uniform(0.5, 1.5, (objective.n_outputs, masks.shape[1]))
        .astype(dtype)
    )
    params = first_params(objective, dtype)
    alone = trace_group(objective, rows, all_members[0, :size], needs_curvature=False)
    for members, mask in zip(all_members[sizes == size][:16], masks[sizes == size], strict=False):
        value, gradient = _value_and_gradient(
            unit, margins, *group_inputs(rows, members, mask), params
        )
        inputs = group_inputs(rows, members[:size], mask[:size])
        true_value, true_gradient = _value_and_gradient(alone, margins[:, :size], *inputs, params)
        gradient = np.asarray(gradient)[:, :size]
        scale = np.abs(true_gradient).max()
        same_value = np.allclose(value, true_value, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
        if not (
            same_value and np.allclose(gradient, true_gradient, atol=1e-3 * scale, equal_nan=True)
        ):
            raise ValueError(
                "the loss changes when a group is padded; it must ignore the rows where `mask` is "
                "False"
            )


def screen(objective: Objective, loss: FrozenLoss, data: Targets, rows: Rows) -> None:
    if rows.groups is not None:
        _check_mask(objective, loss, rows)
        return
    if objective.check_labels is not None:
        return
    if loss.units[0].traced.indexes_by_data:
        _check_indices(objective, loss.units[0], data, rows)
    if objective.n_outputs > 1 and data.y.ndim == 1:
        _check_classes(objective, loss.units[0], data, rows)
