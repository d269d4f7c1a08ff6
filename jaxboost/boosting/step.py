"""One round of gradient boosting, as a pure function. `parts.py` says what each part may do."""

import jax.numpy as jnp

from jaxboost.boosting.averaging import Attempt, averaged
from jaxboost.boosting.draws import fold_in
from jaxboost.boosting.loss import BoundLoss, Scalar
from jaxboost.boosting.parts import Combined, Fitted, Key, Round
from jaxboost.boosting.task import State, Task


def step(task: Task, state: State) -> tuple[State, Round]:
    """Add one round (Friedman 2001, Algorithm 1; Chen and Guestrin 2016, section 2.2)."""
    algorithm, features = task.algorithm, task.features
    update, learner, combiner = algorithm.update, algorithm.learner, algorithm.combiner
    hyper = task.hyperparams.at(state.round)
    key = fold_in(hyper.random_state, state.round)

    # 1. Where to fit: at the margins F, ahead of them (momentum), or less some trees (dart).
    loss = task.loss.with_params(state.params)
    start = combiner.start(
        key, loss.kernels, features.columns, state.margins, state.combiner, hyper
    )
    loss, optimiser_state = algorithm.params_rule(loss, start.whole_margins, state.optimiser)
    margins = start.margins

    # 2. The quadratic model of the loss there: g and h for every row.
    quadratic, update_state = update.approximate(loss, margins, state.update, hyper)

    def fit_once(key: Key) -> Attempt:
        # 3. A learner that minimises it on a sample of rows: w = -G / (H + λ) in each leaf.
        counts = algorithm.sampler.draw(key, loss, margins, quadratic, hyper)
        fitted = learner.fit(key, features, loss, margins, quadratic, counts, state.learner, hyper)

        # 4. The step: line search, shrinkage, and backtracking on the true loss.
        return Attempt(fitted, *update.choose_step(loss, margins, fitted, update_state, hyper))

    attempt = averaged(fit_once, key, task)

    # 5. F <- F + the step.
    combined = combiner.add(start, attempt.fitted, attempt.step, state.combiner)
    values = combined.step.values
    next_state = state._replace(
        round=state.round + 1,
        margins=combined.margins,
        params=loss.params,
        optimiser=optimiser_state,
        update=attempt.update_state,
        learner=learner.record(state.learner, values),
        combiner=combined.state,
    )
    mean_loss = _mean_loss(loss, attempt.fitted, combined)
    info = dict(combined.step.info)
    return next_state, Round(
        attempt.fitted.trees, values, start.rescaling, loss.params, mean_loss, info
    )


def _mean_loss(loss: BoundLoss, fitted: Fitted, combined: Combined) -> Scalar:
    """Compute the mean loss after a round; NaN if anything in the round was not finite."""
    total = combined.step.total_loss
    if total is None:
        total = loss.total(combined.margins)
    is_finite = fitted.is_finite & jnp.isfinite(combined.step.values).all()
    is_finite &= jnp.isfinite(loss.params).all()
    return jnp.where(is_finite, total / loss.rows.loss_divisor, jnp.nan)
