"""How kernels are compiled and cached on disk."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.extending import register_jitable

Word = Any  # a machine integer, which Python sees now as an `int` and now as a NumPy scalar

# Kernels allocate nothing and raise nothing, so they need no reference counts and no zero checks.
_OPTIONS = {"cache": True, "error_model": "numpy", "_nrt": False}


def _digest_of_kernel_sources() -> str:
    package = Path(__file__).parent.parent
    patterns = (
        "native/*.py",
        "trees/kernels/**/*.py",
        "trees/penalties.py",
        "data/bins.py",
        "data/cuts.py",
        "data/presorted.py",
    )
    sources = [file.read_bytes() for own in patterns for file in sorted(package.glob(own))]
    return hashlib.sha256(b"".join(sources) + bytes(bool(numba.config.BOUNDSCHECK))).hexdigest()[
        :10
    ]


_DIGEST = _digest_of_kernel_sources()


def _versioned(function: Callable[..., Any]) -> Callable[..., Any]:
    # Numba notices edits only to a function's own file, not to the files that it calls into.
    function.__qualname__ += f"_{_DIGEST}"
    return function


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and let other threads run meanwhile."""
    return numba.njit(nogil=True, **_OPTIONS)(_versioned(function))


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call, and which is cached as a part of them."""
    options |= _OPTIONS | {"cache": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper whose arguments must stay in registers."""
    return helper(function, forceinline=True)


def share_with_kernels(*functions: Callable[..., Any]) -> None:
    """Let kernels call plain functions, which stay as they are for other callers."""
    for function in functions:
        register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)


def c_function(function: Callable[..., Any]) -> Any:
    """Compile, at once, a C function whose arguments and result are all 64-bit words."""
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, **_OPTIONS)(_versioned(function))


class _CompilationNotice(event.Listener):
    """Explains the wait the first time that a kernel is not found in the cache."""

    shown = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if module.startswith("jaxboost.") and not self.shown:
            self.shown = True
            print("jaxboost: compiling CPU kernels; later runs reuse them", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
