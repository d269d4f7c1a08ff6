"""The generated gauntlet's cases: distributions crossed with links and scales, and some others.

Each case has a loss in JAX, written as a user might, and a score in NumPy and SciPy that shares no
code with it. The score judges the model, the best constant and the margins that made the labels.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, gammaln, log_ndtr, logsumexp
from scipy import optimize, special, stats

import jaxboost as jb

N_ROWS = 9000
TRAIN, VALIDATION, TEST = slice(0, 5000), slice(5000, 6500), slice(6500, N_ROWS)
LABEL_SCALES = (1e-3, 1.0, 1e3)


class Case(NamedTuple):
    objective: jb.Objective
    X: np.ndarray
    y: np.ndarray
    row_data: dict  # `extras` or `group`, for all rows
    score: Callable  # each test row's loss at some margins; one number if rows are coupled
    constant_score: float
    true_score: float


def features_and_signals(seed):
    """Six features, and four functions of them that lie roughly between -1.5 and 1.5."""
    X = np.random.default_rng(seed).uniform(-2, 2, (N_ROWS, 6))
    signals = [
        0.6 * np.sin(2 * X[:, 0]) + 0.2 * X[:, 1] * X[:, 2] + 0.6 * (X[:, 3] > 0.5) - 0.2,
        0.4 * X[:, 4] + 0.4 * np.cos(2 * X[:, 1]),
        np.tanh(2 * X[:, 5]),
        0.5 * X[:, 2],
    ]
    return X, signals


class Link(NamedTuple):
    """From a margin to a positive parameter."""

    in_jax: Callable
    in_numpy: Callable


LINKS = {
    "log": Link(jnp.exp, np.exp),
    "softplus": Link(jax.nn.softplus, lambda margin: np.logaddexp(0, margin)),
    "identity": Link(lambda margin: margin, lambda margin: margin),
    "inverse": Link(lambda margin: 1 / margin, lambda margin: 1 / margin),
}


class Family(NamedTuple):
    """A distribution in SciPy's terms: shapes, perhaps a location, and a scale."""

    distribution: stats.rv_continuous
    standard_loss: Callable  # of the standardised label and the shapes
    positive_shapes: tuple[float, ...] = ()  # their typical values
    real_shapes: tuple[float, ...] = ()  # these come first, and need no link
    has_location: bool = False


def _student(z, df):
    return betaln(df / 2, 0.5) + jnp.log(df) / 2 + (df + 1) / 2 * jnp.log1p(z**2 / df)


def _extreme_value(z, shape):
    log_t = jnp.log1p(-shape * z) / shape
    return jnp.exp(log_t) - (1 - shape) * log_t


def _johnson(z, skew, tails):
    return (skew + tails * jnp.arcsinh(z)) ** 2 / 2 + jnp.log1p(z**2) / 2 - jnp.log(tails)


def _burr(z, c, d):
    return (d + 1) * jnp.log1p(z**c) - (c - 1) * jnp.log(z) - jnp.log(c) - jnp.log(d)


located = functools.partial(Family, has_location=True)
FAMILIES = {
    "exponential": Family(stats.expon, lambda z: z),
    "Rayleigh": Family(stats.rayleigh, lambda z: z**2 / 2 - jnp.log(z)),
    "half-Cauchy": Family(stats.halfcauchy, lambda z: jnp.log1p(z**2)),
    "Levy": Family(stats.levy, lambda z: 1 / (2 * z) + 1.5 * jnp.log(z)),
    "Normal": located(stats.norm, lambda z: z**2 / 2),
    "Laplace": located(stats.laplace, jnp.abs),
    "logistic": located(stats.logistic, lambda z: z + 2 * jax.nn.softplus(-z)),
    "Cauchy": located(stats.cauchy, lambda z: jnp.log1p(z**2)),
    "Gumbel": located(stats.gumbel_r, lambda z: z + jnp.exp(-z)),
    "gamma": Family(stats.gamma, lambda z, a: z - (a - 1) * jnp.log(z) + gammaln(a), (3,)),
    "Weibull": Family(
        stats.weibull_min, lambda z, c: z**c - (c - 1) * jnp.log(z) - jnp.log(c), (2,)
    ),
    "log-normal": Family(
        stats.lognorm, lambda z, s: (jnp.log(z) / s) ** 2 / 2 + jnp.log(s) + jnp.log(z), (0.5,)
    ),
    "inverse Gaussian": Family(
        stats.invgauss, lambda z, mu: (z - mu) ** 2 / (2 * z * mu**2) + 1.5 * jnp.log(z), (0.5,)
    ),
    "Student": located(stats.t, _student, (4,)),
    "skew Normal": located(stats.skewnorm, lambda z, a: z**2 / 2 - log_ndtr(a * z), (), (3,)),
    "extreme value": located(stats.genextreme, _extreme_value, (), (-0.2,)),
    "Burr": Family(stats.burr12, _burr, (3, 1.5)),
    "Johnson": located(stats.johnsonsu, _johnson, (1.5,), (-1,)),
}


