"""`check`: will this loss train, and if not, why?"""

from collections.abc import Mapping
from typing import Any, NamedTuple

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
from jaxboost.tools.slices import Grid, Slices, choose_rows, take_slices
from jaxboost.tools.trial_fit import trial_findings
from jaxboost.training import start
from jaxboost.training.compilation.stages import frozen_loss

# In typical steps from the intercept. None is round, so that none falls on a kink by chance.
_DISTANCES = np.outer(np.geomspace(0.0173, 24.7, 24), [1, -1]).ravel()
_FAR = np.outer([-1, 1], [30, 60, 120, 1e3, 1e6, 1e9]).ravel()
_PLOTTED = np.linspace(-3, 3, 121)
_FINITE_DIFFERENCE = 1e-5

PerOutput = Float[np.ndarray, " outputs"]


class _Origin(NamedTuple):
    """The point from which the loss is explored, and what it is like there."""

    intercept: PerOutput
    typical_step: PerOutput
    is_nonsmooth: bool


def check(
    objective: Objective | RowFunction | str,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    extras: Mapping[str, ArrayLike] | None = None,
    group: ArrayLike | None = None,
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
    objective = resolve_objective(objective, options, data.y)
    dtype = precision_for(data)
    try:
        with jax.enable_x64(dtype == np.float64):
            loss = bind(objective, data, dtype)
            origin = _find_origin(loss, data, objective.n_outputs)
            all_findings = list(trial_findings(objective, data, origin.is_nonsmooth))
    except (FloatingPointError, TypeError, ValueError) as error:
        kind = "not finite" if isinstance(error, FloatingPointError) else "refused"
        return Report(findings=(Finding(ERROR, kind, str(error)),))

    # A callback declares the type of its result, so it cannot be tried in another precision.
    has_callback = frozen_loss(loss).units[0].traced.has_callback
    finest_dtype = dtype if has_callback else np.dtype(np.float64)
    evidence, curves = _explore(objective, data, origin, dtype, finest_dtype)
    with np.errstate(all="ignore"):
        if finest_dtype == np.float64:  # in float32, finite differences are mostly rounding
            has_true_hessian = objective.curvature in (None, "diagonal", "full")
            all_findings += findings.wrong_derivatives(evidence, has_true_hessian)
        all_findings += findings.non_finite(evidence)
        all_findings += findings.flat_regions(evidence)
        all_findings += findings.unbounded_rows(evidence)
        all_findings += findings.curvature_notes(evidence)
    return Report(findings=tuple(all_findings), intercept=origin.intercept, curves=curves)


def _find_origin(loss: BoundLoss, data: Targets, n_outputs: int) -> _Origin:
    """Find the intercept, and the length of a typical step from it, as `train` would."""
    intercept = start.choose_intercept(loss, data, n_outputs, None)
    margins = start.constant_margins(intercept, data)
    terms = protected_jit(BoundLoss.expand)(loss, margins)
    traits, state = start.survey(Auto(), loss, margins)
    step = np.asarray(state.radius, np.float64)
    if not traits.is_nonsmooth:
        with np.errstate(all="ignore"):
            newton = np.abs(terms.gradient).sum(axis=1) / np.abs(diagonal(terms.curvature)).sum(
                axis=1
            )
        step = np.fmin(step, newton)
    step = np.where((step > 0) & (step < 1e15), step, 1)
    return _Origin(intercept=intercept, typical_step=step, is_nonsmooth=traits.is_nonsmooth)


def _explore(
    objective: Objective, data: Targets, origin: _Origin, dtype: np.dtype, finest_dtype: np.dtype
) -> tuple[findings.Evidence, Curves]:
    """Follow a few rows away from the intercept. Returns what to judge, and what to plot."""
    rows = choose_rows(data, objective.coupling)
    sample = data.subset(rows)
    margins = start.constant_margins(origin.intercept.astype(np.float64), sample)[:, : len(rows)]
    typical_step = origin.typical_step[:, None, None]

    def around(distances: Float[np.ndarray, " points"]) -> Grid:
        return margins[..., None] + typical_step * distances

    # Kinks tend to lie at 0 and at the label, each of which is tried if it is a plausible margin.
    labels_match_outputs = sample.y.shape[1:] in ((), origin.intercept.shape)
    labels = np.broadcast_to(sample.y.T if labels_match_outputs else 0, margins.shape)
    likely_kinks = np.stack([np.zeros_like(margins), labels], axis=2)
    is_plausible = np.abs(likely_kinks - margins[..., None]) <= typical_step * _DISTANCES.max()
    likely_kinks = np.where(is_plausible, likely_kinks, around(_DISTANCES[:2]))

    points = np.concatenate([likely_kinks, around(_DISTANCES)], axis=2)
    step = _FINITE_DIFFERENCE * np.broadcast_to(typical_step, points.shape)
    grids = {
        "at": points,
        "below": points - step,
        "above": points + step,
        "far": around(_FAR),
        "plotted": around(_PLOTTED),
    }
    # All grids are taken in one call, so that the loss is compiled once.
    all_points = np.concatenate(list(grids.values()), axis=2)
    all_slices = take_slices(objective, sample, margins, all_points, finest_dtype)
    slices: dict[str, Slices] = {}
    first = 0
    for name, grid in grids.items():
        slices[name] = all_slices.take(slice(first, first + grid.shape[2]))
        first += grid.shape[2]

    in_training_precision = slices["at"]
    if dtype != finest_dtype:
        in_training_precision = take_slices(objective, sample, margins, points, dtype)
    evidence = findings.Evidence(
        rows=rows,
        labels=sample.y,
        points=points,
        step=step,
        at=slices["at"],
        below=slices["below"],
        above=slices["above"],
        in_training_precision=in_training_precision,
        far=slices["far"].value,
    )
    return evidence, Curves(labels=sample.y, points=grids["plotted"], slices=slices["plotted"])
