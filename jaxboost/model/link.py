"""Turning margins into predictions, by an inverse link that stays as it was in training."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.arrays import for_device, refuse_rows
from jaxboost.model.link_trace import LinkTrace, RowExtras, SavedTrace, trace_link
from jaxboost.native.xla import is_forked, protected_jit, refuse_if_forked
from jaxboost.objectives.bound import Rows
from jaxboost.objectives.links import LINKS_IN_NUMPY, NAMED_LINKS, name_of
from jaxboost.objectives.objective import Objective, RowFunction, keywords_taken
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.objectives.tracing import Traced

_BATCH_SIZES = (64, 1024, 8192, 65536)  # few, since each is compiled separately
_PROBE_ROWS = 64
_PROBE_TOLERANCE = 1e-4  # another machine, or version of JAX, rounds differently


class Link(NamedTuple):
    """An inverse link, as a model keeps it.

    A link with a name is fixed for good. A user's function can change with the variables that it
    reads, so the model predicts with its `trace`, and a file, which holds no code, has its `probe`.
    """

    function: RowFunction | None  # None if the model was loaded without it
    hyper: Mapping[str, np.ndarray]
    extras: RowExtras
    probe: np.ndarray | None = None  # what a user's link gave for some fixed inputs
    trace: LinkTrace | SavedTrace | None = None

    @property
    def name(self) -> str | None:
        return name_of(self.function)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Link":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.name or cloudpickle.dumps(self.function)
        saved = self.trace.saved if isinstance(self.trace, LinkTrace) else self.trace
        return _unpickled, (function, self.hyper, self.extras, self.probe, saved)


def _unpickled(function: str | bytes, *other_fields: Any) -> Link:
    if isinstance(function, str):
        return Link(NAMED_LINKS[function], *other_fields)
    return Link(cloudpickle.loads(function), *other_fields)


def link_of(objective: Objective, rows: Rows) -> Link | None:
    """The objective's inverse link as it is now, with the `hyper` entries and extras it takes."""
    function = objective.inverse_link
    if function is None:
        return None
    hyper_names = sorted(keywords_taken(function, rows.hyper, 1))
    extra_names = sorted(keywords_taken(function, rows.extras, 1))
    link = Link(
        function,
        hyper={name: np.asarray(rows.hyper[name]) for name in hyper_names},
        extras={name: np.asarray(rows.extras[name])[:0].copy() for name in extra_names},
    )
    if link.name:
        return link
    frozen = FrozenLink(link, objective.params, objective.n_outputs, rows.dtype)
    return link._replace(probe=frozen.probe(), trace=frozen.trace)


