"""Turning margins into predictions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.data.arrays import for_device
from jaxboost.objectives.derivatives import as_prediction
from jaxboost.objectives.objective import RowFunction, call_with
from jaxboost.objectives.tracing import Traced

# A model file holds no code, so only these links, which it can name, are restored on loading.
NAMED_LINKS: dict[str, RowFunction] = {
    "sigmoid": jax.nn.sigmoid,
    "softmax": jax.nn.softmax,
    "softplus": jax.nn.softplus,
    "exp": jnp.exp,
    "argmax": jnp.argmax,
}

_BATCH_SIZES = (64, 2048, 32768)  # few, since each is compiled separately


class Link(NamedTuple):
    """An inverse link. `function` is None if the model was loaded without it."""

    function: RowFunction | None
    hyper: Mapping[str, np.ndarray]
    extras: Mapping[str, np.ndarray]  # no rows, but the shapes and types of those that it takes

    @property
    def name(self) -> str | None:
        return next((name for name, known in NAMED_LINKS.items() if known is self.function), None)

    def trace(self, n_outputs: int, dtype: np.dtype) -> Traced:
        """Freeze the link as a function of one row's margins and keywords."""
        function = self.function
        if function is None:
            raise ValueError(
                "this model's inverse link is your own function, which its file does not hold; load "
                "it with jb.load(path, objective=jb.Objective(loss, inverse_link=link)), or predict "
                "with output_margin=True"
            )

        def predict(margin: Float[Array, " outputs"], keywords: Mapping[str, Array]) -> Array:
            return jnp.asarray(call_with(function, (as_prediction(margin),), keywords))

        rows = {name: np.zeros(extra.shape[1:], extra.dtype) for name, extra in self.extras.items()}
        return Traced(predict, np.zeros(n_outputs, dtype), {**self.hyper, **rows})


@functools.lru_cache(maxsize=32)
def _compiled(link: Traced) -> Callable[..., Array]:
    def predict(link: Traced, margins: Array, hyper: Any, extras: Any) -> Array:
        return jax.vmap(lambda margin, own: link(margin, {**hyper, **own}), (1, 0))(margins, extras)

    return jax.jit(predict, static_argnums=0)


def apply_link(
    link: Link,
    traced: Traced,
    margins: Float[np.ndarray, "outputs rows"],
    extras: Mapping[str, np.ndarray],
) -> np.ndarray:
    n_rows, predict = margins.shape[1], _compiled(traced)
    size = next((size for size in _BATCH_SIZES if 4 * size >= n_rows), _BATCH_SIZES[-1])
    predictions = np.empty((n_rows, *traced.result_shapes.shape), traced.result_shapes.dtype)
    for start in range(0, n_rows, size):
        rows = slice(start, start + size)
        own = {
            name: for_device(extras[name][rows], size, like.dtype)
            for name, like in link.extras.items()
        }
        batch = for_device(margins[:, rows].T, size, margins.dtype).T
        predictions[rows] = np.asarray(predict(traced, batch, link.hyper, own))[: n_rows - start]
    return predictions
