"""A loss's own parameters: a pytree for the user, and one flat vector for everything else."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.objectives.objective import PARAMS


def flatten(params: Any, like: Any = np) -> Float[np.ndarray, " params"]:
    """`like` is `numpy` or `jax.numpy`."""
    leaves = [like.ravel(leaf) for leaf in jax.tree.leaves(params)]
    return like.concatenate(leaves) if leaves else like.zeros(0)


def unflatten(template: Any, flat: Any) -> Any:
    leaves, structure = jax.tree.flatten(template)
    shapes = [np.shape(leaf) for leaf in leaves]
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=int)
    pieces = [
        flat[end - math.prod(shape) : end].reshape(shape)
        for shape, end in zip(shapes, ends, strict=True)
    ]
    return jax.tree.unflatten(structure, pieces)


def with_params(keywords: Mapping[str, Any], template: Any, flat: Any) -> Mapping[str, Any]:
    return keywords if template is None else {**keywords, PARAMS: unflatten(template, flat)}
