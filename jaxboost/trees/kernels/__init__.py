"""The kernels that move data, and the choice between their implementations."""

import functools
import importlib
import os
import warnings
from typing import cast

import jax
import numpy as np

from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.kernels.portable import Portable
from jaxboost.trees.kernels.portable.formulations import FORMULATIONS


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
    return Portable()


def _platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return str(getattr(device, "platform", device))


def on_cpu() -> bool:
    return _platform() == "cpu"


def _requested() -> str | None:
    requested, known = os.environ.get("JAXBOOST_KERNELS") or "auto", ("auto", *FORMULATIONS)
    if requested not in known:
        raise ValueError(f"JAXBOOST_KERNELS must be one of {known}, not {requested!r}")
    return None if requested == "auto" else requested


def formulation_for(platform: str) -> str:
    return _requested() or {"cpu": "portable", "tpu": "tpu"}.get(platform, "gpu")


def exact_kernels() -> Kernels:
    if isinstance(choose_kernels(), Portable):
        raise ValueError("tree_method='exact' runs only on a CPU, with the Numba kernels")
    return cast(Kernels, importlib.import_module("jaxboost.trees.kernels.exact"))


def choose_kernels() -> Kernels:
    """The kernels for JAX's default device, unless `JAXBOOST_KERNELS` names others."""
    if on_cpu() and _requested() is None:
        return _cpu_kernels()
    return Portable(formulation_for(_platform()))
