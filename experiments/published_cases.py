"""Losses from the literature, of families on which the default update was not developed.

Each function takes four signals and a random generator. It returns the loss, labels, and the
margins that are best for the distribution of those labels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, gammaln, i0e, logsumexp
from jax.scipy.stats import norm
from scipy import special, stats

import jaxboost as jb
from experiments.generated_cases import N_ROWS, TEST, features_and_signals, with_searched_constant

GROUP_SIZE = 10


def generalised_pareto(signals, rng):
    def loss(pred, y):
        log_scale, shape = pred
        return log_scale + (1 + 1 / shape) * jnp.log1p(shape * y * jnp.exp(-log_scale))

    log_scale, shape = 3 + signals[0], 0.3 + 0.1 * signals[2]
    y = stats.genpareto.rvs(shape, scale=np.exp(log_scale), random_state=rng)
    return loss, y, np.column_stack([log_scale, shape])


def ranked_probability_score(signals, rng):
    def loss(pred, y):
        scale = jnp.exp(pred[1])
        z = (y - pred[0]) / scale
        return scale * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / np.sqrt(np.pi))

    mean, log_scale = 280 + 8 * signals[0], 1 + 0.7 * signals[1]
    return loss, rng.normal(mean, np.exp(log_scale)), np.column_stack([mean, log_scale])


def von_mises(signals, rng):
    def loss(pred, y):
        concentration = jnp.exp(pred[1])
        return concentration * (1 - jnp.cos(y - pred[0])) + jnp.log(i0e(concentration))

    angle, log_concentration = 3 + signals[0], 1.5 + signals[1]
    y = rng.vonmises(angle, np.exp(log_concentration))
    return loss, y, np.column_stack([angle, log_concentration])


def dirichlet(signals, rng):
    def loss(pred, y):
        return -jax.scipy.stats.dirichlet.logpdf(y[:-1], jnp.exp(pred))

    log_alphas = 1.5 + 0.7 * np.column_stack(signals[:3])
    draws = rng.gamma(np.exp(log_alphas))
    return loss, draws / draws.sum(axis=1, keepdims=True), log_alphas


def kumaraswamy(signals, rng):
    def loss(pred, y):
        a, b = jnp.exp(pred)
        return -pred.sum() - (a - 1) * jnp.log(y) - (b - 1) * jnp.log1p(-(y**a))

    logs = np.column_stack([0.7 + 0.6 * signals[0], 1.2 + 0.5 * signals[1]])
    a, b = np.exp(logs).T
    return loss, (1 - rng.random(N_ROWS) ** (1 / b)) ** (1 / a), logs


def fissler_ziegel(signals, rng):
    """Value at risk and expected shortfall together, of returns. The second must be negative."""
    level = 0.1

    def loss(pred, y):
        at_risk, shortfall = pred
        excess = jnp.maximum(at_risk - y, 0) / level
        return (at_risk - excess) / shortfall + jnp.log(-shortfall)

    volatility, quantile = 0.01 * np.exp(signals[0]), stats.norm.ppf(level)
    truth = np.outer(volatility, [quantile, -stats.norm.pdf(quantile) / level])
    return loss, rng.normal(0, volatility), truth


def conway_maxwell_poisson(signals, rng):
    counts = np.arange(40.0)

    def loss(pred, y):
        dispersion = jnp.exp(pred[1])
        terms = jnp.arange(40.0)
        normaliser = logsumexp(terms * pred[0] - dispersion * gammaln(terms + 1))
        return normaliser - y * pred[0] + dispersion * gammaln(y + 1.0)

    log_rate, log_dispersion = 1.5 + 0.7 * signals[0], 0.3 + 0.2 * signals[2]
    logits = np.outer(log_rate, counts)
    logits -= np.outer(np.exp(log_dispersion), special.gammaln(counts + 1))
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    return loss, y, np.column_stack([log_rate, log_dispersion])


def beta_binomial(signals, rng):
    def loss(pred, y):
        a, b = jnp.exp(pred)
        return betaln(a, b) - betaln(y + a, 30 - y + b)

    logs = np.column_stack([1.5 + signals[0], 2 + 0.5 * signals[1]])
    return loss, rng.binomial(30, rng.beta(*np.exp(logs).T)), logs


def gompertz(signals, rng):
    """Ages at death, of which those over 90 are censored."""

    def loss(pred, y):
        log_hazard, ageing = pred[0], jnp.exp(pred[1])
        exposure = jnp.exp(log_hazard) * jnp.expm1(ageing * y) / ageing
        return exposure - (y < 90) * (log_hazard + ageing * y)

    log_hazard, ageing = -9 + 1.5 * signals[0], 0.09 * np.exp(0.05 * signals[2])
    age = np.log1p(ageing * rng.exponential(size=N_ROWS) / np.exp(log_hazard)) / ageing
    return loss, np.minimum(age, 90), np.column_stack([log_hazard, np.log(ageing)])


def plackett_luce(signals, rng):
    """ListMLE: the likelihood of each group's whole order."""

    def loss(pred, y):
        worst_first = pred[jnp.argsort(y)]
        return jnp.sum(jax.lax.cumlogsumexp(worst_first) - worst_first)

    worth = 1.5 * signals[0] + signals[1]
    return loss, worth + rng.gumbel(size=N_ROWS), worth


