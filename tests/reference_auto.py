"""`update="auto"` in plain float64 NumPy, for one output and a loss for each row.

Newton boosting gives a leaf the value -G / (H + λ), where G and H sum its rows' gradients g and
Hessians h. That goes wrong where h is tiny, zero or negative. The remedy is a trust region: raise
each row's h to at least |g| / radius, so that |G| / H is at most the radius, and check the step
on the true loss. The radius then follows the steps that pass the check. Start reading at `boost`.

Left out are losses whose domain has an edge, that couple rows, or whose value disagrees with their
gradient; nonsmooth ones that fall without end; fits that stall; and the guards against rounding
and overflow. Weights must be positive. Trees try every split, so they are jaxboost's only if each
feature has few enough distinct values for a bin each.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MAX_BEND = 0.2  # how far from linear the gradient may be within `max_radius`
MIN_CURVED_SHARE = 0.25  # of the gradient, for a loss to be smooth
MOSTLY_CURVED_SHARE = 0.9  # below this, linear rows may have inflated `max_radius`
FAR_NEWTON_STEPS = 6  # and they have, if it is longer than this
PRIOR_STRENGTH = 30  # makes the penalty unit of log loss about 1, as it is in XGBoost
NONSMOOTH_UNIT_ROWS = 4
MAX_UNIT_SHARE = 1 / 16  # of all curvature, so that a few steep rows cannot forbid every split
MAX_UNIT_AGE = 0.45  # in summed learning rates, and changes of log(radius)
MIN_RELATIVE_GAIN = 1e-6  # of the parent's score
SEARCH_TRIALS = 3
MAX_HALVINGS = 10
TOLERATED_RISE = 0.01  # of some leaves' loss, as a share of the others' fall
REFUSED_STEP_SIZE = 0.3  # leaves were halved more than once
KINK_STEP_SIZE = 1 / 32  # a leaf that the search shortens this much sits on a kink
HELD_BACK_SHARE = 0.25  # of the other leaves' step size


@dataclass(frozen=True)
class Loss:
    """Three functions of (margins, labels), each with a result for every row."""

    value: Callable
    gradient: Callable
    hessian: Callable


def find_max_radius(loss, y, weight, margins):
    """How far rows can go downhill before their gradients stop changing linearly: the "reach".

    With g(d) a row's gradient after it has gone a distance d, bisect on log₂ d for the point where
    Σ |g(d) - 2 g(d/2) + g(0)| = MAX_BEND · Σ (|g(0)| + |g(d) - g(0)|).
    """
    start = loss.gradient(margins, y)
    downhill = -np.sign(start)
    log_distance = 0.0
    stride = 30.0
    for _ in range(12):
        distance = 2**log_distance
        middle = loss.gradient(margins + downhill * distance / 2, y)
        end = loss.gradient(margins + downhill * distance, y)
        bend = weight @ np.abs(end - 2 * middle + start)
        size = weight @ (np.abs(start) + np.abs(end - start))
        log_distance += stride if bend <= MAX_BEND * size else -stride
        stride /= 2
    return 2**log_distance


def find_useful_step(loss, y, weight, margins, shortest):
    """The first doubling of `shortest` at which rows, moving freely, gain half of what they can."""
    downhill = -np.sign(loss.gradient(margins, y))
    distances = shortest * 2.0 ** np.arange(40)
    gains = []
    for distance in distances:
        fall = loss.value(margins, y) - loss.value(margins + downhill * distance, y)
        gains.append(weight @ np.maximum(fall, 0))
    return distances[np.array(gains) >= max(gains) / 2][0]


def probe_loss(loss, y, weight, margins):
    """Measure the loss at the start. Returns the first radius, `max_radius` and `is_smooth`.

    A row is curved if its own Newton step |g| / h is within `max_radius`. The loss is smooth if
    such rows hold a fair share of Σ|g|. Otherwise it is nonsmooth, or "rough": its Hessian says
    little about a useful step.
    """
    max_radius = find_max_radius(loss, y, weight, margins)
    slope = np.abs(loss.gradient(margins, y))
    h = loss.hessian(margins, y)
    is_curved = h * max_radius >= slope
    curved_share = (weight @ (slope * is_curved)) / (weight @ slope)
    newton_step = (weight @ slope) / (weight @ np.abs(h)) if h.any() else np.inf

    if curved_share < MIN_CURVED_SHARE:
        shortest = min(max_radius, newton_step) / 4
        return find_useful_step(loss, y, weight, margins, shortest), max_radius, False

    # Where a loss is linear, as in Huber's tails, gradients stay straight however far rows go.
    if curved_share < MOSTLY_CURVED_SHARE and max_radius > FAR_NEWTON_STEPS * newton_step:
        max_radius = newton_step
    return max_radius, max_radius, True


def approximate(loss, y, margins, radius, is_smooth):
    """Each row's gradient g and curvature h, in the quadratic model that the tree is fitted to.

    Smooth:     g = L'(F),                                          h = max(L''(F), |g| / radius)
    Nonsmooth:  g = (L(F + radius/2) - L(F - radius/2)) / radius,   h = |g| / radius
    """
    if is_smooth:
        g = loss.gradient(margins, y)
        return g, np.maximum(loss.hessian(margins, y), np.abs(g) / radius)
    above = loss.value(margins + radius / 2, y)
    below = loss.value(margins - radius / 2, y)
    g = (above - below) / radius
    return g, np.abs(g) / radius


def penalty_unit(g, h, weight, max_radius, is_smooth):
    """The curvature that `reg_lambda` and `min_child_weight` count in, whatever the loss's scale.

    A typical row has the curvature Σ|g| / Σ(|g| / h). A nonsmooth loss takes a few such rows. A
    smooth one takes one, and adds a prior that steps are well within `max_radius`, in proportion
    to (Σg² / Σh) / max_radius².
    """
    row_steps = np.divide(np.abs(g), h, out=np.zeros_like(g), where=h > 0)
    typical = (weight @ np.abs(g)) / (weight @ row_steps)
    if is_smooth:
        dispersion = (weight @ g**2) / (weight @ h)
        unit = typical + PRIOR_STRENGTH * dispersion / max_radius**2
    else:
        unit = NONSMOOTH_UNIT_ROWS * typical
    row_weight = min(weight.mean(), 1)
    ceiling = (weight @ h) * max(MAX_UNIT_SHARE, row_weight / weight.sum())
    return min(row_weight * unit, ceiling)


def grow_tree(X, g, h, rows, depth, l2, min_curvature):
    """Split `rows` greedily, and return the rows of each leaf. `g` and `h` include the weights.

    A node's score is G² / (H + λ), and a split gains its children's scores less its parent's.
    """

    def score(node):
        return g[node].sum() ** 2 / (h[node].sum() + l2)

    if depth == 0:
        return [rows]
    best_gain = MIN_RELATIVE_GAIN * score(rows)
    best_children = None
    for column in X[rows].T:
        for threshold in np.unique(column)[1:]:
            left = rows[column < threshold]
            right = rows[column >= threshold]
            gain = score(left) + score(right) - score(rows)
            if gain > best_gain and min(h[left].sum(), h[right].sum()) >= min_curvature:
                best_gain = gain
                best_children = (left, right)
    if best_children is None:
        return [rows]
    leaves = []
    for child in best_children:
        leaves += grow_tree(X, g, h, child, depth - 1, l2, min_curvature)
    return leaves


@dataclass(frozen=True)
class Leaf:
    """The rows of one leaf, with the sum G of their gradients and the step -G / (H + λ)."""

    loss: Loss
    y: np.ndarray
    weight: np.ndarray
    margins: np.ndarray
    gradient_sum: float
    newton_step: float

    def loss_change(self, value):
        """The change of the true loss if this leaf takes `value`."""
        before = self.loss.value(self.margins, self.y)
        after = self.loss.value(self.margins + value, self.y)
        return self.weight @ (after - before)


def line_search(leaf, l2):
    """The multiple t of a leaf's step w that minimises φ(t) = loss_change(t·w) + ½λ(t·w)², roughly.

    The best t so far lies between `low` and `high`, and is 0 until a trial lowers φ. The next trial
    is the minimum of the parabola with φ'(0) = G·w that passes through the last trial, or else the
    geometric middle of the bracket's wider side. If all fail, the next, shorter one is returned.
    """
    slope = leaf.gradient_sum * leaf.newton_step
    low = best = lowest_change = 0.0
    high = np.inf
    trial = 1.0
    for _ in range(SEARCH_TRIALS):
        value = trial * leaf.newton_step
        change = leaf.loss_change(value) + l2 * value**2 / 2
        is_better = change < lowest_change
        if is_better:
            if trial > best:
                low = best
            else:
                high = best
            best = trial
            lowest_change = change
        elif trial > best:
            high = trial
        else:
            low = trial

        bend = 2 * (1 - change / (slope * trial))
        vertex = trial / np.clip(bend, 1 / 4, 16)
        if best == 0 or (is_better and 1.1 * low < vertex < high / 1.1):
            trial = vertex
        else:
            above = min(high, 16 * best)
            below = max(low, best / 4)
            wider_side = above if above / best >= best / below else below
            trial = np.sqrt(best * wider_side)
        trial = float(np.float16(trial))  # few digits, so that rounding seldom changes a trial
    return best if best > 0 else trial


def is_sufficient_decrease(leaves, values, learning_rate):
    """Armijo's condition: the loss falls by a fair share of the -Σ G·value that was promised.

    On a quadratic loss that share is 1 - learning_rate / 2, so less is asked of longer steps.
    """
    fall = 0.0
    promised = 0.0
    for leaf, value in zip(leaves, values, strict=True):
        fall -= leaf.loss_change(value)
        promised -= leaf.gradient_sum * value
    return fall >= max(0.75 - learning_rate, 0.25) * promised


def backtrack(leaves, values):
    """Halve the leaves that raise their rows' loss, until that is little beside the others' fall.

    Those that still do after MAX_HALVINGS are set to 0. Returns the values and the passes made.
    """
    halvings = 0
    while True:
        changes = np.array([leaf.loss_change(v) for leaf, v in zip(leaves, values, strict=True)])
        rise = changes[changes > 0].sum()
        fall = -changes[changes < 0].sum()
        if rise <= TOLERATED_RISE * fall:
            return values, halvings
        factor = 0.5 if halvings < MAX_HALVINGS else 0.0
        values = np.where(changes > 0, factor * values, values)
        halvings += 1


def mean_step_size(leaves, values, learning_rate, is_smooth):
    """The values as a multiple of those proposed, Σ|G·value| / Σ|G·rate·w|: the "stretch"."""
    gradient_sums = np.array([leaf.gradient_sum for leaf in leaves])
    newton_steps = np.array([leaf.newton_step for leaf in leaves])
    taken = np.abs(gradient_sums * values)
    proposed = np.abs(gradient_sums * learning_rate * newton_steps)
    step_size = taken.sum() / proposed.sum()

    # A leaf on a kink refuses a step of any length, which is no reason to hold the others back.
    is_free = taken > KINK_STEP_SIZE * proposed
    if not is_smooth and is_free.any():
        free_step_size = taken[is_free].sum() / proposed[is_free].sum()
        if step_size < HELD_BACK_SHARE * free_step_size:
            return free_step_size
    return step_size


def next_radius(radius, max_radius, leaves, step_size, is_smooth):
    """Grow the radius if the step size was over 2/3, and shrink it if it was less."""
    factor = 1.5 * step_size
    if not is_smooth:
        return radius * np.sqrt(np.clip(factor, 0.25, 4))
    if step_size < REFUSED_STEP_SIZE:
        # A radius far beyond the refused steps would take many rounds to begin to limit them.
        longest_step = max(abs(leaf.newton_step) for leaf in leaves)
        radius = min(radius, longest_step)
    return min(radius * np.clip(factor, 0.5, 1.5), max_radius)


def boost(
    loss,
    X,
    y,
    *,
    sample_weight,
    base_score,
    n_estimators,
    learning_rate,
    max_depth,
    reg_lambda,
    min_child_weight,
):
    """Yield each round's margins, and its entries in `model.history["update"]`."""
    weight = sample_weight
    all_rows = np.arange(len(y))
    margins = np.full(len(y), float(base_score))
    radius, max_radius, is_smooth = probe_loss(loss, y, weight, margins)
    unit_age = np.inf

    for round_number in range(n_estimators):
        # 1. The quadratic model of the loss, and the penalties in its units.
        g, h = approximate(loss, y, margins, radius, is_smooth)
        if unit_age > MAX_UNIT_AGE:
            unit = penalty_unit(g, h, weight, max_radius, is_smooth)
            unit_age = 0.0
        l2 = reg_lambda * unit
        min_curvature = min_child_weight * unit * (1 - 1e-4)  # exactly one unit must be enough

        # 2. The tree that minimises it.
        tree = grow_tree(X, weight * g, weight * h, all_rows, max_depth, l2, min_curvature)
        leaves = []
        for rows in tree:
            G = weight[rows] @ g[rows]
            H = weight[rows] @ h[rows]
            newton_step = -G / (H + l2) if min_curvature <= H else 0.0
            leaves.append(Leaf(loss, y[rows], weight[rows], margins[rows], G, newton_step))

        # 3. The step, on the true loss. The first round is always examined leaf by leaf.
        values = np.array([learning_rate * leaf.newton_step for leaf in leaves])
        if not is_smooth:
            values *= [line_search(leaf, l2) for leaf in leaves]
        halvings = 0
        if round_number == 0 or not is_sufficient_decrease(leaves, values, learning_rate):
            values, halvings = backtrack(leaves, values)
        for rows, value in zip(tree, values, strict=True):
            margins[rows] += value
        step_size = mean_step_size(leaves, values, learning_rate, is_smooth)
        yield {
            "margins": margins.copy(),
            "radius": radius,
            "penalty_unit": unit,
            "stretch": step_size,
            "halvings": halvings,
        }

        # 4. The next radius. The unit goes out of date as the margins and the radius move.
        new_radius = next_radius(radius, max_radius, leaves, step_size, is_smooth)
        unit_age += learning_rate + abs(np.log(new_radius / radius))
        radius = new_radius
