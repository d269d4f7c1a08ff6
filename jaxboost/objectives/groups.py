"""Laying out groups of coupled rows as a few rectangles."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int32, Int64

_LEAST_WIDTH = 8


class Bucket(NamedTuple):
    """Groups of similar size. Padding repeats a group's first row, so that it holds valid data."""

    rows: Int32[Array, "groups width"]
    mask: Bool[Array, "groups width"]


class Groups(NamedTuple):
    buckets: tuple[Bucket, ...]
    places: Int32[Array, " rows"]  # where each row is, in all buckets flattened end to end
    ids: Int32[Array, " rows"]


def lay_out(
    rows: Int64[np.ndarray, " counted"], ids: Int64[np.ndarray, " counted"], n_rows: int
) -> Groups:
    """Pad each group to under twice its size, or not at all if the sizes are equal."""
    order = np.argsort(ids, kind="stable")
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    widths = np.maximum(2 ** np.ceil(np.log2(sizes)).astype(int), _LEAST_WIDTH)
    buckets: list[Bucket] = []
    places, all_ids, used = np.zeros(n_rows, np.int32), np.zeros(n_rows, np.int32), 0
    all_ids[rows] = ids
    for width in np.unique(widths):
        own = widths == width
        offsets = np.arange(sizes[own].max())
        mask = offsets < sizes[own, None]
        members = rows[order[starts[own, None] + np.where(mask, offsets, 0)]]
        places[members[mask]] = used + np.flatnonzero(mask)
        used += mask.size
        buckets.append(Bucket._make((members.astype(np.int32), mask)))
    return Groups._make((tuple(buckets), places, all_ids))
