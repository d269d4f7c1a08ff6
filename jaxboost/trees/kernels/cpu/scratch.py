"""Huge pages for a whole program's temporary arrays.

XLA lays them all out in one mapping, and reuses the place of an array that is dead. So the pages of
a large array that dies at once, untouched, become those of the arrays that follow it.
"""

import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Buffer
from jaxtyping import Array, Int32

from jaxboost.native import ffi
from jaxboost.native.dispatch import xla_kernel

_WORDS_PER_MARGIN = 6  # a round needs more, so this adds nothing to the mapping
_FEWEST_MARGINS = 1 << 18


@xla_kernel
def _advise(frame: int) -> int:
    """Ask for huge pages under the first result, and set the second to 0."""
    ffi.prefer_huge_pages(ffi.result(frame, 0, np.int32, 2))
    ffi.result(frame, 1, np.int32, 1)[0] = 0
    return 0


def zero_when_ready(n_margins: int) -> Int32[Array, ""]:
    """Give 0, once huge pages have been asked for if the fit is large."""
    if n_margins < _FEWEST_MARGINS:
        return jnp.int32(0)
    shapes = (Buffer((_WORDS_PER_MARGIN, n_margins), jnp.int32), Buffer((1,), jnp.int32))
    _, zero = _advise(shapes)
    return zero[0]
