"""A table that arrives in batches, and is kept in files."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data import sketch, tables
from jaxboost.data.conform import conform
from jaxboost.data.cuts import Cuts
from jaxboost.data.schema import Schema
from jaxboost.data.targets import Targets, joined_targets

Folder = str | os.PathLike[str] | None

_ROW_DATA = ("y", "sample_weight", "extras", "group", "base_margin")


class Spooled(NamedTuple):
    X: np.ndarray
    schema: Schema
    cuts: Cuts
    targets: Targets
    batch_sizes: tuple[int, ...]


def mapped_zeros(folder: Folder, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """In a file with no name, which goes when the array does, however the process ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            # A full disk is then an error here, and not a signal when a page is first written.
            os.posix_fallocate(file.fileno(), 0, int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _as_columns(batch: Any) -> dict[str, Any]:
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return {"X": batch[0], "y": batch[1]}
    if not isinstance(batch, Mapping) or not {"X", "y"} <= set(batch) <= {"X", *_ROW_DATA}:
        raise TypeError(f"it must be a pair (X, y), or a dict of X and some of {_ROW_DATA}")
    return dict(batch)


def spool(
    batches: Iterable[Any], folder: Folder, max_bin: int, missing: Any, categorical: Sequence[Any]
) -> Spooled:
    """Go through the batches once. Their kinds and categories are known only at the end."""
    schemas: list[Schema] = []
    row_data: list[dict[str, Any]] = []

    def summaries(file: Any) -> Iterator[sketch.Summary]:
        for number, batch in enumerate(batches):
            try:
                columns = _as_columns(batch)
                if hasattr(columns["X"], "tocsr"):
                    raise TypeError("sparse batches are not supported; stack them in one matrix")
                X, schema = tables.read(columns.pop("X"), missing, categorical)
                if not len(X):
                    continue
                row_data.append(Targets.parts(len(X), **columns))
            except (TypeError, ValueError) as error:
                raise type(error)(f"in batch {number}: {error}") from error
            schemas.append(schema)
            np.save(file, dense := np.asarray(X))
            yield sketch.summarise(dense, schema, row_data[-1]["sample_weight"], max_bin)

    with tempfile.TemporaryFile(dir=folder) as file:
        summary = sketch.combine(summaries(file), max_bin)
        schema, cuts = sketch.settle(summary, max_bin)
        targets, start = joined_targets(row_data), 0
        X = mapped_zeros(folder, (len(targets), schema.n_features), summary.dtype)
        file.seek(0)
        for batch_schema in schemas:
            part = conform(np.load(file), batch_schema, schema, is_training=True)
            X[start : start + len(part)], start = part, start + len(part)
    return Spooled(X, schema, cuts, targets, tuple(len(part["y"]) for part in row_data))
