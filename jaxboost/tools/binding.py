"""A loss bound to labels, without any features."""

import jax
import numpy as np
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.data.targets import Targets
from jaxboost.objectives import bound
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.screening import check_keywords, screen
from jaxboost.trees.kernels import choose_kernels


def bind(objective: Objective, data: Targets, dtype: np.dtype) -> BoundLoss:
    """Bind the loss to the rows. Call this inside `jax.enable_x64` if `dtype` is float64."""
    check_keywords(objective, data)
    rows = bound.make_rows(objective, data, data.sample_weight, [data], dtype)
    loss = bound.freeze(objective, rows)
    screen(objective, loss, data, rows)
    params: PyTree = bound.first_params(objective, dtype)
    return jax.device_put(BoundLoss(loss, rows, params, choose_kernels(), shares_hyper=True))
