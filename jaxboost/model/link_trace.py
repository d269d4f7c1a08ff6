"""An inverse link as JAX traced it, which later edits to variables cannot reach."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.links import name_of
from jaxboost.objectives.objective import ParamsTree, RowFunction, call_with
from jaxboost.objectives.parameters import flatten, with_params
from jaxboost.objectives.tracing import Traced

RowExtras = Mapping[str, np.ndarray]  # no rows, but the shapes and types of a link's extras


class RowInputs(NamedTuple):
    """What a trace takes for one row."""

    margin: Float[np.ndarray, " outputs"]
    keywords: dict[str, np.ndarray]  # `hyper` entries and extras
    params: Float[np.ndarray, " params"]


class LinkTrace:
    """`function(margin, keywords, params)`, traced for inputs like `example`."""

    def __init__(
        self,
        function: Callable[..., Array],
        example: RowInputs,
        extra_types: Mapping[str, np.dtype],
    ) -> None:
        self.row = Traced(function, example.margin, example.keywords, example.params)
        self.example = example
        self.extra_types = extra_types

    @property
    def digest(self) -> str:
        """A hash of what the trace computes."""
        return self.row.digest

    def in_precision(self, dtype: np.dtype) -> "LinkTrace":
        """Adapt the trace to margins of another type, as when a model is continued in float64."""
        traced_dtype = self.example.margin.dtype
        if dtype == traced_dtype:
            return self

        def converted(margin: Array, keywords: Mapping[str, Array], params: Array) -> Array:
            return self.row(margin.astype(traced_dtype), keywords, params.astype(traced_dtype))

        example = self.example._replace(
            margin=self.example.margin.astype(dtype), params=self.example.params.astype(dtype)
        )
        return LinkTrace(converted, example, self.extra_types)

    @functools.cached_property
    def saved(self) -> "SavedTrace":
        """A form that can be pickled, as a jaxpr cannot."""
        example = self.example
        try:
            with jax.enable_x64(example.margin.dtype == np.float64):
                export = jax.export.export(jax.jit(self.row.__call__))
                exported = export(example.margin, example.keywords, example.params)
            # Its own `serialize` would add a dependency, and only this version will read it.
            program = cloudpickle.dumps(dataclasses.replace(exported, _get_vjp=None))
        except (NotImplementedError, ValueError):  # it calls back into Python, for instance
            program = None
        return SavedTrace(
            digest=self.digest,
            program=program,
            made_by=_jax_in_use(),
            example=example,
            extra_types=self.extra_types,
        )


def _jax_in_use() -> str:
    return f"{jax.__version__} {jax.default_backend()}"


class SavedTrace(NamedTuple):
    """A trace in a pickle. Its program is needed only if the function no longer has its digest."""

    digest: str
    program: bytes | None
    made_by: str  # the version and platform of JAX
    example: RowInputs
    extra_types: Mapping[str, np.dtype]

    @property
    def is_usable(self) -> bool:
        """Whether there is a program, and this JAX can run it."""
        return self.program is not None and self.made_by == _jax_in_use()

    def restored(self) -> LinkTrace:
        """Return a trace that runs the saved program."""
        # An exported program has no rule for `vmap`, and so takes a row at a time.
        function = jax.custom_batching.sequential_vmap(cloudpickle.loads(self.program).call)
        trace = LinkTrace(function, self.example, self.extra_types)
        # A jaxpr shows such a program only by its name and shapes.
        trace.row.digest = f"exported {self.digest}"
        trace.saved = self
        return trace


@functools.lru_cache(maxsize=32)
def _trace_named_link(function: RowFunction, n_outputs: int, dtype: np.dtype) -> LinkTrace:
    """Trace a named link that takes no keywords. It cannot be edited, so one trace serves all."""
    example = RowInputs(margin=np.zeros(n_outputs, dtype), keywords={}, params=np.zeros(0, dtype))
    return LinkTrace(lambda margin, *_: function(as_prediction(margin)), example, {})


def trace_link(
    function: RowFunction,
    hyper: Mapping[str, np.ndarray],
    extras: RowExtras,
    params_template: ParamsTree,
    n_outputs: int,
    dtype: np.dtype,
) -> LinkTrace:
    """Trace an inverse link as it is now."""
    if name_of(function) and not (extras or hyper) and params_template is None:
        return _trace_named_link(function, n_outputs, dtype)

    def predict(
        margin: Float[Array, " outputs"], keywords: Mapping[str, Array], params: Array
    ) -> Array:
        offered = with_params(keywords, params_template, params)
        return jnp.asarray(call_with(function, (as_prediction(margin),), offered))

    def trace(extra_types: Mapping[str, np.dtype]) -> LinkTrace:
        row = {name: np.zeros(like.shape[1:], extra_types[name]) for name, like in extras.items()}
        params = flatten(params_template).astype(dtype)
        example = RowInputs(
            margin=np.zeros(n_outputs, dtype), keywords={**hyper, **row}, params=params
        )
        return LinkTrace(predict, example, extra_types)

    # An exposure that was whole in training may be fractional later, but an index may not.
    try:
        return trace(dict.fromkeys(extras, dtype))
    except (TypeError, ValueError):
        return trace({name: like.dtype for name, like in extras.items()})
