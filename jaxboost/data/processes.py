"""One table of which each process of a `jax.distributed` cluster holds some rows."""

import pickle
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxboost.data import binning, sketch
from jaxboost.data.bins import padded_size
from jaxboost.data.conform import conform
from jaxboost.data.dataset import Dataset
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.targets import RowData, Targets, joined_targets

Value = TypeVar("Value")


def from_every_process(make: Callable[[], Value]) -> list[Value]:
    """Call `make()` in each process, and return all results to all of them.

    If it fails in one, it fails in all, so that none is left waiting.
    """
    from jax.experimental import multihost_utils  # a single process never needs it

    try:
        message = pickle.dumps((make(), None))
    except (OSError, TypeError, ValueError) as error:
        message = pickle.dumps((None, f"in process {jax.process_index()}: {error}"))
    # Gathered arrays must have one shape, and `pickle` ignores whatever follows a message.
    sizes = multihost_utils.process_allgather(np.int32(len(message)))
    padded = np.frombuffer(message.ljust(padded_size(int(sizes.max()))), np.uint8)
    values = []
    for received in multihost_utils.process_allgather(padded):
        value, failure = pickle.loads(received.tobytes())
        if failure:
            raise ValueError(failure)
        values.append(value)
    return values


class _Part(NamedTuple):
    """What one process tells the others about its rows."""

    summary: sketch.Summary
    row_data: RowData
    max_bin: int


class SpreadDataset(Dataset):
    """A `Dataset` with every process's labels, in order, but the features of only `own_rows`."""

    def __init__(self, make_local: Callable[[], Dataset]) -> None:
        local: Dataset

        # The local rows are read in here, so that an error in them reaches every process.
        def describe_local_rows() -> _Part:
            nonlocal local
            local = make_local()
            if not isinstance(local.X, np.ndarray):
                raise TypeError("each process's X must be a dense table on the host")
            summary = sketch.summarise(local.X, local.schema, local.sample_weight, local.max_bin)
            return _Part(summary=summary, row_data=local.columns(), max_bin=local.max_bin)

        parts = from_every_process(describe_local_rows)
        self.max_bin = max(part.max_bin for part in parts)
        summary = sketch.combine([part.summary for part in parts], self.max_bin)
        self.schema, self.cuts = sketch.schema_and_cuts(summary, self.max_bin)
        targets = joined_targets([part.row_data for part in parts])
        Targets.__init__(self, **targets.columns())
        self.counts = [len(part.row_data["y"]) for part in parts]  # of each process's rows
        start = sum(self.counts[: jax.process_index()])
        self.own_rows = slice(start, start + len(local))
        self.X = conform(local.X, local.schema, self.schema, is_training=True)
        self.bins = binning.bin_for_growth(self.X, self.cuts, local.n_padded)

    def like(self, schema: Schema) -> Self:
        if conform(self.X, self.schema, schema) is not self.X:
            raise ValueError("across processes, init_model needs the columns and categories it had")
        return super().like(schema)

    def of_all_rows(self, compute: Callable[[Matrix, slice], np.ndarray]) -> np.ndarray:
        return np.concatenate(from_every_process(lambda: compute(self.X, self.own_rows)), axis=-1)


def gathered(make_local: Callable[[], dict[str, Dataset]]) -> dict[str, Dataset]:
    """Return evaluation sets, each with the rows of every process. They must have one schema."""
    sets_by_process = from_every_process(make_local)
    names = list(sets_by_process[0])
    if any(list(sets) != names for sets in sets_by_process):
        raise ValueError("every process must have evaluation sets of the same names")
    joined = {}
    for name in names:
        parts = [sets[name] for sets in sets_by_process]
        X = np.concatenate([part.X for part in parts])
        targets = joined_targets([part.columns() for part in parts])
        joined[name] = Dataset.of_parts(X, parts[0].schema, targets, parts[0].max_bin)
    return joined
