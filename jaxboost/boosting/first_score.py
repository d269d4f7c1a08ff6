"""The score of the model that a fit continues, which early stopping must try to beat."""

import numpy as np
from jaxtyping import Array, Float, Int32

from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.origin import margins_of
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.setup import Setup
from jaxboost.model.model import Model
from jaxboost.objectives.bound import FrozenLoss, Params, Rows
from jaxboost.trees.kernels.layout import Kernels


def held_out_loss(
    static: tuple[FrozenLoss, Kernels], rows: Rows, margins: Margins, params: Params
) -> tuple[Float[Array, ""], Int32[Array, ""]]:
    """`Problem.held_out_loss`, in the form that `run_compiled` takes."""
    loss, kernels = static
    return Problem(loss, kernels, rows, params).held_out_loss(margins)


def first_score(setup: Setup) -> float:
    """The watched metric on the last evaluation set, before any round is added."""
    name, data = list(setup.job.eval_sets.items())[-1]
    margins = margins_of(Model(setup.first), data, setup.first.n_rounds)
    params: np.ndarray = setup.first.params[-1]
    watched = setup.job.watched
    if watched != LOSS:
        return setup.scorers[name](margins, params, [watched])[watched]
    static = (setup.program.watched_losses[-1], setup.program.method.kernels)
    rows = setup.watched[-1].rows
    mean, _ = run_compiled(held_out_loss, static, rows, margins, params, size=margins.size)
    return float(mean)
