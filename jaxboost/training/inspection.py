"""Examining a fit that has failed or finished, to tell the user what they could not see."""

from collections.abc import Callable

import numpy as np

from jaxboost.model.contents import Contents
from jaxboost.model.model import Model
from jaxboost.training import diagnosis, stalls
from jaxboost.training.chunks import Carry
from jaxboost.training.origin import margins_of
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared
from jaxboost.training.probe import HostMargins, Probe
from jaxboost.training.start import constant_margins
from jaxboost.training.traits import has_moving_edge, is_near_edge

Fetch = Callable[[], Carry]  # brings the state to the host, which is worth avoiding


def _first_margins(prepared: Prepared) -> HostMargins:
    return constant_margins(prepared.first.intercept, prepared.job.data)


def explain_last_round(prepared: Prepared, carry: Carry, has_stepped: bool) -> FloatingPointError:
    """Make the error for a round after which something was not finite."""
    state = carry.state
    loss = prepared.task.loss.with_params(state.params)
    when = f"round {int(state.round) - 1}"
    if int(state.round) == 1:
        # A base_score can lie outside the domain, and then the step is not to blame.
        margins = _first_margins(prepared)
        if not Probe(loss, margins, keeps_rows=False).moved(0).is_finite:
            return diagnosis.explain_failure(loss, margins, when, has_stepped=False)
    return diagnosis.explain_failure(loss, state.margins, when, has_stepped)


def rows_outside(prepared: Prepared, carry: Carry, index: int, round_: int) -> str:
    """Word the warning for an evaluation set whose rows left the domain, unless by their labels."""
    when = f"eval_set {list(prepared.scorers)[index]!r} after round {round_}"
    if round_ == prepared.first.n_rounds:
        loss = prepared.eval_sets[index].loss.with_params(carry.state.params)
        margins = np.asarray(carry.held_out[index].margins)
        diagnosis.refuse_bad_labels(loss, margins, prepared.first.intercept, when)
    return f"in {when}, {diagnosis.OUTSIDE_DOMAIN}"


def nearness_to_edge(prepared: Prepared, fetch: Fetch) -> str | None:
    """Word a warning if the training rows show that new ones could leave the loss's domain."""
    job, loss = prepared.job, prepared.task.loss
    # With one output an edge is at a fixed distance from each label, and is seen at the start.
    can_move = job.params.auto and loss.is_separable and job.objective.n_outputs > 1
    if not (prepared.traits.has_edge or can_move):
        return None
    state = fetch().state
    ending = (loss.with_params(state.params), _first_margins(prepared), np.asarray(state.margins))
    if prepared.traits.has_edge and is_near_edge(*ending):
        return diagnosis.NEAR_EDGE
    return diagnosis.MOVING_EDGE if can_move and has_moving_edge(*ending) else None


def stall(prepared: Prepared, params: Params, contents: Contents, fetch: Fetch) -> str | None:
    """Word a warning for a fit that ended no better than it began. Under "auto" this can raise."""
    if prepared.first.n_rounds or not stalls.may_have_stalled(contents):
        return None
    state = fetch().state
    ending = stalls.Ending(
        loss=prepared.task.loss.with_params(state.params),
        params=params,
        contents=contents,
        first_margins=_first_margins(prepared),
        last_margins=np.asarray(state.margins),
        could_split=bool((prepared.job.data.cuts.n_bins > 1).any()),
    )
    with np.errstate(all="ignore"):
        reason = stalls.why_stalled(ending)
    return reason and f"the fit has stalled, and the model is a constant: {reason}"


def refuse_unrepeatable(prepared: Prepared, model: Model, fetch: Fetch) -> None:
    """Raise an error if a user's learner or combiner did something that a model cannot store."""
    params, data = prepared.job.params, prepared.job.data
    if params.learner is None and params.combiner is None:
        return
    trained = np.asarray(fetch().state.margins)[:, : len(data)]
    predicted = margins_of(model, data, model.n_rounds)[:, : len(data)]
    gap = np.abs(predicted - trained).max()
    if not gap <= 1e-3 * np.ptp(trained) + 1e-4 * np.abs(trained).max():
        raise ValueError(
            f"the model's margins differ from those of training by {gap:.3g}. A learner or "
            "combiner of your own may move them only by the round's trees, values and rescaling"
        )
