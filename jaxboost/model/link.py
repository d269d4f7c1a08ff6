"""Turning margins into predictions, by an inverse link that stays as it was in training."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxboost.data.arrays import for_device, refuse_rows
from jaxboost.model.link_trace import LinkTrace, RowExtras, SavedTrace, trace_link
from jaxboost.native.xla import is_forked, protected_jit, refuse_if_forked
from jaxboost.objectives.bound import Rows
from jaxboost.objectives.links import LINKS_IN_NUMPY, NAMED_LINKS, name_of
from jaxboost.objectives.objective import Objective, ParamsTree, RowFunction, keywords_taken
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
    hyper: Mapping[str, np.ndarray]  # the entries of `Objective.hyper` that it takes
    extras: RowExtras
    probe: np.ndarray | None = None  # what a user's link gave for some fixed inputs
    trace: LinkTrace | SavedTrace | None = None

    @property
    def name(self) -> str | None:
        """The function's key in `NAMED_LINKS`, if it is one of those."""
        return name_of(self.function)

    def __deepcopy__(self, memo: dict[int, object]) -> "Link":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # A named link must come back as the very same function, and a jaxpr cannot be pickled.
        function = self.name or cloudpickle.dumps(self.function)
        saved = self.trace.saved if isinstance(self.trace, LinkTrace) else self.trace
        return _unpickled, (function, self.hyper, self.extras, self.probe, saved)


def _unpickled(
    name_or_pickle: str | bytes,
    hyper: Mapping[str, np.ndarray],
    extras: RowExtras,
    probe: np.ndarray | None = None,
    trace: SavedTrace | None = None,
) -> Link:
    """Rebuild a link from `Link.__reduce__`. Pickles name this function."""
    if isinstance(name_or_pickle, str):
        function = NAMED_LINKS[name_or_pickle]
    else:
        function = cloudpickle.loads(name_or_pickle)
    return Link(function=function, hyper=hyper, extras=extras, probe=probe, trace=trace)