def family_case(name, link_name, label_scale, seed=0):
    """The margins are the shapes, the location if there is one, and the scale."""
    family, link = FAMILIES[name], LINKS[link_name]
    X, signals = features_and_signals(seed)
    n_real, n_shapes = len(family.real_shapes), len(family.real_shapes + family.positive_shapes)
    typical_shapes = family.real_shapes + family.positive_shapes
    shapes = [
        typical * np.exp(0.3 * signal)
        for typical, signal in zip(typical_shapes, signals[2:], strict=False)
    ]
    if family.has_location:
        location, scale = 10 + 3 * signals[0], np.exp(0.5 * signals[1])
    else:
        location, scale = np.zeros(N_ROWS), np.exp(signals[0])
    truth = [*shapes, label_scale * location, label_scale * scale]
    y = family.distribution.rvs(*truth, random_state=seed + 1)

    def parameters(margins, inverse_link):
        real, positive = margins[:n_real], margins[n_real:n_shapes]
        location = margins[n_shapes] if family.has_location else 0
        return *real, *map(inverse_link, positive), location, inverse_link(margins[-1])

    def loss(pred, y):
        *shapes, location, scale = parameters(jnp.atleast_1d(pred), link.in_jax)
        return family.standard_loss((y - location) / scale, *shapes) + jnp.log(scale)

    def score_parameters(values):
        return -family.distribution.logpdf(y[TEST], *values)

    def score(margins):
        return score_parameters(parameters(margins.reshape(len(margins), -1).T, link.in_numpy))

    *first_shapes, first_location, first_scale = (np.median(values) for values in truth)
    placement = {"loc": first_location} if family.has_location else {"floc": 0}
    constant = family.distribution.fit(y[TEST], *first_shapes, scale=first_scale, **placement)
    objective = jb.Objective(loss, n_outputs=n_shapes + family.has_location + 1)
    true_score = score_parameters([values[TEST] for values in truth]).mean()
    return Case(objective, X, y, {}, score, score_parameters(constant).mean(), true_score)


def with_searched_constant(objective, X, y, score, truth, row_data=None):
    """A case whose best constant SciPy finds, starting from the mean of the true margins."""
    truth = truth[TEST]

    def score_constant(constant):
        return score(np.broadcast_to(constant.reshape(truth.shape[1:]), truth.shape)).mean()

    first = np.atleast_1d(truth.mean(axis=0))
    best = optimize.minimize(score_constant, first, method="Nelder-Mead")
    return Case(objective, X, y, row_data or {}, score, best.fun, score(truth).mean())


def poisson_case(link_name, label_scale, seed=0):
    """Counts in some unit. Many are 0, and the loss of those is least at the edge of the domain."""
    X, signals = features_and_signals(seed)
    link, mean = LINKS[link_name], 2 * np.exp(signals[0])
    counts = stats.poisson.rvs(mean, random_state=seed + 1)

    def loss(pred, y):
        return link.in_jax(pred) - y * jnp.log(link.in_jax(pred))

    def score_means(means):
        return -stats.poisson.logpmf(counts[TEST], means)

    def score(margins):
        return score_means(link.in_numpy(margins) / label_scale)

    scores = (score_means(counts[TEST].mean()).mean(), score_means(mean[TEST]).mean())
    return Case(jb.Objective(loss), X, label_scale * counts, {}, score, *scores)


def mixture_case(n_components, label_scale, seed=0):
    """Normal components, of which the margins are the logits, the means and the log scales."""
    X, signals = features_and_signals(seed)
    rng = np.random.default_rng(seed + 1)
    logits = np.outer(signals[1], np.linspace(-1, 1, n_components))
    means = np.column_stack([5 * k + 1.5 * signals[k] for k in range(n_components)]) * label_scale
    log_scales = np.full(means.shape, np.log(0.5 * label_scale))
    component = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    y = rng.normal(means, np.exp(log_scales))[np.arange(N_ROWS), component]

    def loss(pred, y):
        logits, means, log_scales = pred.reshape(3, n_components)
        densities = jax.scipy.stats.norm.logpdf(y, means, jnp.exp(log_scales))
        return -logsumexp(jax.nn.log_softmax(logits) + densities)

    def score(margins):
        logits, means, log_scales = np.split(margins, 3, axis=1)
        densities = stats.norm.logpdf(y[TEST, None], means, np.exp(log_scales))
        joint = special.log_softmax(logits, axis=1) + densities
        return -special.logsumexp(joint, axis=1)

    objective = jb.Objective(loss, n_outputs=3 * n_components)
    return with_searched_constant(objective, X, y, score, np.hstack([logits, means, log_scales]))


