"""Losses written as a user would, against the library that was built for each.

Both sides get the same splits, rate and depth, and stop early on the same validation rows.
"""

import argparse
import contextlib
import functools
import io
import time

import jax
import jax.numpy as jnp
import numpy as np
import xgboost as xgb
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance, ndcg_score

import jaxboost as jb
from experiments import datasets
from experiments.tables import print_header, print_row

ROUNDS, PATIENCE = 2000, 50


def split(units: np.ndarray, seed: int) -> list[np.ndarray]:
    """Masks for 60%, 20% and 20% of the units."""
    part = np.random.default_rng(seed).permutation(units.max() + 1)[units] % 5
    return [part < 3, part == 3, part == 4]


def margins_of_both(objective, params, X, y, parts, *, their_y=None, columns=None, **options):
    """Test margins. `columns` holds further arguments of a Dataset and of a DMatrix."""
    ours, theirs = columns or ({}, {})
    sets = [
        jb.Dataset(X[rows], y[rows], **jax.tree.map(lambda own, rows=rows: own[rows], ours))
        for rows in parts
    ]
    shared = {"max_depth": 4, "learning_rate": 0.1}
    model = jb.train(
        objective,
        sets[0],
        eval_set=sets[1],
        n_estimators=ROUNDS,
        early_stopping_rounds=PATIENCE,
        verbose=False,
        **shared,
        **options,
    )
    labels = y if their_y is None else their_y
    sets = [
        xgb.DMatrix(X[rows], labels[rows], **{name: own[rows] for name, own in theirs.items()})
        for rows in parts
    ]
    booster = xgb.train(
        params | shared,
        sets[0],
        ROUNDS,
        evals=[(sets[1], "validation")],
        early_stopping_rounds=PATIENCE,
        verbose_eval=False,
    )
    best = (0, booster.best_iteration + 1)
    return model.predict(X[parts[2]]), booster.predict(
        sets[2], output_margin=True, iteration_range=best
    )


def _insurance(loss, label, params, power, seed):
    X, table = datasets.fremtpl2()
    y, exposure = table[label].to_numpy(), table["Exposure"].to_numpy()
    parts = split(np.arange(len(y)), seed)
    columns = ({"extras": {"exposure": exposure}}, {"weight": exposure})
    both = margins_of_both(loss, params, X, y, parts, their_y=y / exposure, columns=columns)
    rate, weight = (y / exposure)[parts[2]], exposure[parts[2]]
    return [
        mean_tweedie_deviance(rate, np.exp(own), sample_weight=weight, power=power) for own in both
    ]


def poisson(seed):
    """fremtpl2 claim counts against XGBoost: deviance"""

    def loss(pred, y, exposure):
        return exposure * jnp.exp(pred) - y * pred

    return _insurance(loss, "ClaimNb", {"objective": "count:poisson"}, 1, seed)


def tweedie(seed):
    """fremtpl2 claim amounts against XGBoost: deviance"""

    def loss(pred, y, exposure):
        return exposure * jnp.exp(pred / 2) + y * jnp.exp(-pred / 2)

    return _insurance(loss, "ClaimAmount", {"objective": "reg:tweedie"}, 1.5, seed)


def cox(seed):
    """flchain against XGBoost: negative log partial likelihood per event"""

    def loss(pred, y):
        order = jnp.argsort(-abs(y))
        pred, y = pred[order], y[order]
        at_risk = jnp.cumsum(jnp.exp(pred))[jnp.searchsorted(-abs(y), -abs(y), side="right") - 1]
        return jnp.sum((y > 0) * (jnp.log(at_risk) - pred)) / jnp.sum(y > 0)

    table = datasets.frame("flchain")
    X, y = (
        datasets.features(table, "futime", "death", "chapter"),
        ((table["futime"] + 1.0) * (2 * table["death"] - 1)).to_numpy(),
    )
    parts = split(np.arange(len(y)), seed)
    both = margins_of_both(
        jb.Objective(loss, coupling="all"), {"objective": "survival:cox"}, X, y, parts
    )
    return [float(loss(own, y[parts[2]])) for own in both]


