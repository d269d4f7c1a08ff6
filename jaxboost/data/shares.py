"""Sharing a column's bins out among its distinct values.

A value is heavy if it weighs more than a bin's share. Each heavy value gets one bin, and the runs
of light values between them share the other bins in proportion to their weight.
"""

import heapq

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.native.compiler import kernel

# For each distinct value but the smallest, the weight of all smaller values. A cut is named by its
# place in this array: cut i parts value i from value i + 1.
WeightBelow = Real[np.ndarray, " gaps"]


@kernel
def _choose_evenly(weight_below: np.ndarray, total: float, chosen: np.ndarray) -> int:
    """Fill `chosen` with the gaps that `even_cuts` returns, and count them."""
    n_chosen = 0
    gap = 0
    weight_used = 0.0
    while n_chosen < chosen.size and gap < weight_below.size:
        cuts_left = chosen.size - n_chosen
        if weight_below.size - gap > cuts_left:  # or else every gap that is left gets a cut
            target = weight_used + (total - weight_used) / (cuts_left + 1)
            # Move on while the next gap is nearer to the target.
            while gap + 1 < weight_below.size and (
                weight_below[gap] + weight_below[gap + 1] < 2 * target
            ):
                gap += 1
        chosen[n_chosen] = gap
        weight_used = weight_below[gap]
        n_chosen += 1
        gap += 1
    return n_chosen


def even_cuts(weight_below: WeightBelow, total: float, n_cuts: int) -> Int64[np.ndarray, " cuts"]:
    """Choose cuts from the bottom up, each aiming at an equal share of the weight that is left."""
    chosen = np.empty(n_cuts, np.int64)
    return chosen[: _choose_evenly(weight_below, total, chosen)]


@kernel
def _heaviest(weight_below: np.ndarray, total: float) -> float:
    """Return the greatest weight of any value, found without making an array of them."""
    heaviest = weight_below[0]
    for index in range(weight_below.size - 1):
        heaviest = max(heaviest, weight_below[index + 1] - weight_below[index])
    return max(heaviest, total - weight_below[-1])


def share_of_a_bin(weights: Float[np.ndarray, " values"], n_bins: int) -> float:
    """Return the weight that is left for each bin once every heavy value has taken one.

    Taking a heavy value out lowers the share, which can make others heavy in turn. There must be
    more values than bins.
    """
    largest = np.sort(np.partition(weights, -n_bins)[-n_bins:])[::-1]
    weight_left = weights.sum() - (np.cumsum(largest) - largest)
    shares = weight_left / np.arange(n_bins, 0, -1)
    n_heavy = np.count_nonzero(np.logical_and.accumulate(largest[:-1] > shares[:-1]))
    return float(max(shares[n_heavy], largest[n_heavy]))


def _apportion(weights: list[float], sizes: list[int], n_bins: int) -> list[int]:
    """Count out bins to runs of values: one each, heaviest first, then to the most crowded.

    A run has a weight, and a size, which is its number of values and so the most bins it can use.
    """
    counts = [0] * len(weights)
    # The least claim is met first: (whether the run has a bin, minus its weight per bin, the run).
    claims = [(False, -weight, run) for run, weight in enumerate(weights)]
    heapq.heapify(claims)
    for _ in range(n_bins):
        _, _, run = heapq.heappop(claims)
        counts[run] += 1
        if counts[run] < sizes[run]:
            weight_per_bin = weights[run] / counts[run]
            heapq.heappush(claims, (True, -weight_per_bin, run))
    return counts


def fair_cuts(weight_below: WeightBelow, total: float, n_cuts: int) -> Int64[np.ndarray, " cuts"]:
    """Choose cuts that set heavy values apart, wherever they lie. Gaps must outnumber cuts."""
    n_bins = n_cuts + 1
    if _heaviest(weight_below, total) <= total / n_bins:
        return even_cuts(weight_below, total, n_cuts)
    running = np.concatenate([[0.0], weight_below, [total]])
    weights = np.diff(running)
    heavy = np.flatnonzero(weights > share_of_a_bin(weights, n_bins))

    # The runs of light values between the heavy ones.
    firsts = np.append(0, heavy + 1)
    stops = np.append(heavy, len(weights))
    is_run = firsts < stops
    firsts = firsts[is_run]
    stops = stops[is_run]
    run_weights = running[stops] - running[firsts]
    counts = _apportion(run_weights.tolist(), (stops - firsts).tolist(), n_bins - len(heavy))

    bin_starts = [heavy]
    for first, stop, weight, count in zip(firsts, stops, run_weights, counts, strict=True):
        if count:  # or else the run joins the heavy value beside it
            inner = even_cuts(running[first + 1 : stop] - running[first], weight, count - 1)
            bin_starts += [np.array([first]), first + 1 + inner]
    # Every bin but the first has a cut, in the gap below its first value.
    return np.sort(np.concatenate(bin_starts))[1:] - 1
