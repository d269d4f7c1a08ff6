"""The built-in metrics against scikit-learn and brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from jaxboost.boosting.metrics import resolve_metrics


def score(name, pred, y, **keywords):
    return resolve_metrics(name, None)[0][name].score(pred, y, keywords)


def brute_concordance(risk, time, event, weight):
    outlived = (time[None] > time[:, None]) | (time[None] == time[:, None]) & ~event[None]
    pairs = outlived * (event * weight)[:, None] * weight[None]
    return np.sum(pairs * (1 + np.sign(risk[:, None] - risk[None])) / 2) / pairs.sum()


@given(seed=st.integers(0, 2**32 - 1), weighted=st.booleans())
@settings(max_examples=20)
def test_against_references(seed, weighted):
    rng = np.random.default_rng(seed)
    weight = rng.uniform(0.1, 2, 120) if weighted else None
    p, binary = rng.integers(1, 20, 120) / 20, rng.integers(0, 2, 120)
    many, classes, amount = (
        rng.dirichlet(np.ones(3), 120),
        rng.integers(0, 3, 120),
        rng.gamma(2, size=120),
    )
    cases = [
        ("rmse", p, amount, sk.root_mean_squared_error),
        ("rmsle", p, amount, sk.root_mean_squared_log_error),
        ("mae", p, amount, sk.mean_absolute_error),
        ("poisson-deviance", p, classes, sk.mean_poisson_deviance),
        ("gamma-deviance", p, amount, sk.mean_gamma_deviance),
        (
            "tweedie-deviance@1.2",
            p,
            classes,
            lambda *both, **w: sk.mean_tweedie_deviance(*both, power=1.2, **w),
        ),
        ("logloss", p, binary, sk.log_loss),
        ("mlogloss", many, classes, sk.log_loss),
        ("error", p, binary, lambda y, p, **w: sk.zero_one_loss(y, p > 0.5, **w)),
        ("merror", many, classes, lambda y, p, **w: sk.zero_one_loss(y, p.argmax(1), **w)),
        ("auc", p, binary, sk.roc_auc_score),
        ("auc", many, classes, lambda *both, **w: sk.roc_auc_score(*both, multi_class="ovr", **w)),
        ("aucpr", p, binary, sk.average_precision_score),
    ]
    for name, pred, y, reference in cases:
        assert score(name, pred, y, sample_weight=weight) == pytest.approx(
            reference(y, pred, sample_weight=weight)
        ), name

    time = rng.integers(1, 9, 120)
    expected = brute_concordance(p, time, binary > 0, np.ones(120) if weight is None else weight)
    assert score("concordance", p, time * (2 * binary - 1), sample_weight=weight) == pytest.approx(
        expected
    )
    expected = sk.ndcg_score(2.0 ** classes.reshape(20, 6).T - 1, p.reshape(20, 6).T, k=5)
    assert score("ndcg@5", p, classes, group=np.arange(120) % 6) == pytest.approx(expected)


def test_missing_labels_are_left_out():
    assert (
        score(
            "mae", np.zeros((2, 2)), np.array([[1, np.nan], [2, 6]]), sample_weight=np.array([2, 1])
        )
        == 2.5
    )


def test_two_metrics_cannot_share_a_name():
    with pytest.raises(ValueError, match="two metrics are called"):
        resolve_metrics([lambda pred, y: 0, lambda pred, y: 1], None)
