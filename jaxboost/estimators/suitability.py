"""Refusing an objective whose predictions the classifier would misread."""

import dataclasses

import jax
import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.objectives.derivatives import derivatives
from jaxboost.objectives.links import name_of
from jaxboost.objectives.objective import Objective

_LINKS_OF_DISTRIBUTIONS = ("location_and_scale", "sort")
_NEAR_ZERO = 0.05


def _pushes_classes_apart(objective: Objective, data: Dataset) -> bool:
    """Whether the loss draws class 0 below a margin of 0 and class 1 above, as one of logits does.

    A loss of the residual draws class 0 back up to 0, and so leaves the boundary at 0.5.
    """
    row = np.arange(len(data))[data.counted][0]
    # Other extras and `hyper` entries are for the metrics.
    extras = {name: data.extras[name][[row, row]] for name in objective.names_taken(data.extras)}
    hyper = objective.hyper or {}
    hyper = {name: hyper[name] for name in objective.names_taken(hyper)}
    objective = dataclasses.replace(objective, hyper=hyper)
    margins = np.array([-_NEAR_ZERO, _NEAR_ZERO])
    codes = np.array([0, 1])
    with jax.debug_nans(False):
        gradient, _ = derivatives(objective, margins, codes, extras=extras)
    of_class_0, of_class_1 = np.ravel(gradient)
    return bool(of_class_0 >= 0 >= of_class_1)


def require_class_scores(objective: Objective, data: Dataset) -> None:
    """Raise an error unless the objective gives logits, probabilities or classes."""
    if name_of(objective.inverse_link) in _LINKS_OF_DISTRIBUTIONS:
        raise ValueError(
            "this objective describes the distribution of a number, and gives no score for each "
            "class; use JaxBoostRegressor"
        )
    is_one_logit = objective.inverse_link is None and objective.n_outputs == 1
    if is_one_logit and objective.coupling == "row" and not _pushes_classes_apart(objective, data):
        raise ValueError(
            "without an inverse_link the classifier takes the margin for a logit, but this loss "
            "does not: it is one for regression. Choose a loss for classes, or give the link to "
            "the probability of the second class; for squared error, inverse_link=lambda pred: pred"
        )