def clayton_copula(signals, rng):
    def loss(pred, y):
        theta = jnp.exp(pred)
        joint = (2 + 1 / theta) * jnp.log(jnp.sum(y**-theta) - 1)
        return joint + (1 + theta) * jnp.log(y).sum() - jnp.log1p(theta)

    log_theta = 0.5 + signals[0]
    theta, (u, w) = np.exp(log_theta), rng.random((2, N_ROWS))
    v = (1 + u**-theta * (w ** (-theta / (1 + theta)) - 1)) ** (-1 / theta)
    return loss, np.column_stack([u, v]), log_theta


def _sparsemax(scores):
    largest_first = -jnp.sort(-scores)
    threshold = jnp.max((jnp.cumsum(largest_first) - 1) / jnp.arange(1, len(scores) + 1))
    return jnp.maximum(scores - threshold, 0)


def sparsemax(signals, rng):
    def loss(pred, y):
        shares = _sparsemax(pred)
        return shares @ pred - shares @ shares / 2 - pred[y] + 0.5

    scores = 0.6 * np.column_stack(signals)
    cumulative = np.cumsum(jax.vmap(_sparsemax)(scores), axis=1)
    return loss, (rng.random((N_ROWS, 1)) > cumulative[:, :-1]).sum(axis=1), scores


def importance_fitting(signals, rng):
    """Least squares for the ratio of two densities. Labels say from which a row was drawn."""

    def loss(pred, y):
        return (1 - y) * pred**2 / 2 - y * pred

    ratio = np.exp(signals[0])
    return loss, 1.0 * (rng.random(N_ROWS) < ratio / (1 + ratio)), ratio


def birnbaum_saunders(signals, rng):
    def loss(pred, y):
        root = jnp.sqrt(y * jnp.exp(-pred[0]))
        z = (root - 1 / root) * jnp.exp(-pred[1])
        return z**2 / 2 + pred[1] - jnp.log(root + 1 / root)

    log_life, log_shape = 12 + signals[0], -0.7 + 0.4 * signals[1]
    y = stats.fatiguelife.rvs(np.exp(log_shape), scale=np.exp(log_life), random_state=rng)
    return loss, y, np.column_stack([log_life, log_shape])


def sharpe_ratio(signals, rng):
    def loss(pred, y):
        returns = jnp.tanh(pred) * y
        return -returns.mean() / returns.std()

    edge = 0.6 * signals[0]
    return loss, 0.01 * rng.normal(edge), np.arctanh(edge / (1 + edge**2))


def _case(make, coupling, label_scale, seed):
    """These have a scale of their own, so `label_scale` must be 1."""
    X, signals = features_and_signals(seed)
    loss, y, truth = make(signals, np.random.default_rng(seed + 1))
    objective = jb.Objective(loss, n_outputs=truth[0].size, coupling=coupling)
    row_data = {"group": np.arange(N_ROWS) // GROUP_SIZE} if coupling == "group" else {}
    by_unit = jax.jit(loss if coupling == "all" else jax.vmap(loss))

    def score(margins):
        arguments = (margins, y[TEST])
        if coupling == "group":
            arguments = [column.reshape(-1, GROUP_SIZE) for column in arguments]
        with jax.enable_x64(True):
            return np.asarray(by_unit(*arguments))

    return with_searched_constant(objective, X, y, score, truth, row_data)


_COUPLINGS = {plackett_luce: "group", sharpe_ratio: "all"}
_MAKERS = [
    generalised_pareto,
    ranked_probability_score,
    von_mises,
    dirichlet,
    kumaraswamy,
    fissler_ziegel,
    conway_maxwell_poisson,
    beta_binomial,
    gompertz,
    plackett_luce,
    clayton_copula,
    sparsemax,
    importance_fitting,
    birnbaum_saunders,
    sharpe_ratio,
]
CASES = {
    make.__name__: functools.partial(_case, make, _COUPLINGS.get(make, "row")) for make in _MAKERS
}
