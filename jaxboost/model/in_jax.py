"""A model's prediction as a JAX function."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxboost.data import arrays
from jaxboost.data.on_device import (
    DeviceCuts,
    bin_on_device,
    device_cuts,
    safe_precision,
    sentinels_of,
)
from jaxboost.model.contents import Contents
from jaxboost.model.link import FrozenLink
from jaxboost.objectives.expansion import as_prediction
from jaxboost.trees.kernels import choose_kernels
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.predict import bin_forest


@functools.partial(jax.jit, static_argnums=0)
def _add_rounds(kernels: Kernels, cuts: DeviceCuts, rounds: Any, X: Array, margins: Array) -> Array:
    columns = bin_on_device(lax.stop_gradient(X), cuts)

    def leaf_values(tree: Any) -> Array:
        return tree[1][kernels.find_leaves(columns, tree[0])[: len(X)]].T

    def add_round(margins: Array, trees: Any) -> tuple[Array, None]:
        return margins + lax.map(leaf_values, trees).reshape(-1, *margins.shape).sum(axis=0), None

    return lax.scan(add_round, margins, rounds)[0]


def margins_function(contents: Contents, n_rounds: int, dtype: Any = None) -> Callable[..., Array]:
    """A function that adds rounds to rows' margins. It compares in `dtype`, if that is given."""
    if not contents.n_parallel:
        weights = contents.weights[:n_rounds].sum(axis=0)
        sentinels = sentinels_of(contents.schema)[None]
        return lambda X, margins: (
            margins
            + weights[:, -1:]
            + weights[:, :-1] @ jnp.where(jnp.isnan(X) | jnp.equal(X, sentinels), 0, X).T
        )
    forest, widest = contents.forest_after(n_rounds), np.dtype(jax.dtypes.canonicalize_dtype(float))
    binned = bin_forest(forest)
    dtype = dtype or safe_precision(binned.cuts, widest)
    if dtype is None or forest.value.dtype.itemsize > widest.itemsize:
        raise ValueError("this model needs float64; turn on JAX's x64 mode")
    cuts = device_cuts(binned.cuts, contents.schema, dtype)
    owners, rounds = forest.owners, []
    for by_node in (binned.splits, forest.value):
        padded = np.zeros(
            (len(forest.sizes), forest.sizes.max(initial=1), by_node.shape[1]), by_node.dtype
        )
        padded[owners, np.arange(len(owners)) - forest.starts[owners]] = by_node
        rounds.append(padded.reshape(n_rounds, contents.trees_per_round, *padded.shape[1:]))
    return functools.partial(_add_rounds, choose_kernels(), cuts, rounds)


def as_jax_function(
    contents: Contents, n_rounds: int, link: FrozenLink | None
) -> Callable[..., Array]:
    add_rounds, intercept = margins_function(contents, n_rounds), contents.intercept

    def predict(
        X: Array, *, extras: Mapping[str, Array] | None = None, base_margin: Any = None
    ) -> Array:
        if base_margin is None and contents.needs_base_margin:
            raise ValueError("the model was trained with a base_margin, so it needs one here too")
        margins = jnp.broadcast_to(intercept[:, None], (len(intercept), len(X)))
        if base_margin is not None:
            margins += jnp.asarray(arrays.by_output(base_margin, len(intercept)), intercept.dtype)
        margins = add_rounds(X, margins)
        if link is None:
            return as_prediction(margins)
        return link.in_jax(margins, extras or {}, contents.params[n_rounds])

    return predict