def product_case(rank, label_scale, seed=0):
    """A 3 x 3 matrix of centred labels in each row, as the product of two factors of low rank."""
    X, signals = features_and_signals(seed)
    rng = np.random.default_rng(seed + 1)
    left = np.column_stack(signals) @ rng.normal(size=(4, 3 * rank))
    right = rng.normal(size=3 * rank) + 0.3 * signals[2][:, None]
    truth = np.sqrt(label_scale) * np.hstack([left, right])

    def product(margins):
        left, right = margins[:, : 3 * rank], margins[:, 3 * rank :]
        matrices = left.reshape(-1, 3, rank) @ right.reshape(-1, rank, 3)
        return matrices.reshape(-1, 9)

    y = product(truth) + 0.3 * label_scale * rng.normal(size=(N_ROWS, 9))

    def loss(pred, y):
        left, right = pred[: 3 * rank].reshape(3, rank), pred[3 * rank :].reshape(rank, 3)
        return jnp.sum(((left @ right).ravel() - y) ** 2)

    def score(margins):
        return ((product(margins) - y[TEST]) ** 2).mean(axis=1)

    objective = jb.Objective(loss, n_outputs=6 * rank)
    return Case(objective, X, y, {}, score, y[TEST].var(axis=0).mean(), score(truth[TEST]).mean())


def _worst_tenth(errors, side, xp):
    return xp.mean(xp.sort(errors**2)[-(len(errors) // 10) :])


def _worst_absolute_half(errors, side, xp):
    return xp.mean(xp.sort(xp.abs(errors))[len(errors) // 2 :])


def _worst_side(errors, side, xp):
    return xp.max(xp.stack([xp.average(errors**2, weights=side == k) for k in range(4)]))


def _trimmed(errors, side, xp):
    return xp.mean(xp.sort(errors**2)[: len(errors) * 4 // 5])


def _rank_weighted(errors, side, xp):
    """Jaeckel's dispersion, whose weights are the ranks of the errors."""
    ranks = xp.argsort(xp.argsort(errors))
    return xp.mean((ranks / (len(errors) - 1) - 0.5) * errors)


def _root_mean_square(errors, side, xp):
    return xp.sqrt(xp.mean(errors**2))


COUPLED = {
    "worst tenth": _worst_tenth,
    "worst absolute half": _worst_absolute_half,
    "worst of four groups": _worst_side,
    "trimmed squares": _trimmed,
    "rank dispersion": _rank_weighted,
    "root mean square": _root_mean_square,
}


def coupled_case(name, label_scale, seed=0):
    """A function of all rows' errors, which `xp` evaluates in either NumPy or JAX."""
    X, signals = features_and_signals(seed)
    side = 2 * (X[:, 3] > 0.5) + (X[:, 4] > 0)
    truth = label_scale * (signals[0] + signals[1])
    y = truth + 0.3 * label_scale * np.random.default_rng(seed + 1).normal(size=N_ROWS)

    def loss(pred, y, side):
        return COUPLED[name](pred - y, side, jnp)

    def score(margins):
        return COUPLED[name](margins - y[TEST], side[TEST], np)

    objective = jb.Objective(loss, coupling="all")
    return with_searched_constant(objective, X, y, score, truth, {"extras": {"side": side}})


def _makers():
    for name, link in itertools.product(FAMILIES, LINKS):
        yield f"{name}, {link} link", functools.partial(family_case, name, link)
    for link in LINKS:
        yield f"Poisson, {link} link", functools.partial(poisson_case, link)
    for count in (2, 3):
        yield f"mixture of {count}", functools.partial(mixture_case, count)
    for rank in (1, 2):
        yield f"product of rank {rank}", functools.partial(product_case, rank)
    for name in COUPLED:
        yield f"coupled: {name}", functools.partial(coupled_case, name)


# Each takes the scale of the labels and a seed.
CASES = dict(_makers())
