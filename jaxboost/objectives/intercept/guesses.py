"""Constant margins from which to search for the intercept."""

import numpy as np
from jaxtyping import Float, Real

_MAX_LABEL_COLUMNS = 2  # of labels that do not match the outputs, such as a time and an event
_N_RANDOM = 2

N_PLAIN = 3  # the first guesses are 0, 1 and the median label


def _from_labels(column: Real[np.ndarray, " rows"]) -> list[float]:
    """List the labels' location and spread, as the margins that the usual links would need."""
    labels = np.sort(column[np.isfinite(column)].astype(np.float64))
    if not len(labels):
        labels = np.zeros(1)
    low, median, high = labels[[len(labels) // 8, len(labels) // 2, len(labels) * 7 // 8]]
    mean = labels.mean()
    spread = labels.std()
    with np.errstate(all="ignore"):
        log_mean, log_spread, log_odds = np.log([abs(mean), spread, mean / (1 - mean)])
        logarithms = [log_mean, log_spread, log_odds, -log_mean, -log_spread]
        inverses = 1 / np.array([mean, spread])
    # A bound of a distribution's support has to start beyond every label.
    outside = [labels[0] - spread / 8, labels[-1] + spread / 8]
    return [median, mean, low, high, spread, *logarithms, *inverses, *outside]


def guesses_for(
    y: Real[np.ndarray, "rows *label"], n_outputs: int
) -> Float[np.ndarray, "guesses outputs"]:
    """List distinct, finite guesses, with the plainest first.

    Where there is a label for each output, each output gets the guesses of its own labels.
    """
    columns = y.reshape(len(y), -1).T
    if len(columns) == n_outputs:
        from_labels = np.transpose([_from_labels(column) for column in columns])
    else:
        values = np.concatenate([_from_labels(column) for column in columns[:_MAX_LABEL_COLUMNS]])
        from_labels = np.outer(values, np.ones(n_outputs))
    plain = np.outer([0, 1], np.ones(n_outputs))
    inside_unit_interval = np.outer([0.5, 0.1], np.ones(n_outputs))
    # Only these tell apart outputs that the loss treats alike, such as a mixture's components.
    random = np.random.default_rng(0).uniform(-1, 1, (_N_RANDOM, n_outputs))
    guesses = np.vstack([plain, from_labels, inside_unit_interval, random])
    guesses = np.where(np.isfinite(guesses), guesses, 0)
    return np.array(list(dict.fromkeys(map(tuple, guesses))))
