"""A model's prediction as a JAX function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxboost.data import arrays
from jaxboost.data.on_device import bin_on_device, for_device
from jaxboost.model.contents import Contents
from jaxboost.model.link import FrozenLink
from jaxboost.objectives.expansion import as_prediction
from jaxboost.trees.kernels import choose_kernels
from jaxboost.trees.predict import bin_forest


def as_jax_function(
    contents: Contents, n_rounds: int, link: FrozenLink | None
) -> Callable[..., Array]:
    forest, dtype = contents.forest_after(n_rounds), contents.intercept.dtype
    binned, kernels, n_outputs = bin_forest(forest), choose_kernels(), len(contents.intercept)
    widest = jax.dtypes.canonicalize_dtype(np.float64)
    cuts = for_device(binned.cuts, contents.schema, np.dtype(widest))
    if cuts is None or dtype.itemsize > np.dtype(widest).itemsize:
        raise ValueError("this model needs float64; turn on JAX's x64 mode")
    owners, width = forest.owners, forest.value.shape[1]
    nodes = np.arange(len(owners)) - forest.starts[owners]
    shape = (len(forest.sizes), forest.sizes.max(initial=1))
    routes, values = (
        np.zeros((*shape, binned.routes.shape[1]), np.int32),
        np.zeros((*shape, width), dtype),
    )
    routes[owners, nodes], values[owners, nodes] = binned.routes, forest.value
    per_round = contents.trees_per_round
    rounds = [own.reshape(n_rounds, per_round, *own.shape[1:]) for own in (routes, values)]

    def predict(
        X: Array, *, extras: Mapping[str, Array] | None = None, base_margin: Any = None
    ) -> Array:
        if base_margin is None and contents.needs_base_margin:
            raise ValueError("the model was trained with a base_margin, so it needs one here too")
        columns, n_rows = bin_on_device(lax.stop_gradient(X), cuts), len(X)
        margins = jnp.broadcast_to(contents.intercept[:, None], (n_outputs, n_rows))
        if base_margin is not None:
            margins += jnp.asarray(arrays.by_output(base_margin, n_outputs), dtype)

        def leaf_values(tree: Any) -> Array:
            return tree[1][kernels.find_leaves(columns, tree[0])[:n_rows]].T

        def add_round(margins: Array, trees: Any) -> tuple[Array, None]:
            return margins + lax.map(leaf_values, trees).reshape(margins.shape), None

        margins = lax.scan(add_round, margins, rounds)[0]
        if link is None:
            return as_prediction(margins)
        return link.in_jax(margins, extras or {}, contents.params[n_rounds])

    return predict
