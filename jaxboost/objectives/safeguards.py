"""What Newton steps do with a negative or vanishing Hessian.

A leaf's value, -G / (H + λ), goes uphill if H + λ is negative, and without bound as that nears 0.
Each safeguard takes the rows' Hessians `h`, the `floor` that they are to reach, and the `least`
Hessian of all rows, and returns the Hessians to use.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

Hessians = Float[Array, " rows"]
Floor = Float[Array, ""]


def clip(h: Hessians, floor: Floor, least: Hessians) -> Hessians:
    """Treat a concave row as flat: max(h, floor)."""
    return jnp.maximum(h, floor)


def absolute(h: Hessians, floor: Floor, least: Hessians) -> Hessians:
    """Treat a concave row as equally convex: max(|h|, floor)."""
    return jnp.maximum(jnp.abs(h), floor)


def damp(h: Hessians, floor: Floor, least: Hessians) -> Hessians:
    """Add the same amount to every row: the least that lifts them all to the floor."""
    # Shifting first keeps a floor that is tiny beside the least Hessian from being rounded away.
    return jnp.where(least < floor, (h - least) + floor, h)


def unguarded(h: Hessians, floor: Floor, least: Hessians) -> Hessians:
    """Leave the Hessians as they are."""
    return h


SAFEGUARDS: dict[str, Callable[[Hessians, Floor, Hessians], Hessians]] = {
    "clip": clip,
    "abs": absolute,
    "damp": damp,
    "none": unguarded,
}
