"""How kernels are compiled and cached on disk."""

import functools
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
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Kernels are defined in these packages, which import from no other.
_KERNEL_PACKAGES = ("native", "data", "trees")


def kernel_sources() -> list[Path]:
    """Every file whose functions, constants or layouts can be compiled into a kernel."""
    root = Path(__file__).parent.parent
    return [file for name in _KERNEL_PACKAGES for file in sorted((root / name).rglob("*.py"))]


def _digest_of_kernel_sources() -> str:
    digest = hashlib.sha256(bytes(bool(numba.config.BOUNDSCHECK)))
    for file in kernel_sources():
        digest.update(file.read_bytes())
    return digest.hexdigest()[:10]


_DIGEST = _digest_of_kernel_sources()


def _cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Apply a Numba decorator, with a cache on disk if there is a folder to keep it in."""
    # Numba notices edits only to a function's own file, not to the files that it calls into.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return compiler(cache=True, **_OPTIONS)(function)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
    _NOTICE.outlook = "no folder is writable, so set NUMBA_CACHE_DIR to keep them for later runs"
    return compiler(cache=False, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and let other threads run meanwhile."""
    return _cached(functools.partial(numba.njit, nogil=True), function)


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
    return _cached(functools.partial(numba.cfunc, signature), function)


class _CompilationNotice(event.Listener):
    """Explains the wait the first time that a kernel is not found in the cache."""

    shown = False
    outlook = "later runs reuse them"

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if module.startswith("jaxboost.") and not self.shown:
            self.shown = True
            print(f"jaxboost: compiling CPU kernels; {self.outlook}", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


_NOTICE = _CompilationNotice()
event.register("numba:compile", _NOTICE)