def link_of(objective: Objective, rows: Rows) -> Link | None:
    """Capture the objective's inverse link as it is now, with the `hyper` and extras it takes."""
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
    link: Link, function: RowFunction, params_template: ParamsTree, n_outputs: int, dtype: np.dtype
) -> Link:
    """Give a link from a file its function, after checking that it is the one of training."""
    if link.name and function is link.function:
        return link
    offered = link._replace(function=function, trace=None)
    try:
        frozen = FrozenLink(offered, params_template, n_outputs, dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{_mismatch_message(link)}: {error}") from error
    if link.name:
        expected = FrozenLink(link, params_template, n_outputs, dtype).probe()
        is_same = _probes_agree(expected, frozen.probe())
    elif link.probe is not None:
        is_same = _probes_agree(link.probe, frozen.probe())
    else:
        is_same = offered.name is None  # the file would have kept any name
    if not is_same:
        raise ValueError(_mismatch_message(link))
    return link if link.name else offered._replace(trace=frozen.trace)


def _mismatch_message(link: Link) -> str:
    if link.name:
        return (
            f"the model was trained with the inverse link {link.name!r}, which its file restores, "
            "but the objective has another"
        )
    return (
        "the inverse link is not the one that the model was trained with, or a variable that it "
        "reads has changed"
    )


def _probes_agree(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return whether two probes are the same but for rounding."""
    if expected.shape != actual.shape:
        return False
    sizes = np.abs(expected[np.isfinite(expected)])
    typical_size = float(np.median(sizes)) if sizes.size else 0.0
    atol = _PROBE_TOLERANCE * typical_size
    return bool(np.allclose(actual, expected, rtol=_PROBE_TOLERANCE, atol=atol, equal_nan=True))


def apply_link(
    row: Traced,
    margins: Float[Array, "rows outputs"],
    extras: Mapping[str, ArrayLike],
    hyper: Mapping[str, ArrayLike],
    params: Float[Array, " params"],
) -> Array:
    """Apply a link that was traced for one row to every row."""

    def predict(margin: Array, row_extras: Mapping[str, ArrayLike]) -> Array:
        return row(margin, {**hyper, **row_extras}, params)

    return jax.vmap(predict)(margins, extras)


@functools.lru_cache(maxsize=32)
def _compiled(row: Traced) -> Callable[..., Array]:
    """Return `apply_link`, compiled for one link.

    Traces that compute the same are equal, so models share this whatever their losses. `partial`
    makes a new function for each link, whose code JAX can free once the cache has dropped it.
    """
    return protected_jit(functools.partial(apply_link), static_argnums=0)


class FrozenLink:
    """A link that is ready to apply to margins of some number of outputs, in some precision."""

    def __init__(
        self, link: Link, params_template: ParamsTree, n_outputs: int, dtype: np.dtype
    ) -> None:
        if link.function is None:
            raise ValueError(
                "this model's inverse link is your own function, which its file does not hold; "
                "load it with jb.load(path, objective=jb.Objective(loss, inverse_link=link)), or "
                "predict with output_margin=True"
            )
        if link.name is None:
            refuse_if_forked()
        self.link = link
        self.params_template = params_template
        self.n_outputs = n_outputs
        self.dtype = np.dtype(dtype)
        if isinstance(link.trace, LinkTrace):
            self.trace = link.trace.in_precision(self.dtype)
        elif isinstance(link.trace, SavedTrace):
            self._restore(link.trace)
        else:
            self.trace = self._traced_now()

    def _traced_now(self) -> LinkTrace:
        """Trace the link's function, with its variables as they are now."""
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
        elif self.link.probe is not None and not _probes_agree(self.link.probe, self.probe()):
            raise ValueError(_mismatch_message(self.link))

    @property
    def row(self) -> Traced:
        """The link for one row: `row(margin, keywords, params)`."""
        return self.trace.row

    def probe(self) -> np.ndarray:
        """Predict for fixed inputs of many sizes. The result is how a link is recognised later."""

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

    def _checked_extra(self, name: str, values: np.ndarray | None) -> np.ndarray:
        """Return one extra in the type that the link was traced for, if it is like training's."""
        if values is None:
            raise ValueError(f"the inverse link needs extras[{name!r}]")
        trained_shape = self.link.extras[name].shape[1:]
        if values.shape[1:] != trained_shape:
            raise ValueError(
                f"extras[{name!r}] has rows of shape {values.shape[1:]}, but {trained_shape} in "
                "training"
            )
        dtype = self.trace.extra_types[name]
        if dtype.kind == "i":
            is_fraction = values % 1 != 0
            refuse_rows(f"extras[{name!r}]", values, is_fraction, "the link needs whole numbers")
        return values.astype(dtype)

    def checked(self, extras: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the extras that the link takes, in the types that it was traced for."""
        return {name: self._checked_extra(name, extras.get(name)) for name in self.link.extras}

    def in_jax(
        self,
        margins: Float[Array, "outputs rows"],
        extras: Mapping[str, ArrayLike],
        params: Float[np.ndarray, " params"],
    ) -> Array:
        """Apply the link to margins that may be traced."""
        types = self.trace.extra_types
        if absent := set(types) - set(extras):
            raise ValueError(f"the inverse link needs extras[{min(absent)!r}]")
        columns = {name: jnp.asarray(extras[name], dtype) for name, dtype in types.items()}
        return _compiled(self.row)(self.row, margins.T, columns, self.link.hyper, params)

    def __call__(
        self,
        margins: Float[np.ndarray, "outputs rows"],
        extras: Mapping[str, np.ndarray],
        params: Float[np.ndarray, " params"],
    ) -> np.ndarray:
        """Apply the link on the host, in batches of a fixed size so that little is compiled."""
        columns = self.checked(extras)
        n_rows = margins.shape[1]
        size = next((size for size in _BATCH_SIZES if 2 * size >= n_rows), _BATCH_SIZES[-1])
        one_prediction = self.row.result_shapes
        predictions = np.empty((n_rows, *one_prediction.shape), one_prediction.dtype)
        apply = _compiled(self.row)
        for start in range(0, n_rows, size):
            batch_margins = _batch(margins.T, start, size)
            batch_extras = {name: _batch(values, start, size) for name, values in columns.items()}
            batch = apply(self.row, batch_margins, batch_extras, self.link.hyper, params)
            predictions[start : start + size] = np.asarray(batch)[: n_rows - start]
        return predictions


def _batch(column: np.ndarray, start: int, size: int) -> np.ndarray:
    """Return `size` rows from `start` on, padded with zeros past the end."""
    return for_device(column[start : start + size], size, column.dtype)


def needs_numpy(link: Link) -> bool:
    """Return whether JAX cannot run in this process, but `apply_in_numpy` can stand in for it."""
    return is_forked() and link.name is not None and not (link.hyper or link.extras)


def apply_in_numpy(
    link: Link,
    margins: Float[np.ndarray, "outputs rows"],
    params_template: ParamsTree,
    params: Float[np.ndarray, " params"],
) -> np.ndarray:
    """Apply a link that has a name, without JAX."""
    function = LINKS_IN_NUMPY[str(link.name)]
    takes_params = keywords_taken(function, ["params"], 1)
    keywords = {"params": unflatten(params_template, params)} if takes_params else {}
    with np.errstate(over="ignore"):
        return function(margins[0] if len(margins) == 1 else margins.T, **keywords)
