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
    count, index, used = 0, 0, 0.0
    while count < chosen.size and index < weight_below.size:
        if weight_below.size - index > chosen.size - count:
            target = used + (total - used) / (chosen.size - count + 1)
            while index + 1 < weight_below.size and (
                weight_below[index] + weight_below[index + 1] < 2 * target
            ):
                index += 1
        chosen[count], used = index, weight_below[index]
        count, index = count + 1, index + 1
    return count


def even_cuts(weight_below: WeightBelow, total: float, n_cuts: int) -> Int64[np.ndarray, " cuts"]:
    """Cuts from the bottom up, each of which aims at an equal share of the weight that is left."""
    chosen = np.empty(n_cuts, np.int64)
    return chosen[: _choose_evenly(weight_below, total, chosen)]


@kernel
def _heaviest(weight_below: np.ndarray, total: float) -> float:
    """The greatest weight of any value, found without making an array of them."""
    heaviest = weight_below[0]
    for index in range(weight_below.size - 1):
        heaviest = max(heaviest, weight_below[index + 1] - weight_below[index])
    return max(heaviest, total - weight_below[-1])


def share_of_a_bin(weights: Float[np.ndarray, " values"], n_bins: int) -> float:
    """The weight that is left for each bin once every heavy value has taken one.

    Taking a heavy value out lowers the share, which can make others heavy in turn. There must be
    more values than bins.
    """
    largest = np.sort(np.partition(weights, -n_bins)[-n_bins:])[::-1]
    weight_left = weights.sum() - (np.cumsum(largest) - largest)
    shares = weight_left / np.arange(n_bins, 0, -1)
    n_heavy = np.count_nonzero(np.logical_and.accumulate(largest[:-1] > shares[:-1]))
    return float(max(shares[n_heavy], largest[n_heavy]))


def _apportion(weights: list[float], sizes: list[int], n_bins: int) -> list[int]:
    """Count out bins to runs of values: one each, heaviest first, then to the most crowded."""
    counts = [0] * len(weights)
    queue = [(False, -weight, run) for run, weight in enumerate(weights)]
    heapq.heapify(queue)
    for _ in range(n_bins):
        *_, run = heapq.heappop(queue)
        counts[run] += 1
        if counts[run] < sizes[run]:
            heapq.heappush(queue, (True, -weights[run] / counts[run], run))
    return counts


def fair_cuts(weight_below: WeightBelow, total: float, n_cuts: int) -> Int64[np.ndarray, " cuts"]:
    """Cuts that set heavy values apart, wherever they lie. There must be more gaps than cuts."""
    n_bins = n_cuts + 1
    if _heaviest(weight_below, total) <= total / n_bins:
        return even_cuts(weight_below, total, n_cuts)
    running = np.concatenate([[0.0], weight_below, [total]])
    weights = np.diff(running)
    heavy = np.flatnonzero(weights > share_of_a_bin(weights, n_bins))

    firsts = np.append(0, heavy + 1)
    stops = np.append(heavy, len(weights))
    is_run = firsts < stops
    firsts, stops = firsts[is_run], stops[is_run]
    run_weights = running[stops] - running[firsts]
    counts = _apportion(run_weights.tolist(), (stops - firsts).tolist(), n_bins - len(heavy))

    bin_starts = [heavy]
    for first, stop, weight, count in zip(firsts, stops, run_weights, counts, strict=True):
        if count:  # or else the run joins the heavy value beside it
            inner = even_cuts(running[first + 1 : stop] - running[first], weight, count - 1)
            bin_starts += [np.array([first]), first + 1 + inner]
    return np.sort(np.concatenate(bin_starts))[1:] - 1
