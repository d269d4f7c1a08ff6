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

import jax
import numpy as np

from jaxboost.native import executables
from jaxboost.objectives.tracing import Traced
from jaxboost.training.compilation.whole import Signature
from jaxboost.training.user_parts import UserPart

_PACKAGE = "jaxboost"
_NOT_TRACED = "jaxboost.native.compiler"  # and its classes note what they have printed
_PLAIN = (str, int, float, type(None), np.generic, np.dtype)


def _digest_of_files() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


_FILES_DIGEST = _digest_of_files()


# Each module's and class's attributes, and each table of constants, beside what it first held.
_as_imported: list[tuple[Mapping[str, object], dict[str, object]]] = []
_first_code: list[tuple[types.FunctionType, types.CodeType]] = []  # reloading swaps this


def remember_definitions() -> None:
    """Note the package's functions, methods and constants, once it has been imported."""
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(_PACKAGE + ".") or module_name == _NOT_TRACED:
            continue
        names = vars(module)
        fixed = {name: value for name, value in names.items() if callable(value) or name.isupper()}
        _as_imported.append((names, fixed))
        for name, value in fixed.items():
            if isinstance(value, dict) and name.isupper():
                _as_imported.append((value, dict(value)))
            elif isinstance(value, type) and value.__module__ == module_name:
                # An inherited method is noted as absent, so that overriding it shows.
                methods = [name for name in dir(value) if not name.startswith("__")]
                attributes = dict.fromkeys(methods) | dict(vars(value))
                attributes.pop("__annotations__", None)
                _as_imported.append((vars(value), attributes))
    functions = {
        value: value.__code__
        for _, first in _as_imported
        for value in first.values()
        if isinstance(value, types.FunctionType)
    }
    _first_code.extend(functions.items())


def patches() -> list[object]:
    """List what has taken the place of any of those definitions."""
    replaced = [
        namespace.get(name)
        for namespace, first in _as_imported
        for name, value in first.items()
        if namespace.get(name) is not value
    ]
    return replaced + [now.__code__ for now, code in _first_code if now.__code__ is not code]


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
    if not _as_imported or patches():
        return None
    try:
        description = list(_describe(signature))
    except _HasNoName:
        return None
    settings = {
        name: value for name, value in jax.config.values.items() if isinstance(value, _PLAIN)
    }
    return executables.key_of(_FILES_DIGEST, description, sorted(settings.items()))
