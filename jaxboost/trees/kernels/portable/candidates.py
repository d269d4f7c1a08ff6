"""From histograms to the sides of every candidate, and the choice among them."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int64

from jaxboost.data.bins import (
    CATEGORY_BINS,
    END_CELL,
    FIRST_CELL,
    MAX_BINS,
    MISSING_CELL,
    Bins,
)
from jaxboost.trees.kernels.layout import (
    CURVATURE_CHANNEL,
    L2,
    LEAST_CURVATURE,
    BestCandidate,
    CandidateSums,
    Ordering,
    Ranks,
)

Histograms = Int64[Array, "nodes cells channels"]


def prefixes_of(bins: Bins, histograms: Histograms) -> Histograms:
    """Running sums over each feature's bins. What overflows on the way cancels."""
    running = lax.cumsum(histograms, axis=1)
    return running - (running - histograms)[:, bins.features[FIRST_CELL][bins.cell_feature]]


def _sorted(
    bins: Bins, histograms: Histograms, units: Float32[Array, " channels"], ordering: Ordering
) -> tuple[Histograms, Ranks]:
    """With each categorical feature's bins in the order that `layout.Ordering` describes."""
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    first, is_used = (
        bins.features[row, bins.categorical, None] for row in (FIRST_CELL, CATEGORY_BINS)
    )
    is_used = bin_ < is_used
    cells = jnp.where(is_used, first + bin_, bins.n_cells)
    own = histograms.at[:, cells].get(mode="fill", fill_value=0)
    sums = own.astype(jnp.float32) * units[None, None, None]
    G = sums[..., : ordering.shape[1]]
    H = sums[..., ordering[CURVATURE_CHANNEL].astype(jnp.int32)]
    l2, least = (ordering[row][None, None, None] for row in (L2, LEAST_CURVATURE))
    ratios = jnp.where((H > 0) & (least <= H), G / (H + l2), 0)
    output = lax.argmax((G * ratios).max(axis=2, keepdims=True), 3, jnp.int32)
    bits = lax.bitcast_convert_type(
        jnp.take_along_axis(ratios, output[..., None], 3)[..., 0], jnp.int32
    )
    keys = jnp.where(is_used[None], (bits ^ (bits >> 31 & 0x7FFFFFFF)) & -MAX_BINS, 0x7FFFFF00)
    order = jnp.sort(keys | bin_[None], axis=2) & MAX_BINS - 1
    in_order = jnp.take_along_axis(own, order[..., None], 2)
    ranks = jnp.zeros(histograms.shape[:2], jnp.uint8)
    ranks = ranks.at[:, cells].set(jnp.argsort(order, axis=2).astype(jnp.uint8), mode="drop")
    return histograms.at[:, cells].set(in_order, mode="drop"), ranks


def sides_of(
    bins: Bins, histograms: Histograms, units: Float32[Array, " channels"], ordering: Ordering
) -> CandidateSums:
    ranks = jnp.zeros((len(histograms), 0), jnp.uint8)
    if bins.has_categories:
        histograms, ranks = _sorted(bins, histograms, units, ordering)
    prefixes = prefixes_of(bins, histograms)
    total, left = prefixes[:, bins.features[END_CELL, 0] - 1][:, None, None], prefixes[:, None]
    if len(bins.is_candidate) == 2:
        missing = histograms[:, bins.features[MISSING_CELL][bins.cell_feature]]
        left = jnp.stack([prefixes, prefixes + missing], axis=1)
    sums = jnp.moveaxis(jnp.stack([left, total - left]).astype(jnp.float32), -1, 1)
    return CandidateSums(sums * units[None, :, None, None, None], ranks)


def best_candidates(
    bins: Bins,
    sides: CandidateSums,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> BestCandidate:
    n_nodes, n_directions, _ = scores.shape
    scores = jnp.where(allowed[:, None, bins.cell_feature] & ~jnp.isnan(scores), scores, -jnp.inf)
    best = scores.max(axis=(1, 2))
    is_best, last = scores == best[:, None, None], jnp.iinfo(jnp.int32).max
    feature = jnp.where(is_best, bins.cell_feature[None, None], last).min(axis=(1, 2))
    is_best &= bins.cell_feature[None, None] == feature[:, None, None]
    scan_order = jnp.stack([bins.cell_bin, 2 * MAX_BINS - 1 - bins.cell_bin])[:n_directions]
    step = jnp.where(is_best, scan_order[None], last).min(axis=(1, 2))
    direction, start = step // MAX_BINS, bins.features[FIRST_CELL, feature]
    bin_ = jnp.where(direction == 1, 2 * MAX_BINS - 1 - step, step)
    missing_bin = direction * (bins.features[MISSING_CELL, feature] - start)
    sums = sides.sums[:, :, jnp.arange(n_nodes), direction, start + bin_]
    test = jnp.stack([feature, bin_, missing_bin], axis=1)
    return BestCandidate(test, test[:, :0], best, jnp.moveaxis(sums, 2, 0))
