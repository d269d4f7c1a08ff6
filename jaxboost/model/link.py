"""Turning margins into predictions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.arrays import for_device, refuse_rows
from jaxboost.objectives.bound import Rows
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.links import NAMED_LINKS, name_of
from jaxboost.objectives.objective import Objective, RowFunction, call_with, keywords_taken
from jaxboost.objectives.parameters import flatten, with_params
from jaxboost.objectives.tracing import Traced

_BATCH_SIZES = (64, 1024, 8192, 65536)  # few, since each is compiled separately


class Link(NamedTuple):
    """An inverse link. `function` is None if the model was loaded without it."""

    function: RowFunction | None
    hyper: Mapping[str, np.ndarray]
    extras: Mapping[str, np.ndarray]  # no rows, but the shapes and types of those that it takes
    probe: np.ndarray | None = None  # what a user's link gives for fixed inputs; files keep this

    @property
    def name(self) -> str | None:
        return name_of(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name or cloudpickle.dumps(self.function), *self[1:])


def _unpickled(function: str | bytes, *fields: Any) -> Link:
    is_named = isinstance(function, str)
    return Link(NAMED_LINKS[str(function)] if is_named else cloudpickle.loads(function), *fields)


def link_of(objective: Objective, rows: Rows) -> Link | None:
    function = objective.inverse_link
    if function is None:
        return None
    hyper = {
        name: np.asarray(rows.hyper[name])
        for name in sorted(keywords_taken(function, rows.hyper, 1))
    }
    taken = sorted(keywords_taken(function, rows.extras, 1))
    return Link(function, hyper, {name: np.asarray(rows.extras[name])[:0].copy() for name in taken})


def apply_link(row: Traced, margins: Array, extras: Any, hyper: Any, params: Array) -> Array:
    return jax.vmap(lambda margin, own: row(margin, {**hyper, **own}, params))(margins, extras)


@functools.lru_cache(maxsize=32)
def _compiled(row: Traced) -> Callable[..., Array]:
    return jax.jit(functools.partial(apply_link), static_argnums=0)


@functools.lru_cache(maxsize=32)
def _plain(function: RowFunction, n_outputs: int, dtype: np.dtype) -> Traced:
    """A library's link cannot be edited, so one trace serves every model."""
    examples: Any = np.zeros(n_outputs, dtype), {}, np.zeros(0, dtype)
    return Traced(lambda margin, *_: function(as_prediction(margin)), *examples)


class FrozenLink:
    """A link as it was when this was made, so that later edits to globals do not change a model."""

    def __init__(self, link: Link, params_template: Any, n_outputs: int, dtype: np.dtype) -> None:
        if link.function is None:
            raise ValueError(
                "this model's inverse link is your own function, which its file does not hold; "
                "load it with jb.load(path, objective=jb.Objective(loss, inverse_link=link)), or "
                "predict with output_margin=True"
            )
        self.link, function = link, link.function

        def predict(
            margin: Float[Array, " outputs"], keywords: Mapping[str, Array], params: Array
        ) -> Array:
            offered = with_params(keywords, params_template, params)
            return jnp.asarray(call_with(function, (as_prediction(margin),), offered))

        def trace(types: Mapping[str, np.dtype]) -> Traced:
            if link.name and not (link.extras or link.hyper) and params_template is None:
                return _plain(function, n_outputs, dtype)
            row = {name: np.zeros(own.shape[1:], types[name]) for name, own in link.extras.items()}
            params = flatten(params_template).astype(dtype)
            return Traced(predict, np.zeros(n_outputs, dtype), {**link.hyper, **row}, params)

        # An exposure that was whole in training may be fractional later, but an index may not.
        self._types = dict.fromkeys(link.extras, dtype)
        try:
            self.row = trace(self._types)
        except (TypeError, ValueError):
            self._types = {name: own.dtype for name, own in link.extras.items()}
            self.row = trace(self._types)

    def _checked(self, name: str, given: np.ndarray | None) -> np.ndarray:
        like = self.link.extras[name]
        if given is None:
            raise ValueError(f"the inverse link needs extras[{name!r}]")
        if given.shape[1:] != like.shape[1:]:
            raise ValueError(
                f"extras[{name!r}] has rows of shape {given.shape[1:]}, but {like.shape[1:]} in "
                "training"
            )
        if self._types[name].kind == "i":
            refuse_rows(f"extras[{name!r}]", given, given % 1 != 0, "the link needs whole numbers")
        return given.astype(self._types[name])

    def checked(self, extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {name: self._checked(name, extras.get(name)) for name in self.link.extras}

    def in_jax(self, margins: Array, extras: Mapping[str, Any], params: Any) -> Array:
        if absent := set(self._types) - set(extras):
            raise ValueError(f"the inverse link needs extras[{min(absent)!r}]")
        columns = {name: jnp.asarray(extras[name], own) for name, own in self._types.items()}
        return _compiled(self.row)(self.row, margins.T, columns, self.link.hyper, params)

    def __call__(
        self,
        margins: Float[np.ndarray, "outputs rows"],
        extras: Mapping[str, Any],
        params: Float[np.ndarray, " params"],
    ) -> np.ndarray:
        columns = self.checked(extras)
        row, n_rows = self.row, margins.shape[1]
        size = next((size for size in _BATCH_SIZES if 2 * size >= n_rows), _BATCH_SIZES[-1])
        predictions = np.empty((n_rows, *row.result_shapes.shape), row.result_shapes.dtype)
        for start in range(0, n_rows, size):
            pad = functools.partial(_batch, start=start, size=size)
            batch = _compiled(row)(
                row, pad(margins.T), jax.tree.map(pad, columns), self.link.hyper, params
            )
            predictions[start : start + size] = np.asarray(batch)[: n_rows - start]
        return predictions


def _batch(column: np.ndarray, start: int, size: int) -> np.ndarray:
    return for_device(column[start : start + size], size, column.dtype)
