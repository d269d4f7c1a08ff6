"""Frozen records that JAX can trace, some of whose fields are fixed at compile time."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

Record = TypeVar("Record")


def static() -> Any:
    """Mark a field of a `pytree` as no array: compiled code depends on its value."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[Record]) -> type[Record]:
    """Make a class a frozen dataclass, which `jit`, `vmap` and `grad` look inside."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
