"""`check`: will this loss train, and if not, why?"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxboost.boosting.loss import BoundLoss, diagonal
from jaxboost.boosting.trust_state import Auto
from jaxboost.data.targets import Targets
from jaxboost.native.xla import protected_jit
from jaxboost.objectives.bound import precision_for
from jaxboost.objectives.names import resolve_objective
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.tools import findings
from jaxboost.tools.binding import bind
from jaxboost.tools.report import ERROR, Curves, Finding, Report
from jaxboost.tools.slices import Slices, choose_rows, take_slices
from jaxboost.tools.trial import trial_findings
from jaxboost.training import start
from jaxboost.training.compilation.stages import frozen_loss

# In typical steps from the intercept. None is round, so that none falls on a kink by chance.
_DISTANCES = np.outer(np.geomspace(0.0173, 24.7, 24), [1, -1]).ravel()
_FAR = np.outer([-1, 1], [30, 60, 120, 1e3, 1e6, 1e9]).ravel()
_PLOTTED = np.linspace(-3, 3, 121)
_FINITE_DIFFERENCE = 1e-5


def check(
    objective: Objective | RowFunction | str,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    extras: Mapping[str, ArrayLike] | None = None,
    group: Any = None,
    base_margin: ArrayLike | None = None,
    **options: Any,
) -> Report:
    """Probe a loss on these labels for wrong derivatives, NaN, flat regions and unboundedness.

    A short trial fit, with the labels for features, shows whether `train` can move. Then up to 32
    rows with a wide range of labels are followed away from the intercept, one output at a time.

    Args:
        objective: A loss function, an `Objective` or one of XGBoost's names.
        y: Labels. This and the next four arguments are as for `Dataset`.
        sample_weight: A weight per row.
        extras: Further arrays with one entry per row.
        group: An id per row.
        base_margin: An offset per row and output.
        **options: `n_outputs` or `curvature`, as for `train`.
    """
    data = Targets(
        y, sample_weight=sample_weight, extras=extras, group=group, base_margin=base_margin
    )
    objective, dtype = resolve_objective(objective, options, data.y), precision_for(data)
    try:
        with jax.enable_x64(dtype == np.float64):
            problem = bind(objective, data, dtype)
            intercept, scale, is_nonsmooth = _at_intercept(problem, data, objective.n_outputs)
            in_trial = tuple(trial_findings(objective, data, is_nonsmooth))
    except (FloatingPointError, TypeError, ValueError) as error:
        return Report(
            (
                Finding(
                    ERROR,
                    "not finite" if isinstance(error, FloatingPointError) else "refused",
                    str(error),
                ),
            )
        )
    # A callback declares the type of its result, so it cannot be tried in another precision.
    finest = dtype if frozen_loss(problem).units[0].traced.has_callback else np.dtype(np.float64)
    evidence, curves = _gather(objective, data, intercept, scale, dtype, finest)
    has_true_hessian = objective.curvature in (None, "diagonal", "full")
    with np.errstate(all="ignore"):
        found = (
            *in_trial,
            *(
                findings.wrong_derivatives(evidence, has_true_hessian)
                if finest == np.float64
                else ()
            ),
            *findings.non_finite(evidence),
            *findings.flat_regions(evidence),
            *findings.unbounded_rows(evidence),
            *findings.curvature_notes(evidence),
        )
    return Report(found, intercept, curves)


def _at_intercept(
    problem: BoundLoss, data: Targets, n_outputs: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The intercept, each output's typical step, and whether the loss is rough."""
    intercept = start.choose_intercept(problem, data, n_outputs, None)
    margins = start.constant_margins(intercept, data)
    _, g, h, _ = protected_jit(BoundLoss.expand)(problem, margins)
    traits, state = start.survey(Auto(), problem, margins)
    radius = np.asarray(state.radius, np.float64)
    is_nonsmooth = traits.is_nonsmooth
    with np.errstate(all="ignore"):
        newton = np.abs(g).sum(axis=1) / np.abs(diagonal(h)).sum(axis=1)
    scale = radius if is_nonsmooth else np.fmin(radius, newton)
    return intercept, np.where((scale > 0) & (scale < 1e15), scale, 1), is_nonsmooth


def _gather(
    objective: Objective,
    data: Targets,
    intercept: np.ndarray,
    scale: Float[np.ndarray, " outputs"],
    dtype: np.dtype,
    finest: np.dtype,
) -> tuple[findings.Evidence, Curves]:
    rows = choose_rows(data, objective.coupling)
    few = data.subset(rows)
    margins = start.constant_margins(intercept.astype(np.float64), few)[:, : len(rows)]

    def around(distances: np.ndarray) -> np.ndarray:
        return margins[..., None] + scale[:, None, None] * distances

    # Kinks tend to lie at 0 and at the label, which is tried only if it is a plausible margin.
    label = np.broadcast_to(
        few.y.T if few.y.shape[1:] in ((), intercept.shape) else 0, margins.shape
    )
    special = np.stack([np.zeros_like(margins), label], axis=2)
    special = np.where(
        np.abs(special - margins[..., None]) <= scale[:, None, None] * _DISTANCES.max(),
        special,
        around(_DISTANCES[:2]),
    )
    points = np.concatenate([special, around(_DISTANCES)], axis=2)
    step = _FINITE_DIFFERENCE * np.broadcast_to(scale[:, None, None], points.shape)
    grids = [points, points - step, points + step, around(_FAR), around(_PLOTTED)]
    slices = take_slices(objective, few, margins, np.concatenate(grids, axis=2), finest)
    ends = np.cumsum([grid.shape[2] for grid in grids])[:-1]
    at, below, above, far, plotted = map(
        Slices._make, zip(*(np.split(own, ends, axis=2) for own in slices), strict=True)
    )
    working = at if dtype == finest else take_slices(objective, few, margins, points, dtype)
    evidence = findings.Evidence(rows, few.y, points, step, at, below, above, working, far.value)
    return evidence, Curves(few.y, grids[-1], plotted)
