"""Update rules and safeguards, against a plain float64 booster and scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier

import jaxboost as jb
from tests.support import classification, column, log_loss, regression, squared

GUARDS = {
    "clip": lambda h: np.maximum(h, 0.05),
    "abs": lambda h: np.maximum(np.abs(h), 0.05),
    "damp": lambda h: h + max(0.05 - h.min(), 0),
    "none": lambda h: h,
}


def cauchy(pred, y):
    return jnp.log1p((pred - y) ** 2)


def reference_tree(X, g, split_h, leaf_h, depth, min_rows):
    """Each row's leaf value, by trying every split; λ and `min_child_weight` are 1."""

    def score(rows):
        allowed = split_h[rows].sum() >= 1 and rows.sum() >= min_rows
        return g[rows].sum() ** 2 / (split_h[rows].sum() + 1) if allowed else -np.inf

    sides = [own < cut for own in X.T for cut in np.unique(own)[1:]] if depth else []
    gains = [score(left) + score(~left) - score(np.ones(len(g), bool)) for left in sides]
    if not gains or not max(gains) > 1e-6:
        return np.full(len(g), -g.sum() / (leaf_h.sum() + 1) if leaf_h.sum() > 0 else 0)
    values, left = np.zeros(len(g)), sides[np.argmax(gains)]
    for rows in (left, ~left):
        values[rows] = reference_tree(
            X[rows], g[rows], split_h[rows], leaf_h[rows], depth - 1, min_rows
        )
    return values


def reference_margins(X, y, weight, update, guard, min_rows=1):
    margin = np.zeros(len(y))
    for _ in range(3):
        r = margin - y
        g, h = 2 * r / (1 + r**2), guard(2 * (1 - r**2) / (1 + r**2) ** 2)
        split_h, leaf_h = (h if update == "newton" else 1), (1 if update == "gradient" else h)
        margin += 0.3 * reference_tree(
            X, weight * g, weight * split_h, weight * leaf_h, 3, min_rows
        )
    return margin


@pytest.mark.parametrize(
    ("update", "safeguard", "min_rows"),
    [
        *[("newton", name, 1) for name in GUARDS],
        ("hybrid", "clip", 1),
        ("hybrid", "abs", 25),
        ("gradient", None, 1),
        ("newton", "function", 1),
    ],
)
def test_against_reference(update, safeguard, min_rows):
    X, y = regression(300)
    X, y, weight = (3 * X).round(), y / 2, np.linspace(0.5, 2, 300)
    options = (
        {"safeguard": safeguard, "hessian_floor": 0.05}
        if safeguard in ("clip", "abs", "damp")
        else {"safeguard": safeguard}
    )
    guard = GUARDS.get(safeguard, lambda h: h**2 + 0.1)
    options |= {"safeguard": lambda g, h: guard(h)} if safeguard == "function" else {}
    model = jb.train(
        cauchy,
        X,
        y,
        sample_weight=weight,
        update=update,
        n_estimators=3,
        max_depth=3,
        learning_rate=0.3,
        base_score=0,
        min_child_samples=min_rows,
        **options,
    )
    np.testing.assert_allclose(
        model.predict(X), reference_margins(X, y, weight, update, guard, min_rows), atol=1e-4
    )


def test_hybrid_is_friedmans_treeboost():
    X, y = classification(2000)
    X = (4 * X).round()
    shared = {"n_estimators": 10, "max_depth": 2, "learning_rate": 0.2}
    ours = jb.train(log_loss, X, y, update="hybrid", reg_lambda=0, **shared)
    theirs = GradientBoostingClassifier(random_state=0, **shared).fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.decision_function(X), atol=1e-4)


def test_all_updates_coincide_for_squared_loss():
    X, y = regression()
    first, *others = (
        jb.train(squared, X, y, update=update, n_estimators=10).predict(X)
        for update in ("newton", "hybrid", "gradient", "auto")
    )
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-4)


