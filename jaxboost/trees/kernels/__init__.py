"""The kernels that move data, and the choice between their implementations."""

import functools
import importlib
import os
import warnings
from typing import cast

import jax
import numpy as np

from jaxboost.trees.kernels import portable
from jaxboost.trees.kernels.layout import Kernels


@functools.cache
def _cpu_kernels() -> Kernels:
    """The CPU kernels, unless this version of XLA no longer accepts their handler."""
    try:
        cpu = cast(Kernels, importlib.import_module("jaxboost.trees.kernels.cpu"))
        total = jax.jit(lambda ones: cpu.sum_by_leaf(ones[None], None, 1))(np.ones(16, np.float32))
        if np.asarray(total)[0, 0, 0] == 16:
            return cpu
        problem = "they gave a wrong sum"
    except jax.errors.JaxRuntimeError as error:
        problem = str(error)
    warnings.warn(
        f"jaxboost's CPU kernels do not work with JAX {jax.__version__} ({problem}); "
        "using the slower portable ones",
        RuntimeWarning,
        stacklevel=2,
    )
    return portable


def on_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def choose_kernels() -> Kernels:
    """The kernels for JAX's default device, or the portable ones if `JAXBOOST_KERNELS` says so."""
    requested = os.environ.get("JAXBOOST_KERNELS") or "auto"
    if requested not in ("auto", "portable"):
        raise ValueError(f"JAXBOOST_KERNELS must be 'auto' or 'portable', not {requested!r}")
    return _cpu_kernels() if requested == "auto" and on_cpu() else portable
