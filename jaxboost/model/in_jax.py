"""A model's prediction as a JAX function."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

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
from jaxboost.trees.forest import Forest
from jaxboost.trees.kernels import choose_kernels
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.predict import bin_forest

Features = Shaped[Array, "rows features"]
Margins = Float[Array | np.ndarray, "outputs rows"]
AddRounds = Callable[[Features, Margins], Float[Array, "outputs rows"]]


class _PaddedTrees(NamedTuple):
    """Trees that are padded to one size, so that JAX can loop over the leading axes."""

    routes: Int32[Array | np.ndarray, "*trees nodes columns"]
    values: Float[Array | np.ndarray, "*trees nodes width"]


@functools.partial(jax.jit, static_argnums=0)
def _add_tree_rounds(
    kernels: Kernels, cuts: DeviceCuts, rounds: _PaddedTrees, X: Features, margins: Array
) -> Float[Array, "outputs rows"]:
    """Add each round's leaf values to the margins. `rounds` is by round, and then by tree."""
    columns = bin_on_device(lax.stop_gradient(X), cuts)

    def leaf_values(tree: _PaddedTrees) -> Float[Array, "width rows"]:
        leaves = kernels.find_leaves(columns, jnp.asarray(tree.splits))[: len(X)]
        return jnp.asarray(tree.values)[leaves].T

    def add_round(margins: Array, trees: _PaddedTrees) -> tuple[Array, None]:
        by_parallel_tree = lax.map(leaf_values, trees).reshape(-1, *margins.shape)
        return margins + by_parallel_tree.sum(axis=0), None

    margins, _ = lax.scan(add_round, margins, rounds)
    return margins


def _pad_by_round(
    by_node: Shaped[np.ndarray, "nodes width"], forest: Forest, n_rounds: int, trees_per_round: int
) -> Shaped[np.ndarray, "rounds trees most_nodes width"]:
    """Unpack an array that has a row for each of a forest's nodes into a rectangle."""
    tree_shape = (forest.sizes.max(initial=1), by_node.shape[1])
    padded = np.zeros((len(forest.sizes), *tree_shape), by_node.dtype)
    tree_of_node = forest.owners
    place_in_tree = np.arange(len(tree_of_node)) - forest.starts[tree_of_node]
    padded[tree_of_node, place_in_tree] = by_node
    return padded.reshape(n_rounds, trees_per_round, *tree_shape)


def tree_rounds(contents: Contents, n_rounds: int, dtype: np.dtype | None = None) -> AddRounds:
    """Return a function that adds the first rounds' trees to margins.

    It compares features in `dtype`, or by default in a type that keeps the training values apart.
    """
    forest = contents.forest_after(n_rounds)
    binned = bin_forest(forest)
    widest = np.dtype(jax.dtypes.canonicalize_dtype(float))
    if dtype is None:
        dtype = safe_precision(binned.cuts, widest)
    if dtype is None or forest.value.dtype.itemsize > widest.itemsize:
        raise ValueError("this model needs float64; turn on JAX's x64 mode")
    cuts = device_cuts(binned.cuts, contents.schema, dtype)
    rounds = _PaddedTrees(
        routes=_pad_by_round(binned.splits, forest, n_rounds, contents.trees_per_round),
        values=_pad_by_round(forest.value, forest, n_rounds, contents.trees_per_round),
    )
    return functools.partial(_add_tree_rounds, choose_kernels(), cuts, rounds)


def linear_rounds(contents: Contents, n_rounds: int) -> AddRounds:
    """Return a function that adds the first rounds of gblinear to margins."""
    coefficients = contents.coefficients(0, n_rounds)
    weights = coefficients[:, :-1]
    bias = coefficients[:, -1:]
    sentinels = sentinels_of(contents.schema)[None]

    def add_rounds(X: Features, margins: Margins) -> Float[Array, "outputs rows"]:
        is_missing = jnp.isnan(X) | jnp.equal(X, sentinels)
        return jnp.add(margins + bias, weights @ jnp.where(is_missing, 0, X).T)

    return add_rounds


def as_jax_function(
    contents: Contents, add_rounds: AddRounds, link: FrozenLink | None
) -> Callable[..., Array]:
    """Return the whole prediction: the intercept, any offset, the rounds in use, and the link."""
    intercept = contents.intercept
    n_outputs = contents.n_outputs
    params = contents.params[contents.n_rounds_in_use]

    def predict(
        X: Features,
        *,
        extras: Mapping[str, Array] | None = None,
        base_margin: Shaped[Array | np.ndarray, "rows *outputs"] | None = None,
    ) -> Array:
        arrays.require_base_margin(base_margin, contents.needs_base_margin)
        margins = jnp.broadcast_to(intercept[:, None], (n_outputs, len(X)))
        if base_margin is not None:
            margins += jnp.asarray(arrays.by_output(base_margin, n_outputs), intercept.dtype)
        margins = add_rounds(X, margins)
        if link is None:
            return as_prediction(margins)
        return link.in_jax(margins, extras or {}, params)

    return predict
