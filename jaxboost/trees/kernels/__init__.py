"""The kernels that move data, and the choice between their implementations.

`layout` says what they do. `cpu` and `exact` are written in Numba, and `portable` in JAX alone.
"""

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


def _load_and_try_cpu_kernels() -> Kernels:
    """Compile or load the CPU kernels, and check that XLA can call one."""
    cpu = cast(Kernels, importlib.import_module("jaxboost.trees.kernels.cpu"))
    total = jax.jit(lambda ones: cpu.sum_by_leaf(ones[None], None, 1))(np.ones(16, np.float32))
    if np.asarray(total)[0, 0, 0] != 16:
        raise ArithmeticError("they gave a wrong sum")
    return cpu


@functools.cache
def _cpu_kernels() -> Kernels:
    """The CPU kernels, or with a warning the portable ones, if an upgrade has broken those."""
    try:
        return _load_and_try_cpu_kernels()
    except Exception as error:
        # They rest on internals of Numba, LLVM and XLA, whose changes can raise errors of any type.
        warnings.warn(
            f"jaxboost's CPU kernels do not work with JAX {jax.__version__} and this version of "
            f"Numba ({type(error).__name__}: {error}); using the slower portable ones",
            RuntimeWarning,
            stacklevel=2,
        )
        return Portable()


def _platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return str(getattr(device, "platform", device))


def on_cpu() -> bool:
    """Whether JAX's default device is a CPU."""
    return _platform() == "cpu"


def _requested() -> str | None:
    """The formulation that `JAXBOOST_KERNELS` names, if any."""
    requested = os.environ.get("JAXBOOST_KERNELS") or "auto"
    choices = ("auto", *FORMULATIONS)
    if requested not in choices:
        raise ValueError(f"JAXBOOST_KERNELS must be one of {choices}, not {requested!r}")
    return None if requested == "auto" else requested


def formulation_for(platform: str) -> str:
    """The name of the portable kernels' formulation for a platform."""
    return _requested() or {"cpu": "portable", "tpu": "tpu"}.get(platform, "gpu")


def exact_kernels() -> Kernels:
    """The kernels for exact search."""
    if isinstance(choose_kernels(), Portable):
        raise ValueError("tree_method='exact' runs only on a CPU, with the Numba kernels")
    return cast(Kernels, importlib.import_module("jaxboost.trees.kernels.exact"))


def choose_kernels() -> Kernels:
    """The kernels for JAX's default device, unless `JAXBOOST_KERNELS` names others."""
    if on_cpu() and _requested() is None:
        return _cpu_kernels()
    return Portable(formulation_for(_platform()))
