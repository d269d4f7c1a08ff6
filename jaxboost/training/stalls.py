"""Telling a fit that could not move from one that had nothing to learn."""

from typing import NamedTuple

import numpy as np

from jaxboost.boosting.loss import BoundLoss
from jaxboost.model.contents import Contents
from jaxboost.objectives.intercept.descent import Reading
from jaxboost.training.params import Params
from jaxboost.training.probe import HostMargins, Probe, guesses_of

_NEGLIGIBLE = 16  # times the loss's rounding error
_TIE_BREAKING_SHARE = 1e-3  # of the model's move
_PENALTIES = ("gamma", "reg_alpha", "reg_lambda", "min_child_weight", "min_child_samples")

_DEAD = (
    "the gradient is 0 in every row, although the loss could be lower. A loss that is made of "
    "steps, as by rounding, sorting or comparing, needs a smooth stand-in; one that is only flat "
    "far away needs a nearer base_score."
)
_SINGULAR = (
    "the gradient is enormous, and changes within the rounding of the margins. If the loss divides "
    "by the spread of the predictions, as a correlation does, add a small number to that spread: "
    "it is 0 at the start."
)
_UPHILL = (
    "following the gradient raised the loss, and did not shrink the gradient. Check the sign of "
    "any custom derivative, and what stop_gradient hides."
)
_NO_DESCENT = (
    "the loss has a kink or jump between rows, so every checked step was refused, and unchecked "
    "ones ended no lower than the constant. More rounds or deeper trees may get there, unless the "
    "constant is best. A smooth form of the loss, with logsumexp for max, trains more easily."
)
_ON_A_KINK = (
    "every step would raise the loss, so no tree that was found improves on the constant. That is "
    "so when most rows sit on a kink, as under absolute error when most labels are equal."
)
_NO_STEP = (
    "its steps were 0, or too small to change the loss. That happens where the curvature is below "
    "min_child_weight or the gains are below 1e-6, as with a flat or very small loss. "
    "update='auto' has no such limits."
)


class StalledFit(ValueError, ArithmeticError):
    """Nothing moves the default update. A sweep takes this for a fault of one setting."""

    def __init__(self, message: str, kind: str = "stalls") -> None:
        super().__init__(message)
        self.kind = kind  # of the finding that `check` makes of it


class Ending(NamedTuple):
    """A finished fit, which began without any rounds."""

    loss: BoundLoss
    params: Params
    contents: Contents
    first_margins: HostMargins
    last_margins: HostMargins
    could_split: bool  # whether any feature has two values


def may_have_stalled(contents: Contents) -> bool:
    """Give False if the history alone shows that the fit has made progress."""
    losses = contents.history["train"]["loss"]
    was_unchecked = np.any(contents.history.get("update", {}).get("unchecked", 0))
    rounding = np.finfo(contents.intercept.dtype).eps * abs(losses[0])
    return bool(was_unchecked or losses[-1] >= losses[0] - 1000 * rounding)


def _could_be_lower(probe: Probe, start: Reading) -> bool:
    """Tell whether some row's loss falls at one of the usual guesses, or under random moves."""
    noise = np.random.default_rng(0).normal(size=probe.offset.shape)
    shifts = [guess[:, None] - probe.offset for guess in guesses_of(probe)]
    shifts += [scale * noise for scale in (1e-3, -1e-3, 1, -1, 1e3, -1e3)]
    ceiling = start.row_losses - _NEGLIGIBLE * start.eps * (1 + np.abs(start.row_losses))
    return any((probe.moved(shift).row_losses < ceiling).any() for shift in shifts)


def _is_held_back_on_purpose(params: Params) -> bool:
    defaults = Params()
    return any(getattr(params, name) > getattr(defaults, name) for name in _PENALTIES)


def why_stalled(ending: Ending) -> str | None:
    """Say why the fit is no better than its start; None if it is, or if nothing was wrong.

    Raises:
        StalledFit: If the update is `"auto"`, and the start is not known to be as good as it gets.
    """
    probe = Probe(ending.loss, ending.first_margins)
    is_auto = ending.params.auto is not None
    move = ending.last_margins - ending.first_margins
    start = probe.moved(0)
    end = probe.moved(move)
    fall = start.loss - end.loss
    negligible = _NEGLIGIBLE * start.rounding
    if fall > negligible:
        return None
    if not start.gradient_size.any():
        if not _could_be_lower(probe, start):
            return None
        if is_auto:
            raise StalledFit(f"the fit cannot start: {_DEAD}", "dead gradient")
        return _DEAD
    if not is_auto:
        is_explained = not ending.could_split or _is_held_back_on_purpose(ending.params)
        return None if is_explained or -fall > negligible else _NO_STEP

    info = ending.contents.history["update"]
    resolution = _NEGLIGIBLE * start.eps * np.abs(ending.contents.intercept)
    if not ending.loss.is_separable and (info["radius"].max(axis=0) < resolution).all():
        raise StalledFit(f"the fit cannot start: {_SINGULAR}")
    if not ending.contents.forest.left.any():
        return None  # no split was worth making, so none was refused
    was_unchecked = np.any(info.get("unchecked", 0))
    if was_unchecked and ending.loss.is_separable:
        # The value may be a mere placeholder, so a gradient that has shrunk is progress too.
        if -fall > negligible and end.gradient_size.sum() >= start.gradient_size.sum():
            raise StalledFit(f"the fit went uphill: {_UPHILL}", "wrong derivative")
        return None
    if was_unchecked:
        # A loss that depends on ranks jumps as soon as the start's ties are broken.
        if end.loss < probe.moved(_TIE_BREAKING_SHARE * move).loss - negligible:
            return None
        raise StalledFit(f"the fit has stalled: {_NO_DESCENT}")
    return _ON_A_KINK if info["stretch"].min() < 0.1 else None