def with_function(
    link: Link, function: RowFunction, params_template: Any, n_outputs: int, dtype: np.dtype
) -> Link:
    """A link from a file, given a function that must be the one it was trained with."""
    if link.name and function is link.function:
        return link
    offered = link._replace(function=function, trace=None)
    try:
        frozen = FrozenLink(offered, params_template, n_outputs, dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{_another_link(link)}: {error}") from error
    if link.name:
        expected = FrozenLink(link, params_template, n_outputs, dtype).probe()
        is_same = _agree(expected, frozen.probe())
    elif link.probe is not None:
        is_same = _agree(link.probe, frozen.probe())
    else:
        is_same = offered.name is None  # the file would have kept any name
    if not is_same:
        raise ValueError(_another_link(link))
    return link if link.name else offered._replace(trace=frozen.trace)


def _another_link(link: Link) -> str:
    if link.name:
        return (
            f"the model was trained with the inverse link {link.name!r}, which its file restores, "
            "but the objective has another"
        )
    return (
        "the inverse link is not the one that the model was trained with, or a variable that it "
        "reads has changed"
    )


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    """Whether two probes are the same but for rounding."""
    if expected.shape != found.shape:
        return False
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = float(np.median(sizes)) if sizes.size else 0.0
    tolerances: Any = {"rtol": _PROBE_TOLERANCE, "atol": _PROBE_TOLERANCE * typical}
    return bool(np.allclose(found, expected, equal_nan=True, **tolerances))


def apply_link(row: Traced, margins: Array, extras: Any, hyper: Any, params: Array) -> Array:
    """The predictions for margins of shape (rows, outputs)."""

    def predict(margin: Array, row_extras: Mapping[str, Array]) -> Array:
        return row(margin, {**hyper, **row_extras}, params)

    return jax.vmap(predict)(margins, extras)


@functools.lru_cache(maxsize=32)
def _compiled(row: Traced) -> Callable[..., Array]:
    return protected_jit(functools.partial(apply_link), static_argnums=0)


class FrozenLink:
    """A link that is ready to apply to margins of some number of outputs, in some precision."""

    def __init__(self, link: Link, params_template: Any, n_outputs: int, dtype: np.dtype) -> None:
        if link.function is None:
            raise ValueError(
                "this model's inverse link is your own function, which its file does not hold; "
                "load it with jb.load(path, objective=jb.Objective(loss, inverse_link=link)), or "
                "predict with output_margin=True"
            )
        if link.name is None:
            refuse_if_forked()
        self.link, self.params_template = link, params_template
        self.n_outputs, self.dtype = n_outputs, np.dtype(dtype)
        if isinstance(link.trace, LinkTrace):
            self.trace = link.trace.in_precision(self.dtype)
        elif isinstance(link.trace, SavedTrace):
            self._restore(link.trace)
        else:
            self.trace = self._traced_now()

    def _traced_now(self) -> LinkTrace:
        link = self.link
        assert link.function is not None
        return trace_link(
            link.function, link.hyper, link.extras, self.params_template, self.n_outputs, self.dtype
        )

    def _restore(self, saved: SavedTrace) -> None:
        """Take up an unpickled link, whose function may since have come to compute another."""
        try:
            self.trace = self._traced_now()
        except Exception:  # whatever a user's function raises without its variables
            if not saved.is_usable:
                raise
            self.trace = saved.restored().in_precision(self.dtype)
        if self.trace.digest == saved.digest:
            return
        if saved.is_usable:
            self.trace = saved.restored().in_precision(self.dtype)
        elif self.link.probe is not None and not _agree(self.link.probe, self.probe()):
            raise ValueError(_another_link(self.link))

    @property
    def row(self) -> Traced:
        return self.trace.row

    def probe(self) -> np.ndarray:
        """The predictions for fixed inputs of many sizes, by which a link is known again."""

        def waves(*shape: int) -> np.ndarray:
            return np.sin(1.0 + 2 * np.arange(np.prod(shape))).reshape(shape)

        margins = waves(self.n_outputs, _PROBE_ROWS) * np.geomspace(0.03, 1e4, _PROBE_ROWS)
        extras = {}
        for name, like in self.link.extras.items():
            values = 1 + waves(_PROBE_ROWS, *like.shape[1:])
            extras[name] = np.round(values) if like.dtype.kind == "i" else values
        params = waves(flatten(self.params_template).size)
        # These margins may well lie outside the link's domain.
        with jax.debug_nans(False), jax.debug_infs(False):
            return self(margins.astype(self.dtype), extras, params.astype(self.dtype))

    def _checked(self, name: str, given: np.ndarray | None) -> np.ndarray:
        like, dtype = self.link.extras[name], self.trace.extra_types[name]
        if given is None:
            raise ValueError(f"the inverse link needs extras[{name!r}]")
        if given.shape[1:] != like.shape[1:]:
            raise ValueError(
                f"extras[{name!r}] has rows of shape {given.shape[1:]}, but {like.shape[1:]} in "
                "training"
            )
        if dtype.kind == "i":
            refuse_rows(f"extras[{name!r}]", given, given % 1 != 0, "the link needs whole numbers")
        return given.astype(dtype)

    def checked(self, extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The extras that the link takes, in the types that it was traced for."""
        return {name: self._checked(name, extras.get(name)) for name in self.link.extras}

    def in_jax(self, margins: Array, extras: Mapping[str, Any], params: Any) -> Array:
        types = self.trace.extra_types
        if absent := set(types) - set(extras):
            raise ValueError(f"the inverse link needs extras[{min(absent)!r}]")
        columns = {name: jnp.asarray(extras[name], dtype) for name, dtype in types.items()}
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


def needs_numpy(link: Link) -> bool:
    """Whether JAX cannot run in this process, but `apply_in_numpy` can stand in for it."""
    return is_forked() and link.name is not None and not (link.hyper or link.extras)


def apply_in_numpy(
    link: Link,
    margins: Float[np.ndarray, "outputs rows"],
    params_template: Any,
    params: Float[np.ndarray, " params"],
) -> np.ndarray:
    """The predictions of a link with a name."""
    function = LINKS_IN_NUMPY[str(link.name)]
    takes_params = keywords_taken(function, ["params"], 1)
    keywords = {"params": unflatten(params_template, params)} if takes_params else {}
    with np.errstate(over="ignore"):
        return function(margins[0] if len(margins) == 1 else margins.T, **keywords)
