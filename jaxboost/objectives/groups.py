"""Laying out groups of coupled rows as a few rectangles.

JAX maps a loss over groups of one size. Padding all to the largest would waste too much, so groups
of similar size share a bucket, and each bucket is mapped separately.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int32, Int64

from jaxboost.data.bins import as_field

_MIN_WIDTH = 8


class Bucket(NamedTuple):
    """Groups of similar size. Padding repeats a group's first row, so that it holds valid data."""

    rows: Int32[Array, "groups width"]
    mask: Bool[Array, "groups width"]  # False for padding


class Groups(NamedTuple):
    """All groups of a data set. `lay_out` fills this with NumPy arrays, for `jax.device_put`."""

    buckets: tuple[Bucket, ...]
    places: Int32[Array, " rows"]  # where each row is, in all buckets flattened end to end
    ids: Int32[Array, " rows"]  # each row's group


def lay_out(
    rows: Int64[np.ndarray, " counted"], ids: Int64[np.ndarray, " counted"], n_rows: int
) -> Groups:
    """Put rows into buckets by their groups' ids.

    A bucket holds the groups whose sizes round up to one power of two, and is as wide as the
    largest. So a group is padded to under twice its size, and not at all if the sizes are equal.
    """
    order = np.argsort(ids, kind="stable")
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    rounded_sizes = np.maximum(2 ** np.ceil(np.log2(sizes)).astype(int), _MIN_WIDTH)
    all_ids = np.zeros(n_rows, np.int32)
    all_ids[rows] = ids
    places = np.zeros(n_rows, np.int32)
    n_places_used = 0
    buckets = []
    for rounded_size in np.unique(rounded_sizes):
        is_in_bucket = rounded_sizes == rounded_size
        offsets = np.arange(sizes[is_in_bucket].max())
        mask = offsets < sizes[is_in_bucket, None]
        members = rows[order[starts[is_in_bucket, None] + np.where(mask, offsets, 0)]]
        places[members[mask]] = n_places_used + np.flatnonzero(mask)
        n_places_used += mask.size
        buckets.append(Bucket(rows=as_field(members.astype(np.int32)), mask=as_field(mask)))
    return Groups(buckets=tuple(buckets), places=as_field(places), ids=as_field(all_ids))
