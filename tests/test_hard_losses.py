"""Losses with plateaus, saddles, domains and kinks between rows train, or the fit says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.lax import stop_gradient
from jax.scipy.stats import norm
from scipy import special, stats
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import ndcg_score

import jaxboost as jb
from experiments import datasets
from tests.support import log_loss, regression, squared

N = 9000
TRAIN, VALID, TEST = slice(0, 5000), slice(5000, 6500), slice(6500, N)
X = np.random.default_rng(0).uniform(-2, 2, (N, 6))
F = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] * X[:, 2] + (X[:, 3] > 0.5)
SMALL_X, SMALL_Y = regression()

may_near_an_edge = pytest.mark.filterwarnings("ignore:.*the loss's domain:RuntimeWarning")


def rng(seed=1):
    return np.random.default_rng(seed)


def stopped_early(loss, y):
    stopping = {"eval_set": (X[VALID], y[VALID]), "early_stopping_rounds": 30}
    return jb.train(loss, X[TRAIN], y[TRAIN], n_estimators=1000, max_depth=4, **stopping)


def share_of_true_gain(loss, y, truth, constant):
    margins = stopped_early(loss, y).predict(X[TEST])
    at_constant, found, at_truth = (
        np.mean(loss(pred, y[TEST])) for pred in (constant, margins, truth[TEST])
    )
    return (at_constant - found) / (at_constant - at_truth)


def rmse(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


def inverse_gaussian(pred, y):
    return y * jnp.exp(-2 * pred) - 2 * jnp.exp(-pred)


def poisson_of_mean(pred, y):
    return pred - y * jnp.log(pred)


def lambdamart(pred, y, mask):
    ranks = jnp.argsort(jnp.argsort(-jnp.where(mask, pred, -1e9)))
    discount, gain = 1 / jnp.log2(ranks + 2.0), (2**y - 1) * mask
    ideal = (jnp.sort(gain)[::-1] / jnp.log2(jnp.arange(len(y)) + 2.0)).sum() + 1e-9
    weight = jnp.maximum(gain[:, None] - gain[None], 0) * abs(discount[:, None] - discount[None])
    pairs = mask[:, None] * mask[None] * jax.nn.softplus(pred[None] - pred[:, None])
    return (weight * pairs).sum() / ideal


def test_a_plateau_at_the_median_label():
    y = rng().wald(1e3 * np.exp(F / 2), 2e4)
    truth, constant = F / 2 + np.log(1e3), np.log(y[TEST].mean())
    assert share_of_true_gain(inverse_gaussian, y, truth, constant) > 0.9
    assert jb.check(inverse_gaussian, y[:500]).ok


def test_a_normal_on_sales_with_zeros():
    random = rng(0)
    X = random.normal(size=(10_000, 5))
    mean, is_open = 50 + 10 * X[:, 0] + 5 * X[:, 1], X[:, 4] <= 1
    y = np.where(is_open, mean + 3 * random.normal(size=10_000), 0)[:5000]
    model = jb.train(jb.objectives.normal(), X[:5000], y)
    np.testing.assert_allclose(model.intercept, [y.mean(), np.log(y.std())], rtol=1e-3)
    is_scored = is_open & (np.arange(10_000) >= 5000)
    assert rmse(model.predict(X[is_scored])[:, 0], mean[is_scored]) < 5


def test_a_mixture():
    def loss(pred, y):
        logits, means, log_scales = pred.reshape(3, 2)
        densities = norm.logpdf(y, means, jnp.exp(log_scales))
        return -jax.nn.logsumexp(jax.nn.log_softmax(logits) + densities)

    y = np.where(rng().random(N) < 0.5, 2, -2) + 0.3 * rng(2).normal(size=N)
    model = jb.train(loss, X[TRAIN], y[TRAIN], n_outputs=6, n_estimators=5, max_depth=2)
    assert jax.vmap(loss)(model.predict(X[TEST]), y[TEST]).mean() < 1


@pytest.mark.parametrize("n_factors", [2, 3])
def test_a_product_of_outputs_on_centred_labels(n_factors):
    y = np.sin(2 * X[:, 0]) * X[:, 1] + 0.2 * rng().normal(size=N)
    model = jb.train(
        lambda pred, y: (jnp.prod(pred) - y) ** 2, X, y - y.mean(), n_outputs=n_factors, max_depth=3
    )
    assert model.history["train"]["loss"][-1] < 0.2 < y.var() / 3


@pytest.mark.parametrize("mean", [-0.3, 0, 0.001, 0.01])
def test_a_square_whose_best_constant_is_near_0(mean):
    y = SMALL_Y - SMALL_Y.mean() + mean
    model = jb.train(lambda pred, y: (pred**2 - y) ** 2, SMALL_X, y)
    assert rmse(model.predict(SMALL_X) ** 2, np.maximum(y, 0)) < 0.3


def test_a_loss_that_divides_by_the_spread_of_the_predictions():
    objective = jb.Objective(lambda pred, y: -jnp.corrcoef(pred, y)[0, 1], coupling="all")
    with pytest.raises(ArithmeticError, match="spread of the predictions"):
        jb.train(objective, SMALL_X, SMALL_Y)


@may_near_an_edge
def test_log_loss_of_the_probability_itself():
    def loss(pred, y):
        return -y * jnp.log(pred) - (1 - y) * jnp.log1p(-pred)

    truth = special.expit(F / 2)
    y = 1.0 * (rng().random(N) < truth)
    assert share_of_true_gain(loss, y, truth, y[TEST].mean()) > 0.5


@pytest.mark.parametrize("seed", range(6))
def test_poisson_with_the_identity_link(seed):
    with pytest.warns(RuntimeWarning, match=r"domain.*link"):
        model = stopped_early(poisson_of_mean, rng(seed).poisson(np.exp(F)))
    assert np.corrcoef(model.predict(X[TEST]), np.exp(F[TEST]))[0, 1] > 0.6
    assert model.predict(X[TRAIN]).min() > 0


def test_a_held_out_row_outside_the_domain_counts_as_the_worst_inside():
    y, offset = rng().poisson(np.exp(F)), np.zeros(1500)
    offset[7] = -100
    held_out = jb.Dataset(X[VALID], y[VALID], base_margin=offset)
    data = jb.Dataset(X[TRAIN], y[TRAIN], base_margin=np.zeros(5000))
    with pytest.warns(RuntimeWarning, match=r"'validation' after round 0, a held-out row.*link"):
        model = jb.train(poisson_of_mean, data, eval_set=held_out, n_estimators=10, max_depth=4)
    losses = np.array(poisson_of_mean(model.predict(X[VALID], base_margin=offset), y[VALID]))
    losses[7] = np.nanmax(losses)
    assert model.history["validation"]["loss"][-1] == pytest.approx(losses.mean(), abs=1e-5)


def test_a_classical_update_that_leaves_the_domain_does_not_blame_the_labels():
    y = rng().poisson(np.exp(F))[TRAIN]
    with pytest.raises(FloatingPointError, match="outside the loss's domain") as caught:
        jb.train(poisson_of_mean, X[TRAIN], y, update="newton", base_score=-1, max_depth=4)
    assert "label" not in str(caught.value)


@may_near_an_edge
def test_extreme_values():
    def loss(p, y):
        t = 1 + p[2] * (y - p[0]) * jnp.exp(-p[1])
        return p[1] + (1 + 1 / p[2]) * jnp.log(t) + t ** (-1 / p[2])

    y = stats.genextreme.rvs(-0.2, 20 + F, 2, random_state=1)
    model = jb.train(loss, X[TRAIN], y[TRAIN], n_outputs=3, max_depth=3, n_estimators=50)
    assert rmse(model.predict(X[TEST])[:, 0], 20 + F[TEST]) < 0.9


@pytest.mark.real_data
def test_lambdamart():
    files = (str(datasets.path(f"rank.{part}.libsvm.gz")) for part in ("train", "test"))
    (X, y, query), (X_new, y_new, query_new) = (
        load_svmlight_file(file, query_id=True, n_features=301) for file in files
    )
    objective = jb.Objective(lambdamart, coupling="group")
    scores = jb.train(objective, X.toarray(), y, group=query, max_depth=4).predict(X_new.toarray())
    by_query = [
        ndcg_score([2 ** y_new[query_new == id_] - 1], [scores[query_new == id_]], k=10)
        for id_ in set(query_new)
    ]
    assert np.mean(by_query) > 0.72


def test_check_says_what_train_does_with_lambdamart():
    grades = np.digitize(SMALL_Y, [-1, 0, 1])
    objective = jb.Objective(lambdamart, coupling="group")
    report = jb.check(objective, grades, group=np.arange(500) % 50)
    assert "cannot train" not in str(report) and "stall" not in str(report)


@pytest.mark.real_data
def test_the_worst_half_of_log_loss():
    def loss(pred, y):
        return jax.lax.top_k(log_loss(pred, y), len(y) // 2)[0].mean()

    frame = datasets.frame("spambase").sample(2000, random_state=0)
    features = frame.drop(columns=["target", "split"])
    model = jb.train(jb.Objective(loss, coupling="all"), features, frame["target"], max_depth=4)
    assert model.history["train"]["loss"][-1] < 0.4


@pytest.mark.parametrize(
    "loss",
    [
        lambda pred, y: jnp.abs(pred - y).max(),
        lambda pred, y: jnp.median((pred - y) ** 2),
        lambda pred, y: jnp.max(((pred - y) ** 2).reshape(10, -1).mean(axis=1)),
    ],
    ids=["largest error", "median of squares", "worst of ten groups"],
)
def test_kinks_between_rows(loss):
    objective = jb.Objective(loss, coupling="all")
    model = jb.train(objective, SMALL_X, SMALL_Y, n_estimators=400, max_depth=4)
    assert loss(model.predict(SMALL_X), SMALL_Y) < 0.7 * loss(model.intercept, SMALL_Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda pred, y: pred * stop_gradient(pred - y),
        lambda pred, y: (pred + stop_gradient(jnp.round(pred) - pred) - y) ** 2,
        lambda pred, y: squared(pred, y) - stop_gradient(squared(pred, y)),
    ],
    ids=["surrogate", "straight through", "no value"],
)
def test_a_gradient_that_the_value_does_not_bear_out_is_followed(loss):
    model = jb.train(loss, SMALL_X, SMALL_Y)
    assert model.history["update"]["unchecked"].all()
    assert rmse(model.predict(SMALL_X), SMALL_Y) < 0.4 * SMALL_Y.std()


@pytest.mark.parametrize(
    ("loss", "coupling", "message"),
    [
        (lambda pred, y: jnp.abs(jnp.round(pred) - y), "row", "gradient is 0 in every row"),
        (
            lambda pred, y: jnp.sum((jnp.argsort(pred) - jnp.argsort(y)) ** 2.0),
            "all",
            "gradient is 0 in every row",
        ),
        (
            lambda pred, y: 2 * stop_gradient(squared(pred, y)) - squared(pred, y),
            "row",
            "went uphill.*sign",
        ),
    ],
    ids=["rounded", "ranks alone", "wrong sign"],
)
def test_what_nothing_moves_is_an_error_that_check_predicts(loss, coupling, message):
    objective = jb.Objective(loss, coupling=coupling)
    with pytest.raises(ValueError, match=message):
        jb.train(objective, SMALL_X, SMALL_Y, n_estimators=20)
    assert "cannot train" in str(jb.check(objective, SMALL_Y))


def test_a_kink_between_rows_at_which_the_constant_is_best():
    twins = np.repeat(SMALL_X[:250], 2, axis=0)
    objective = jb.Objective(lambda pred, y: jnp.sort(jnp.abs(pred - y))[-1], coupling="all")
    with pytest.raises(ValueError, match=r"stalled.*kink or jump between rows"):
        jb.train(objective, twins, np.tile([-1.0, 1], 250), max_depth=4)


@pytest.mark.parametrize(
    ("loss", "update"),
    [
        (lambda pred, y: jnp.abs(pred - y), "newton"),
        (lambda pred, y: 1e-12 * squared(pred, y), "gradient"),
    ],
    ids=["no curvature", "tiny"],
)
def test_a_classical_update_that_cannot_move_returns_with_a_warning(loss, update):
    with pytest.warns(RuntimeWarning, match="stalled"):
        model = jb.train(loss, SMALL_X, SMALL_Y, update=update, n_estimators=10)
    assert (model.stop_reason, model.n_rounds) == ("stalled", 10)


def test_nothing_to_learn_is_no_stall():
    for X, y in [(SMALL_X, np.ones(500)), (0 * SMALL_X, SMALL_Y)]:
        for update in ("auto", "newton"):
            assert jb.train(squared, X, y, update=update).stop_reason == "completed"


@pytest.mark.parametrize("alpha", [0.5, 0.1, 0.8])
@pytest.mark.parametrize("base", [0, 3.3])
def test_labels_that_mostly_sit_on_a_kink(alpha, base):
    in_a_corner = SMALL_X[:, 0] > 1
    y = base + in_a_corner * (5 + 0.1 * SMALL_Y)
    found = jb.train(jb.objectives.quantile(alpha), SMALL_X, y).predict(SMALL_X)
    assert np.median(np.abs(found - y)[in_a_corner]) < 0.3


def test_a_constant_that_is_best_because_of_a_kink_is_called_stalled():
    with pytest.warns(RuntimeWarning, match="most rows sit on a kink"):
        model = jb.train(
            "reg:absoluteerror", SMALL_X[:, :1].round(), 1.0 * (np.arange(500) % 5 == 0)
        )
    assert model.stop_reason == "stalled"
    np.testing.assert_allclose(model.predict(SMALL_X[:, :1]), 0, atol=1e-4)


@pytest.mark.parametrize("most_steps", [100, np.inf])
def test_an_ode_inside_the_loss(most_steps):
    def curve(rate):
        def growth(size, time, rate):
            return rate * size * (1 - size)

        tolerances = {"rtol": 1e-4, "atol": 1e-4, "mxstep": most_steps}
        return odeint(growth, 0.1, jnp.linspace(0, 2, 3), jnp.exp(rate), **tolerances)

    x = X[:500] / 2
    y = np.asarray(jax.vmap(curve)(jnp.asarray(x[:, 0]))) + 0.01 * rng().normal(size=(500, 3))
    options = {"curvature": "differences"} if most_steps == np.inf else {}
    model = jb.train(lambda p, y: ((curve(p) - y) ** 2).sum(), x, y, max_depth=3, **options)
    assert rmse(model.predict(x), x[:, 0]) < 0.1


def test_times_known_to_the_second():
    seconds = np.floor(np.exp(12 + F + 0.5 * rng().normal(size=N)))
    model = jb.train(jb.objectives.aft(scale=0.5), X[TRAIN], np.c_[seconds, seconds + 1][TRAIN])
    assert rmse(np.log(model.predict(X[TEST])), 12 + F[TEST]) < 0.3


def test_narrow_intervals_in_a_users_loss_with_an_extra():
    def loss(pred, y, upper):
        return -jnp.log(norm.cdf(jnp.log(upper) - pred) - norm.cdf(jnp.log(y) - pred))

    cents = np.floor(np.exp(14 + SMALL_Y / 2)).astype(int)
    found = jb.Adapter(loss, cents, extras={"upper": cents + 1}).intercept
    assert found == pytest.approx(np.log(cents + 0.5).mean(), abs=1e-4)


def test_a_healthy_fit_passes_jaxs_check_for_nan():
    with jax.debug_nans(True):
        model = jb.train("count:poisson", SMALL_X, np.exp(SMALL_Y), eval_set=(SMALL_X, SMALL_Y**2))
    assert rmse(np.log(model.predict(SMALL_X)), SMALL_Y) < 0.5


def bounded_above(pred, y):
    room = pred[0] + 8 * jnp.exp(pred[1]) - y
    return room * jnp.exp(-pred[1]) - 7 * jnp.log(room) + 8 * pred[1]


def shifted_log_normal(pred, y):
    log_excess = jnp.log(y - pred[0] + 30 * jnp.exp(pred[1]))
    return 450 * (log_excess - pred[1] - jnp.log(30)) ** 2 + log_excess


@pytest.mark.parametrize("loss", [bounded_above, shifted_log_normal])
def test_a_support_that_follows_the_margins_is_warned_of(loss):
    y = 3 * F + 0.1 * rng().normal(size=N)
    with pytest.warns(RuntimeWarning, match="the loss's domain"):
        jb.train(loss, X[TRAIN], y[TRAIN], n_outputs=2, n_estimators=200, learning_rate=0.3)
