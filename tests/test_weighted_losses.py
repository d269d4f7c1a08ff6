"""Weights and labels under the losses that couple rows: Cox and ranking."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import jaxboost as jb
from tests.support import assert_same_trees

NEWTON = {"update": "newton", "base_score": 0, "n_estimators": 5, "max_depth": 2}

_rng = np.random.default_rng(0)
X = _rng.integers(0, 8, (80, 3)).astype(np.float32)
TIME = np.ceil(20 * _rng.exponential(np.exp(-X[:, 0] / 4)))  # with ties
EVENT = 1.0 * (_rng.random(80) < 0.7)
WEIGHT = _rng.integers(1, 4, 80)


def partial_likelihood(margin, weight, time=TIME):
    """Breslow's, in float64, with its gradient and the diagonal of its Hessian."""
    at_risk = (time[None] >= time[:, None]) * weight * np.exp(margin)  # by event and row
    shares, events = at_risk / at_risk.sum(axis=1, keepdims=True), weight * EVENT
    value = events @ (np.log(at_risk.sum(axis=1)) - margin)
    return value, events @ shares - events, events @ (shares * (1 - shares))


def xgboost_cox(y, **weight):
    params = {"objective": "survival:cox", "max_depth": 2, "eta": 0.1, "base_score": 1}
    booster = xgb.train(params | {"nthread": 1}, xgb.DMatrix(X, y, **weight), 5)
    return booster.inplace_predict(X, predict_type="margin")


def boosted_on(derivatives):
    """The margins of XGBoost's trees, for derivatives that NumPy gives."""
    params = {"max_depth": 2, "eta": 0.1, "base_score": 0, "nthread": 1}
    booster = xgb.train(params, xgb.DMatrix(X), 5, obj=lambda margin, _: derivatives(margin))
    return booster.inplace_predict(X)


def test_weighted_cox_follows_the_partial_likelihood():
    model = jb.train("survival:cox", X, np.c_[TIME, EVENT], sample_weight=WEIGHT, **NEWTON)
    margins = model.predict(X, output_margin=True)
    value = partial_likelihood(margins.astype(float), WEIGHT)[0]
    assert model.history["train"]["loss"][-1] == pytest.approx(value, rel=1e-5)
    expected = boosted_on(lambda margin: partial_likelihood(margin, WEIGHT)[1:])
    np.testing.assert_allclose(margins, expected, atol=1e-5)


def test_a_weight_under_cox_has_the_gradient_of_so_many_copies():
    copies, signed = np.repeat(np.arange(80), WEIGHT), TIME * (2 * EVENT - 1)
    margins = np.sin(np.arange(80.0))
    gradient = jb.derivatives("survival:cox", margins[copies], signed[copies])[0]
    expected = partial_likelihood(margins, WEIGHT)[1]
    np.testing.assert_allclose(np.bincount(copies, gradient), expected, atol=1e-4)


def test_xgboosts_cox_differs_by_leaving_the_weights_out_of_the_risk_sets():
    time = TIME + np.arange(80) / 100  # without ties
    signed = time * (2 * EVENT - 1)
    unweighted = jb.train("survival:cox", X, signed, **NEWTON).predict(X, output_margin=True)
    np.testing.assert_allclose(xgboost_cox(signed), unweighted, atol=1e-5)

    theirs = xgboost_cox(signed, weight=WEIGHT)
    scaled = boosted_on(lambda margin: WEIGHT * np.array(partial_likelihood(margin, 1, time)[1:]))
    right = boosted_on(lambda margin: partial_likelihood(margin, WEIGHT, time)[1:])
    np.testing.assert_allclose(theirs, scaled, atol=1e-5)
    assert np.abs(theirs - right).max() > 0.05


def test_cox_takes_its_labels_in_three_forms():
    columns = pd.DataFrame({"time": TIME, "event": EVENT > 0})
    options = NEWTON | {"metrics": ["concordance", "cox-nloglik"]}
    signed = jb.train("survival:cox", X, TIME * (2 * EVENT - 1), **options)
    for y, extras in ((columns, None), (TIME, {"event": EVENT})):
        model = jb.train("survival:cox", X, y, extras=extras, **options)
        assert_same_trees(model, signed)
        np.testing.assert_equal(model.history["train"], signed.history["train"])


@pytest.mark.parametrize(
    ("y", "extras", "message"),
    [
        (np.c_[EVENT, TIME], None, "a time of at least 0 and then an event"),
        (np.c_[-TIME, EVENT], None, "a time of at least 0 and then an event"),
        (np.c_[TIME * np.nan, EVENT], None, "a time of at least 0 and then an event"),
        (np.c_[0 * TIME, TIME, EVENT], None, "a time of at least 0 and then an event"),
        (np.c_[TIME, EVENT], {"event": EVENT}, "no extra `event`"),
    ],
)
def test_cox_refuses_other_columns(y, extras, message):
    with pytest.raises(ValueError, match=message):
        jb.train("survival:cox", X, y, extras=extras)


def test_heavy_queries_outweigh_many_light_ones():
    query, x = np.arange(2000) // 10, np.random.default_rng(0).normal(size=(2000, 1))
    y = 1 * (np.where(query < 60, x[:, 0], -x[:, 0]) > 0)
    weight = np.where(query < 60, 20.0, 1)
    model = jb.train("rank:ndcg", x, y, group=query, sample_weight=weight, n_estimators=20)
    low, high = model.predict([[-1.0], [1.0]])
    assert high > low + 1


@pytest.mark.parametrize("name", ["rank:ndcg", "rank:pairwise"])
def test_a_querys_weight_is_so_many_copies_of_it(name):
    query = np.repeat(np.arange(16), [4, 6] * 8)
    grade = (X[:, 0] + np.arange(80) % 3) // 3
    counts = WEIGHT[:16]
    weighted = jb.train(name, X, grade, group=query, sample_weight=counts[query], **NEWTON)
    rows = np.concatenate([np.flatnonzero(counts[query] > copy) for copy in range(3)])
    copy_number = np.concatenate([np.full((counts[query] > n).sum(), n) for n in range(3)])
    repeated = jb.train(name, X[rows], grade[rows], group=query[rows] + 16 * copy_number, **NEWTON)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)
    assert np.ptp(weighted.predict(X)) > 0.1


def test_a_rows_weight_under_the_pairwise_loss_is_so_many_copies_of_it():
    loss = jb.objectives.pairwise().loss
    pred, grade, weight = X[:6, 1], X[:6, 0], WEIGHT[:6]
    copies = np.repeat(np.arange(6), weight)
    weighted = loss(pred, grade, np.ones(6, bool), weight)
    repeated = loss(pred[copies], grade[copies], np.ones(len(copies), bool))
    assert float(weighted) == pytest.approx(float(repeated), rel=1e-5)
