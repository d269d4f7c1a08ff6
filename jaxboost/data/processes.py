"""One table of which each process of a `jax.distributed` cluster holds some rows."""

import pickle
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxboost.data import binning, sketch
from jaxboost.data.bins import padded_size
from jaxboost.data.conform import conform
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Schema
from jaxboost.data.targets import Targets, joined_targets

Value = TypeVar("Value")


def from_every_process(make: Callable[[], Value]) -> list[Value]:
    """Each process's `make()`. If it fails in one, it fails in all; none is left waiting."""
    try:
        message = pickle.dumps((make(), None))
    except (OSError, TypeError, ValueError) as error:
        message = pickle.dumps((None, f"in process {jax.process_index()}: {error}"))
    sizes = multihost_utils.process_allgather(np.int32(len(message)))
    padded = np.frombuffer(message.ljust(padded_size(int(sizes.max()))), np.uint8)
    found = [pickle.loads(own.tobytes()) for own in multihost_utils.process_allgather(padded)]
    if errors := [error for _, error in found if error]:
        raise ValueError(errors[0])
    return [value for value, _ in found]


class SpreadDataset(Dataset):
    """It has every process's labels, in order, but `X` and `bins` hold only `own_rows`."""

    def __init__(self, make_local: Callable[[], Dataset]) -> None:
        made: list[Dataset] = []

        def describe() -> Any:
            made.append(local := make_local())
            if not isinstance(local.X, np.ndarray):
                raise TypeError("each process's X must be a dense table on the host")
            summary = sketch.summarise(local.X, local.schema, local.sample_weight, local.max_bin)
            return summary, local.columns(), local.max_bin

        summaries, row_data, max_bins = zip(*from_every_process(describe), strict=True)
        (local,), self.max_bin = made, max(max_bins)
        self.schema, self.cuts = sketch.settle(
            sketch.combine(summaries, self.max_bin), self.max_bin
        )
        Targets.__init__(self, **joined_targets(row_data).columns())
        self.counts = [len(own["y"]) for own in row_data]
        start = sum(self.counts[: jax.process_index()])
        self.own_rows = slice(start, start + len(local))
        self.X = conform(local.X, local.schema, self.schema, is_training=True)
        self.bins = binning.bin_for_growth(self.X, self.cuts, local.n_padded)

    def like(self, schema: Schema) -> Self:
        if conform(self.X, self.schema, schema) is not self.X:
            raise ValueError("across processes, init_model needs the columns and categories it had")
        return super().like(schema)

    def of_all_rows(self, compute: Callable[[Any, slice], np.ndarray]) -> np.ndarray:
        return np.concatenate(from_every_process(lambda: compute(self.X, self.own_rows)), axis=-1)


def gathered(make_local: Callable[[], dict[str, Dataset]]) -> dict[str, Dataset]:
    """Evaluation sets, each with the rows of every process. They must have one schema already."""
    parts = from_every_process(make_local)
    if any(list(own) != list(parts[0]) for own in parts):
        raise ValueError("every process must have evaluation sets of the same names")
    sets = parts[0]
    for name, whole in sets.items():
        own = [part[name] for part in parts]
        X, targets = (
            np.concatenate([part.X for part in own]),
            joined_targets([part.columns() for part in own]),
        )
        sets[name] = Dataset.of_parts(X, whole.schema, targets, whole.max_bin)
    return sets
