"""Decorators that compile kernels with Numba, and cache them on disk.

A `kernel` is called from Python and a `c_function` through its address. Both may call a `helper`.
"""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.extending import register_jitable

Word = Any  # a machine integer, which Python sees now as an `int` and now as a NumPy scalar

# Kernels allocate nothing and raise nothing, so they need no reference counts and no zero checks.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Kernels are defined in these packages, which import from no other.
_KERNEL_PACKAGES = ("native", "data", "trees")


def kernel_sources() -> list[Path]:
    """List every file whose functions, constants or layouts can be compiled into a kernel."""
    root = Path(__file__).parent.parent
    return [file for name in _KERNEL_PACKAGES for file in sorted((root / name).rglob("*.py"))]


def _digest_of_kernel_sources() -> str:
    digest = hashlib.sha256(bytes(bool(numba.config.BOUNDSCHECK)))
    for file in kernel_sources():
        digest.update(file.read_bytes())
    return digest.hexdigest()[:10]


KERNEL_DIGEST = _digest_of_kernel_sources()  # changes whenever any kernel might


class _AnnouncingCompiler(Compiler):
    """Numba's compiler, which explains the wait the first time that a kernel is not in the cache.

    Only this package's kernels use it, whereas a listener would see all that the process compiles.
    """

    has_announced = False
    outlook = "later runs reuse them"

    def define_pipelines(self) -> object:
        if not _AnnouncingCompiler.has_announced:
            _AnnouncingCompiler.has_announced = True
            print(f"jaxboost: compiling CPU kernels; {self.outlook}", file=sys.stderr)
        return super().define_pipelines()


class _CacheThatLoadsQuickly(FunctionCache):
    """Numba's cache on disk, without its readying of the compiler before each look-up.

    In Numba 0.68 that imports SciPy's LAPACK and compiles a memory manager, which takes longer than
    loading all the kernels. They use neither, and the compiler readies itself if one is not found.
    """

    def load_overload(self, signature: object, target_context: object) -> object:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


def _cache_for(function: Callable[..., Any]) -> object:
    """A cache on disk for a function, if there is a folder to keep it in."""
    # Numba notices edits only to a function's own file, not to the files that it calls into.
    function.__qualname__ += f"_{KERNEL_DIGEST}"
    try:
        return _CacheThatLoadsQuickly(function)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
    _AnnouncingCompiler.outlook = (
        "no folder is writable, so set NUMBA_CACHE_DIR to keep them for later runs"
    )
    return NullCache()


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and let other threads run meanwhile."""
    cache = _cache_for(function)
    dispatcher = numba.njit(nogil=True, pipeline_class=_AnnouncingCompiler, **_OPTIONS)(function)
    dispatcher._cache = cache
    return dispatcher


def helper(function: Callable[..., Any], **options: bool) -> Any:
    """Compile a function that only kernels call, and which is cached as a part of them."""
    no_wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(cache=False, **options, **_OPTIONS, **no_wrappers)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into each of its callers, so that its arguments stay in registers."""
    return helper(function, forceinline=True)


def share_with_kernels(*functions: Callable[..., Any]) -> None:
    """Let kernels call plain functions, which stay as they are for other callers."""
    for function in functions:
        register_jitable(forceinline=True, **_OPTIONS)(function)


def c_function(function: Callable[..., Any]) -> Any:
    """Compile, at once, a C function whose arguments and result are all 64-bit words."""
    cache = _cache_for(function)
    signature = ((numba.int64,) * function.__code__.co_argcount, numba.int64)
    compiled: Any = CFunc(function, signature, {}, dict(_OPTIONS), _AnnouncingCompiler)
    compiled._cache = cache
    compiled.compile()
    return compiled