def ranking(seed):
    """The ranking set against XGBoost: 1 - NDCG@10"""

    def loss(pred, y, mask):
        gain = jnp.where(mask, 2.0**y - 1, 0)
        ideal = jnp.sum(-jnp.sort(-gain) / jnp.log2(jnp.arange(len(y)) + 2.0))
        at_stake = jnp.maximum(gain[:, None] - gain[None], 0) * mask[None] / jnp.maximum(ideal, 1)
        return jnp.log1p(jnp.sum(at_stake * jax.nn.softplus(pred[None] - pred[:, None])))

    X, y, query = datasets.ranking()
    parts, params = split(query, seed), {"objective": "rank:ndcg", "eval_metric": "ndcg@10"}
    both = margins_of_both(
        jb.Objective(loss, coupling="group"),
        params,
        X,
        y,
        parts,
        columns=({"group": query}, {"qid": query}),
        early_stopping_metric="ndcg@10",
    )
    gain, query = 2 ** y[parts[2]] - 1, query[parts[2]]
    groups = [query == own for own in np.unique(query) if np.sum(query == own) > 1]
    return [
        1 - np.mean([ndcg_score([gain[rows]], [own[rows]], k=10) for rows in groups])
        for own in both
    ]


def normal(name, seed):
    """For two updates: our test NLL, NGBoost's, and the seconds of each, at its rate and depth."""
    from ngboost import NGBRegressor

    def loss(pred, y):
        return pred[1] + ((y - pred[0]) * jnp.exp(-pred[1])) ** 2 / 2

    def sample(key, pred):
        return pred[0] + jnp.exp(pred[1]) * jax.random.normal(key)

    X, y = datasets.labelled(name)
    train, validation, (X_test, y_test) = (
        (X[rows], y[rows]) for rows in split(np.arange(len(y)), seed)
    )
    options = {
        "n_estimators": ROUNDS,
        "early_stopping_rounds": PATIENCE,
        "learning_rate": 0.01,
        "verbose": False,
    }

    def ours(update):
        objective = jb.Objective(loss, n_outputs=2, sample=sample)
        fit = functools.partial(
            jb.train, objective, *train, eval_set=validation, max_depth=3, update=update
        )
        fit(**options | {"n_estimators": 1})  # compiles
        began = time.perf_counter()
        mean, log_scale = fit(**options).predict(X_test).T
        return -stats.norm.logpdf(
            y_test, mean, np.exp(log_scale)
        ).mean(), time.perf_counter() - began

    results, began = [ours("auto"), ours("natural")], time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        model = NGBRegressor(random_state=seed, **options).fit(
            *train, X_val=validation[0], Y_val=validation[1]
        )
    theirs = -model.pred_dist(X_test, max_iter=model.best_val_loss_itr + 1).logpdf(y_test).mean()
    return [(nll, theirs, seconds, time.perf_counter() - began) for nll, seconds in results]


def _report(name, runs):
    ours, theirs = runs[:, :2].T
    difference = f"{np.mean(ours - theirs):+.3g} ± {stats.sem(ours - theirs):.2g}"
    speed = f"{runs[:, 3].sum() / runs[:, 2].sum():.0f}x" if runs.shape[1] > 2 else ""
    print_row(name, len(runs), ours.mean(), theirs.mean(), difference, speed)


STUDIES = {
    "poisson": (poisson, 5),
    "tweedie": (tweedie, 5),
    "cox": (cox, 10),
    "ranking": (ranking, 20),
}
NORMAL_SETS = ("uci_concrete", "uci_energy", "uci_wine", "uci_yacht", "uci_power")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=[*STUDIES, *NORMAL_SETS])
    print_header(
        "Study", "Splits", "jaxboost", "Specialist", "Difference ± standard error", "Speed-up"
    )
    for name in parser.parse_args().studies:
        if name in STUDIES:
            study, n_splits = STUDIES[name]
            _report(study.__doc__, np.array([study(seed) for seed in range(n_splits)]))
        else:
            runs = np.array([normal(name, seed) for seed in range(5)])
            _report(f"{name} against NGBoost: NLL", runs[:, 0])
            _report(f"{name}, with natural gradients", runs[:, 1])
