"""A table that arrives in batches, and is kept in files."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Real
from numpy.typing import ArrayLike, DTypeLike

from jaxboost.data import sketch, tables
from jaxboost.data.arrays import Table
from jaxboost.data.conform import conform
from jaxboost.data.cuts import Cuts
from jaxboost.data.schema import Schema
from jaxboost.data.targets import RowData, Targets, copy_row_data, joined_targets

Folder = str | os.PathLike[str] | None
Batch = tuple[Table, ArrayLike] | Mapping[str, Table]

_ROW_DATA = ("y", "sample_weight", "extras", "group", "base_margin")


class SpooledTable(NamedTuple):
    """All batches as one table, whose features are mapped from a file."""

    X: Real[np.ndarray, "rows columns"]
    schema: Schema
    cuts: Cuts
    targets: Targets
    batch_sizes: tuple[int, ...]


def mapped_zeros(folder: Folder, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros in a file with no name, which goes with the array, however the process ends."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            # A full disk is then an error here, and not a signal when a page is first written.
            os.posix_fallocate(file.fileno(), 0, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def _split_batch(batch: Batch) -> tuple[Table, RowData]:
    """Return a batch's features, and its other arrays by name."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        X, y = batch
        return X, {"y": y}
    if not isinstance(batch, Mapping) or not {"X", "y"} <= set(batch) <= {"X", *_ROW_DATA}:
        raise TypeError(f"it must be a pair (X, y), or a dict of X and some of {_ROW_DATA}")
    return batch["X"], {name: values for name, values in batch.items() if name != "X"}


def spool(
    batches: Iterable[Batch],
    folder: Folder,
    max_bin: int,
    missing: float,
    categorical: Sequence[str | int],
) -> SpooledTable:
    """Read the batches once, and join them in a file.

    The columns' kinds and categories are known only after the last batch. So each batch is first
    sketched and saved with its own codes, and is then read back and given those of the whole.
    """
    batch_schemas: list[Schema] = []
    batch_row_data: list[RowData] = []

    def save_and_summarise(file: IO[bytes]) -> Iterator[sketch.Summary]:
        for number, batch in enumerate(batches):
            try:
                table, row_data = _split_batch(batch)
                if hasattr(table, "tocsr"):
                    raise TypeError("sparse batches are not supported; stack them in one matrix")
                matrix, schema = tables.read(table, missing, categorical)
                if not len(matrix):
                    continue
                row_data = copy_row_data(row_data, len(matrix))
            except (TypeError, ValueError) as error:
                raise type(error)(f"in batch {number}: {error}") from error
            batch_schemas.append(schema)
            batch_row_data.append(row_data)
            dense = np.asarray(matrix)
            np.save(file, dense)
            yield sketch.summarise(dense, schema, row_data["sample_weight"], max_bin)

    with tempfile.TemporaryFile(dir=folder) as file:
        summary = sketch.combine(save_and_summarise(file), max_bin)
        schema, cuts = sketch.schema_and_cuts(summary, max_bin)
        targets = joined_targets(batch_row_data)
        X = mapped_zeros(folder, (len(targets), schema.n_features), summary.dtype)
        file.seek(0)
        start = 0
        for batch_schema in batch_schemas:
            part = conform(np.load(file), batch_schema, schema, is_training=True)
            X[start : start + len(part)] = part
            start += len(part)
    batch_sizes = tuple(len(row_data["y"]) for row_data in batch_row_data)
    return SpooledTable(X=X, schema=schema, cuts=cuts, targets=targets, batch_sizes=batch_sizes)
