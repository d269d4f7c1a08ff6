"""Cheap checks, made before every fit, for losses that would train wrongly without a sign."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from jax.experimental import checkify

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
from jaxboost.objectives.objective import GROUP, PARAMS, RESERVED_KEYWORDS, Objective
from jaxboost.objectives.tracing import Traced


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


@functools.lru_cache(maxsize=32)
def _compiled(unit: Traced, checks_indices: bool) -> Callable[..., Any]:
    def run(unit: Traced, *arguments: Any) -> Any:
        if checks_indices:
            value = functools.partial(unit.first_results, VALUE_ONLY)
            return checkify.checkify(value, checkify.index_checks)(*arguments)
        terms = unit.first_results(WITH_GRADIENT, *arguments)
        return terms.value, terms.gradient

    return protected_jit(run, static_argnums=0)


def _check_indices(objective: Objective, unit: Traced, data: Targets, rows: Rows) -> None:
    """JAX clamps an index that is out of range. Try the rows with the extreme labels and extras."""
    counted = np.arange(len(data))[data.counted]
    columns = [
        np.asarray(own)[counted].reshape(len(counted), -1)
        for own in (rows.y, *rows.extras.values())
    ]
    extremes = {
        int(counted[pick(own) // own.shape[1]])
        for own in columns
        for pick in (np.argmax, np.argmin)
    }
    for row in sorted(extremes):
        if _evaluate_row(objective, unit, rows, row, True)[0].get() is not None:
            raise ValueError(
                f"the loss indexes out of range in row {row}, where y is {data.y[row]}. Classes "
                f"must be numbered from 0 to n_outputs - 1, and n_outputs is {objective.n_outputs}"
            )


def _evaluate_row(
    objective: Objective, unit: Traced, rows: Rows, row: int, checks_indices: bool
) -> Any:
    dtype = rows.dtype
    keywords = {**rows.hyper, **{name: own[row] for name, own in rows.extras.items()}}
    arguments = (
        np.zeros(objective.n_outputs, dtype),
        rows.y[row],
        keywords,
        first_params(objective, dtype),
    )
    return _compiled(unit, checks_indices)(unit, *arguments)


def _check_classes(objective: Objective, unit: Traced, data: Targets, rows: Rows) -> None:
    """One-hot encoding hides a class out of range, but its row stops looking like a softmax."""

    def is_softmax_row(row: int) -> bool:
        gradient = np.asarray(_evaluate_row(objective, unit, rows, row, False)[1])
        return bool(abs(gradient.sum()) < 1e-4 * np.abs(gradient).sum())

    counted = np.arange(len(data))[data.counted]
    y = data.y[counted]
    inside, outside = np.isin(y, range(objective.n_outputs)), (y >= objective.n_outputs) | (y < 0)
    if not (inside.any() and outside.any() and (y % 1 == 0).all()):
        return
    row, firsts = int(counted[np.argmax(outside)]), np.unique(y[inside], return_index=True)[1]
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
    size, dtype = np.sort(padded)[len(padded) // 2], rows.dtype
    margins = (
        np.random.default_rng(0)
        .uniform(0.5, 1.5, (objective.n_outputs, masks.shape[1]))
        .astype(dtype)
    )
    params, alone = (
        first_params(objective, dtype),
        trace_group(objective, rows, all_members[0, :size], needs_curvature=False),
    )
    for members, mask in zip(all_members[sizes == size][:16], masks[sizes == size], strict=False):
        value, gradient = _compiled(unit, False)(
            unit, margins, *group_inputs(rows, members, mask), params
        )
        inputs = group_inputs(rows, members[:size], mask[:size])
        true_value, true_gradient = _compiled(alone, False)(
            alone, margins[:, :size], *inputs, params
        )
        gradient, scale = np.asarray(gradient)[:, :size], np.abs(true_gradient).max()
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
    if loss.units[0].indexes_by_data:
        _check_indices(objective, loss.units[0], data, rows)
    if objective.n_outputs > 1 and data.y.ndim == 1:
        _check_classes(objective, loss.units[0], data, rows)