@pytest.mark.parametrize("update", ["gradient", "auto"])
def test_leaf_search_finds_medians(update):
    X, y = column(*[0] * 5, *[1] * 5), np.array([1.0, 2, 3, 4, 50, 200, 300, 400, 500, 9000])
    model = jb.train(
        lambda pred, y: jnp.abs(pred - y),
        X,
        y,
        update=update,
        line_search="leaf",
        learning_rate=1,
        n_estimators=1,
        base_score=100,
    )
    np.testing.assert_allclose(model.predict(column(0, 1)), [3, 400], atol=0.5)


def test_tree_search_makes_the_scale_of_the_loss_irrelevant():
    X, y = regression()
    options = {
        "update": "gradient",
        "line_search": "tree",
        "reg_lambda": 0,
        "n_estimators": 3,
        "max_depth": 2,
    }
    stretched = jb.train(lambda pred, y: 0.01 * squared(pred, y), X, y, **options)
    plain = jb.train(squared, X, y, **options | {"line_search": None})
    np.testing.assert_allclose(stretched.predict(X), plain.predict(X), atol=2e-3)


@pytest.mark.parametrize("update", ["auto", "newton"])
def test_max_delta_step_binds_searched_leaves(update):
    X, y = regression()
    model = jb.train(
        cauchy, X, 50 * y, update=update, line_search="leaf", max_delta_step=0.5, n_estimators=5
    )
    assert np.abs(model.forest.value).max() == pytest.approx(0.05, rel=1e-5)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
@pytest.mark.parametrize("loss", [cauchy, squared])
def test_auto_ignores_the_scale_of_the_loss(loss, scale):
    X, y = regression()

    def fit(scale):
        objective = jb.Objective(
            lambda pred, y, scale: scale * loss(pred, y), hyper={"scale": scale}
        )
        return jb.train(objective, X, y, n_estimators=20).predict(X)

    np.testing.assert_allclose(fit(scale), fit(1), atol=1e-5)


def test_auto_halves_only_the_harmful_leaf():
    def cliff(pred, y):
        return squared(pred, y) + 1e4 * jnp.maximum(pred - 6, 0) ** 2

    X, y = column(*[0] * 200, 1, 1), np.array([-1.0] * 200 + [10.0] * 2)
    model = jb.train(
        cliff, X, y, base_score=0, reg_lambda=0, learning_rate=3, min_child_weight=0, n_estimators=1
    )
    assert model.history["update"]["halvings"][0] >= 1
    assert model.history["train"]["loss"][0] < np.mean(cliff(0.0, y))
    assert 0 < model.predict(column(1))[0] <= 6


def test_one_enormous_count_does_not_stall_the_other_rows():
    X = regression()[0]
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0])).astype(np.float32)
    counts[0] = 1e6
    rate = jb.train("count:poisson", X, counts, n_estimators=300).predict(X)
    assert np.corrcoef(np.log(rate[1:]), X[1:, 0])[0, 1] > 0.7


def test_weights_that_sum_to_one_train_like_ones():
    X, y = regression()
    small, ones = (
        jb.train(squared, X, y, sample_weight=np.full(500, weight), n_estimators=5).predict(X)
        for weight in (1 / 512, 1)
    )
    np.testing.assert_allclose(small, ones, atol=1e-5)


def test_history_records_what_safeguards_did():
    X, y = regression()
    guarded = jb.train(cauchy, X, y, update="newton", n_estimators=2, base_score=0).history[
        "update"
    ]["guarded"]
    assert guarded[0] == pytest.approx(np.mean(np.abs(y) > 1))
    notes = jb.train(squared, X, y, n_estimators=10).history["update"]
    assert set(notes) == {"radius", "penalty_unit", "stretch", "halvings"}
    np.testing.assert_allclose(notes["penalty_unit"], np.ones(10), rtol=1e-5)
