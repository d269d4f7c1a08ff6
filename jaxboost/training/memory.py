"""What a model keeps of a fit's state, so that continuing is the same as never stopping."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxboost.boosting.loss_params import OptimiserState
from jaxboost.boosting.trust_state import Traits


class Memory(NamedTuple):
    traits: Traits
    update_state: PyTree
    optimiser_state: OptimiserState


def flattened(memory: Memory) -> tuple[np.ndarray, ...]:
    """List the arrays that a model's file holds."""
    return tuple(np.array(leaf) for leaf in jax.tree.leaves(memory))


def restored(saved: tuple[np.ndarray, ...], fresh: Memory) -> Memory:
    """Take from a model of the same loss and rules whatever fits in place of the fresh memory."""
    if not saved:
        return fresh
    leaves, structure = jax.tree.flatten(fresh)
    if list(map(np.shape, saved)) == list(map(np.shape, leaves)):
        memory: Memory = jax.tree.unflatten(structure, saved)
        return memory._replace(traits=Traits(*map(bool, memory.traits)))
    # In every version of the file, the optimiser's state comes last.
    optimiser_state: PyTree = saved[len(saved) - len(fresh.optimiser_state) :]
    return fresh._replace(optimiser_state=optimiser_state)
