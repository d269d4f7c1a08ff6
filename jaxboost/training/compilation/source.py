"""Naming a function's stages on disk without tracing it, which would take half a second.

The name must change with anything that could change the trace: the package's files, the function's
static arguments, and JAX's settings. Code that was changed after its import, by a patch or by a
notebook's reloading, gets no name. It is traced, and its stages are then found by their text.
"""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.native import executables
from jaxboost.objectives.tracing import Traced
from jaxboost.training.compilation.whole import Signature
from jaxboost.training.user_parts import UserPart

_PACKAGE = "jaxboost"
_PLAIN = (str, int, float, type(None), np.generic, np.dtype)


def _digest_of_files() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


_FILES_DIGEST = _digest_of_files()


class _Definition(NamedTuple):
    namespace: Mapping[str, object]
    name: str
    value: object
    code: object  # reloading swaps a function's code, and keeps the function


_as_imported: list[_Definition] = []


def remember_definitions() -> None:
    """Note the package's functions, methods and constants, once it has been imported."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_PACKAGE + ".")]
    namespaces: list[Mapping[str, object]] = [vars(module) for module in modules]
    namespaces += [
        vars(value)
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    for namespace in namespaces:
        for name, value in namespace.items():
            is_function = isinstance(value, types.FunctionType)
            if is_function or isinstance(value, type) or name.isupper():
                code = value.__code__ if isinstance(value, types.FunctionType) else None
                _as_imported.append(_Definition(namespace, name, value, code))


def _is_as_imported() -> bool:
    return bool(_as_imported) and all(
        namespace.get(name) is value and (code is None or getattr(value, "__code__", None) is code)
        for namespace, name, value, code in _as_imported
    )


class _HasNoName(Exception):
    """Something in a signature is not the same from process to process."""


def _describe(value: object) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, Traced | UserPart):
        yield value.digest
    elif isinstance(value, jax.tree_util.PyTreeDef):
        yield from _describe((value.node_data(), value.children()))
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__}{len(value)}"
        for item in value:
            yield from _describe(item)
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith(_PACKAGE):
        yield from _describe((type(value), list(vars(value).items())))
    elif isinstance(value, functools.partial):
        yield from _describe((value.func, value.args, list(value.keywords.items())))
    elif isinstance(value, types.FunctionType) and value.__module__.startswith(_PACKAGE):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        place = (value.__module__, value.__qualname__, value.__code__.co_firstlineno)
        yield from _describe((place, cells, value.__defaults__))
    else:
        raise _HasNoName


def key_for(signature: Signature) -> str | None:
    """Name the stages of a signature; None if no name could be trusted."""
    if not _is_as_imported():
        return None
    try:
        description = list(_describe(signature))
    except _HasNoName:
        return None
    settings = {
        name: value for name, value in jax.config.values.items() if isinstance(value, _PLAIN)
    }
    return executables.key_of(_FILES_DIGEST, description, sorted(settings.items()))
