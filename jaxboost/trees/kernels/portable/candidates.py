"""From histograms to the sums on both sides of every candidate, and the choice among them."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, Int64

from jaxboost.data.bins import CATEGORY_BINS, END_CELL, FIRST_CELL, MAX_BINS, MISSING_CELL, Bins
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

_LAST_KEY = 0x7FFFFF00  # above that of any ratio


def prefixes_of(bins: Bins, histograms: Histograms) -> Histograms:
    """Give the running sums over each feature's bins. What overflows on the way cancels."""
    running = lax.cumsum(histograms, axis=1)
    first_cell_of_feature = bins.features[FIRST_CELL][bins.cell_feature]
    return running - (running - histograms)[:, first_cell_of_feature]


def _sort_keys(
    sums: Float32[Array, "nodes features bins channels"], ordering: Ordering
) -> Int32[Array, "nodes features bins"]:
    """Give integers in the order of G / (H + λ), whose last 8 bits are 0."""
    G = sums[..., : ordering.shape[1]]
    H = sums[..., ordering[CURVATURE_CHANNEL].astype(jnp.int32)]
    l2 = ordering[L2][None, None, None]
    least_curvature = ordering[LEAST_CURVATURE][None, None, None]
    ratios = jnp.where((H > 0) & (least_curvature <= H), G / (H + l2), 0)
    strongest_output = lax.argmax((G * ratios).max(axis=2, keepdims=True), 3, jnp.int32)
    ratio = jnp.take_along_axis(ratios, strongest_output[..., None], 3)[..., 0]
    bits = lax.bitcast_convert_type(ratio, jnp.int32)
    in_order = bits ^ (bits >> 31 & 0x7FFFFFFF)  # the bits of negative floats run backwards
    return in_order & -MAX_BINS


def _sort_categories(
    bins: Bins, histograms: Histograms, units: Float32[Array, " channels"], ordering: Ordering
) -> tuple[Histograms, Ranks]:
    """Put each categorical feature's bins in the order that `layout.Ordering` describes."""
    bin_ = jnp.arange(MAX_BINS, dtype=jnp.int32)[None]
    first_cell = bins.features[FIRST_CELL, bins.categorical, None]
    is_used = bin_ < bins.features[CATEGORY_BINS, bins.categorical, None]
    cells = jnp.where(is_used, first_cell + bin_, bins.n_cells)
    by_bin = histograms.at[:, cells].get(mode="fill", fill_value=0)
    keys = _sort_keys(by_bin.astype(jnp.float32) * units[None, None, None], ordering)
    keys = jnp.where(is_used[None], keys, _LAST_KEY)
    order = jnp.sort(keys | bin_[None], axis=2) & MAX_BINS - 1
    in_order = jnp.take_along_axis(by_bin, order[..., None], 2)
    ranks = jnp.zeros(histograms.shape[:2], jnp.uint8)
    ranks = ranks.at[:, cells].set(jnp.argsort(order, axis=2).astype(jnp.uint8), mode="drop")
    return histograms.at[:, cells].set(in_order, mode="drop"), ranks


def candidate_sums(
    bins: Bins, histograms: Histograms, units: Float32[Array, " channels"], ordering: Ordering
) -> CandidateSums:
    """Sum both sides of every candidate, and turn the sums from fixed point to float32."""
    ranks = jnp.zeros((len(histograms), 0), jnp.uint8)
    if bins.has_categories:
        histograms, ranks = _sort_categories(bins, histograms, units, ordering)
    prefixes = prefixes_of(bins, histograms)
    total = prefixes[:, bins.features[END_CELL, 0] - 1][:, None, None]
    left = prefixes[:, None]
    if len(bins.is_candidate) == 2:
        missing = histograms[:, bins.features[MISSING_CELL][bins.cell_feature]]
        left = jnp.stack([prefixes, prefixes + missing], axis=1)
    sums = jnp.moveaxis(jnp.stack([left, total - left]).astype(jnp.float32), -1, 1)
    return CandidateSums(sums * units[None, :, None, None, None], ranks)


def best_candidates(
    bins: Bins,
    candidates: CandidateSums,
    scores: Float32[Array, "nodes directions cells"],
    allowed: Bool[Array, "nodes features"],
) -> BestCandidate:
    """Find each node's highest score, and break ties as `layout.HistogramKernels` says."""
    n_nodes, n_directions, _ = scores.shape
    scores = jnp.where(allowed[:, None, bins.cell_feature] & ~jnp.isnan(scores), scores, -jnp.inf)
    best_score = scores.max(axis=(1, 2))
    is_best = scores == best_score[:, None, None]

    never = jnp.iinfo(jnp.int32).max
    feature = jnp.where(is_best, bins.cell_feature[None, None], never).min(axis=(1, 2))
    is_best &= bins.cell_feature[None, None] == feature[:, None, None]

    # XGBoost scans a feature's bins upwards in direction 0, and then downwards in direction 1.
    scan_order = jnp.stack([bins.cell_bin, 2 * MAX_BINS - 1 - bins.cell_bin])[:n_directions]
    step = jnp.where(is_best, scan_order[None], never).min(axis=(1, 2))
    direction = step // MAX_BINS
    bin_ = jnp.where(direction == 1, 2 * MAX_BINS - 1 - step, step)

    first_cell = bins.features[FIRST_CELL, feature]
    missing_bin = direction * (bins.features[MISSING_CELL, feature] - first_cell)
    sums = candidates.sums[:, :, jnp.arange(n_nodes), direction, first_cell + bin_]
    return BestCandidate(
        test=jnp.stack([feature, bin_, missing_bin], axis=1),
        words=jnp.zeros((n_nodes, 0), jnp.int32),
        score=best_score,
        child_sums=jnp.moveaxis(sums, 2, 0),
    )
