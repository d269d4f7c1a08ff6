"""A loss's own parameters: a pytree for the user, and one flat vector for everything else.

`jax.flatten_util.ravel_pytree` does the same, but only in JAX: it would compile when a model is
loaded or asked for its parameters, and could not run in a forked process.
"""

import math
from types import ModuleType

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxboost.objectives.objective import PARAMS, Keywords, ParamsTree

FlatParams = Float[np.ndarray | Array, " params"]


def flatten(params: ParamsTree, like: ModuleType = np) -> Float[np.ndarray, " params"]:
    """Join a pytree's leaves into one vector, with `numpy` or, if it is `like`, `jax.numpy`."""
    leaves = [like.ravel(leaf) for leaf in jax.tree.leaves(params)]
    return like.concatenate(leaves) if leaves else like.zeros(0)


def unflatten(template: ParamsTree, flat: FlatParams) -> ParamsTree:
    """Cut a vector into a pytree with the template's structure and shapes."""
    template_leaves, structure = jax.tree.flatten(template)
    leaves = []
    start = 0
    for template_leaf in template_leaves:
        shape = np.shape(template_leaf)
        stop = start + math.prod(shape)
        leaves.append(flat[start:stop].reshape(shape))
        start = stop
    return jax.tree.unflatten(structure, leaves)


def with_params(keywords: Keywords, template: ParamsTree, flat: FlatParams) -> Keywords:
    """Add `params` to the keywords that a user's function is offered, if the loss has any."""
    return keywords if template is None else {**keywords, PARAMS: unflatten(template, flat)}
