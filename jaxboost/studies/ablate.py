"""`ablate`: comparing ways to boost, each tuned, on the same splits."""

import collections
import dataclasses
import numbers
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxboost.boosting.parts import UpdateRule
from jaxboost.boosting.trust_state import Auto
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.names import suggestion
from jaxboost.studies.ablation import Ablation
from jaxboost.studies.comparison import estimate
from jaxboost.studies.folds import CrossValidation
from jaxboost.studies.grid import Choices, Grid, ObjectiveLike, expand, label, varied_names
from jaxboost.studies.running import run_members
from jaxboost.studies.study import Study
from jaxboost.studies.sweep import trials_table
from jaxboost.studies.trials import Outcome, PreparedFold, Trial, rounds_in_use
from jaxboost.training.fit import Fit
from jaxboost.training.metrics.metric import MetricLike
from jaxboost.training.params import Function, Params
from jaxboost.training.prepare import prepare

Update = str | Auto | UpdateRule | Function
Arms = str | Mapping[str, Choices] | Sequence[Update]

_BUILT_IN_ARMS: dict[str, dict[str, Choices]] = {
    "updates": {name: {"update": name} for name in ("gradient", "hybrid", "newton", "auto")},
    "safeguards": {
        **{
            name: {"update": "newton", "safeguard": name}
            for name in ("clip", "abs", "damp", "none")
        },
        "auto": {"update": "auto"},
    },
    "curvatures": {name: {"curvature": name} for name in ("diagonal", "full", "fisher")},
}
_DEFAULT_GRID = {"learning_rate": (0.03, 0.1, 0.3, 1.0), "min_equivalent_samples": (1, 10, 100)}
# A best value at one of these says nothing, as there is nothing beyond it worth trying.
_NATURAL_LIMITS = {
    **dict.fromkeys(("min_equivalent_samples", "min_child_samples", "max_depth"), (0, 1)),
    **dict.fromkeys(("subsample", "colsample_bytree", "colsample_bylevel"), (1,)),
    "colsample_bynode": (1,),
}
_CURVE_POINTS = 40


class _CurvePoint(NamedTuple):
    round: int
    seconds: float
    score: float  # on the test rows


class _Run(NamedTuple):
    """A trial that the validation rows chose, with the time that it takes alone."""

    trial: Trial
    chosen: Choices  # the labels of its tuned values
    outcome: Outcome


@dataclasses.dataclass
class _Arm:
    """One of the things that are compared, and what is found out about it."""

    name: str
    fixed: Choices  # the parameters that make it what it is
    grid: list[dict[str, Any]]  # the combinations that are tried within it
    points: range  # their indices among the study's grid points
    n_diverged: int = 0  # of those points
    winners: list[Trial] = dataclasses.field(default_factory=list)  # by split, and then by seed
    runs: list[_Run] = dataclasses.field(default_factory=list)  # one for each winner


def _named_arms(arms: Arms, objective: ObjectiveLike) -> dict[str, Choices]:
    """Read the argument `arms` as each arm's name and parameters."""
    if isinstance(arms, str):
        if arms not in _BUILT_IN_ARMS:
            raise ValueError(f"unknown arms {arms!r}; {suggestion(arms, _BUILT_IN_ARMS)}")
        can_sample = getattr(objective, "sample", None) is not None
        built_in = _BUILT_IN_ARMS[arms]
        return {name: arm for name, arm in built_in.items() if name != "fisher" or can_sample}
    pairs: list[tuple[object, Choices]] = []
    if isinstance(arms, list | tuple) and not any(isinstance(arm, Mapping) for arm in arms):
        pairs = [(update, {"update": update}) for update in arms]
    elif isinstance(arms, Mapping) and all(isinstance(arm, Mapping) for arm in arms.values()):
        pairs = list(arms.items())
    if not pairs:
        raise TypeError(
            "arms must map each arm's name to a dict of its parameters, or be a list of updates"
        )
    named: dict[str, Choices] = {}
    for key, arm in pairs:
        name = str(label(key))
        if name in named:
            raise ValueError(f"two arms are called {name!r}; pass a dict of them to name them")
        named[name] = arm
    return named


def _grid_within(arm: Choices, tune: Grid | None, fixed: Choices) -> list[dict[str, Any]]:
    """List the combinations to try within an arm, less any parameter that the arm itself sets."""
    tune = arm.get("tune", tune)
    if tune is None:
        taken = {*fixed, *arm}
        if "min_child_weight" in taken:
            taken.add("min_equivalent_samples")  # which would replace it
        tune = {name: values for name, values in _DEFAULT_GRID.items() if name not in taken}
    subgrids = [tune] if isinstance(tune, Mapping) else tune
    if set_twice := set(varied_names(subgrids)).intersection(fixed):
        raise ValueError(f"{min(set_twice)} is both fixed and tuned")
    return expand([{name: grid[name] for name in grid if name not in arm} for grid in subgrids])


def _make_arms(named: Mapping[str, Choices], tune: Grid | None, fixed: Choices) -> list[_Arm]:
    """Give each arm its grid. The study's points are those of all arms, one after another."""
    arms = []
    first_point = 0
    for name, params in named.items():
        grid = _grid_within(params, tune, fixed)
        defining = {key: value for key, value in params.items() if key != "tune"}
        points = range(first_point, first_point + len(grid))
        arms.append(_Arm(name=name, fixed=defining, grid=grid, points=points))
        first_point = points.stop
    return arms


def _choose_winners(study: Study, outcomes: Mapping[Trial, Outcome], arm: _Arm) -> None:
    """Choose, in each split, the arm's point with the best validation score over the seeds.

    A point that diverged anywhere is never chosen.
    """
    diverged = {trial.point for trial, outcome in outcomes.items() if outcome.error}
    candidates = [point for point in arm.points if point not in diverged]
    arm.n_diverged = len(arm.points) - len(candidates)
    if not candidates:
        return
    for split in range(len(study.splits)):
        scores = [
            np.mean([outcomes[Trial(point, split, seed)].validation_score for seed in study.seeds])
            for point in candidates
        ]
        best = candidates[np.argmin(study.sign * np.array(scores))]
        arm.winners += [Trial(best, split, seed) for seed in study.seeds]


def _time_alone(fold: PreparedFold, params: Params) -> tuple[float, list[_CurvePoint]]:
    """Fit a trial again, with the machine to itself. Returns its seconds and its test curve."""
    warm_up = Fit(fold.prepared, dataclasses.replace(params, n_estimators=1))
    warm_up.advance()  # so that compiling is not timed

    start_time = time.perf_counter()
    fit = Fit(prepare(fold.prepared.job), params)
    rounds_done = [0]
    seconds_taken = [time.perf_counter() - start_time]
    while not fit.is_over:
        fit.advance()
        rounds_done.append(fit.n_rounds)
        seconds_taken.append(time.perf_counter() - start_time)

    model = fit.model()
    n_rounds = rounds_in_use(model)
    log_spaced = np.geomspace(1, max(n_rounds, 1), _CURVE_POINTS).round().astype(int)
    curve = []
    for round_ in np.unique(log_spaced)[:n_rounds]:
        margins = fold.margins(model, "test", round_)
        score = fold.scorers["test"](margins, model.contents.params[round_])
        # The clock is read only between chunks of rounds.
        seconds = float(np.interp(round_, rounds_done, seconds_taken))
        curve.append(_CurvePoint(round=round_, seconds=seconds, score=score))
    return seconds_taken[-1], curve


def _time_winners(
    study: Study, outcomes: Mapping[Trial, Outcome], arms: Sequence[_Arm]
) -> list[dict[str, object]]:
    """Fit each arm's winners again to fill its `runs`. Returns the rows of the table of curves.

    The arms take turns, so that a slow spell of the machine falls on all of them.
    """
    curve_rows: list[dict[str, object]] = []
    for split in range(len(study.splits)):
        fold = study.fold(split)
        turns = [(arm, trial) for arm in arms for trial in arm.winners if trial.split == split]
        for arm, trial in turns:
            prepared_fold = fold.prepared_for(study.points[trial.point])
            with prepared_fold.precision(), np.errstate(all="ignore"):
                seconds, curve = _time_alone(prepared_fold, study.params(trial))
            tuned = arm.grid[arm.points.index(trial.point)]
            chosen = {name: label(value) for name, value in tuned.items()}
            outcome = outcomes[trial]._replace(seconds=seconds)
            arm.runs.append(_Run(trial=trial, chosen=chosen, outcome=outcome))
            for point in curve:
                curve_rows.append(
                    {"arm": arm.name, "fold": split, "seed": trial.seed, **point._asdict()}
                )
    return curve_rows


def _edges_reached(arm: _Arm) -> Iterator[str]:
    """Name each numeric parameter that half or more of the runs chose at an edge of the grid."""
    for name in varied_names(arm.grid):
        values = [choices[name] for choices in arm.grid if name in choices]
        is_numeric = all(isinstance(value, numbers.Real) for value in values)
        if not is_numeric or min(values) == max(values):
            continue
        for side, edge in (("least", min(values)), ("greatest", max(values))):
            n_at_edge = sum(run.chosen.get(name) == edge for run in arm.runs)
            if 2 * n_at_edge >= len(arm.runs) and edge not in _NATURAL_LIMITS.get(name, (0,)):
                yield f"{name} at its {side}"


def _ran_out_of_rounds(study: Study, run: _Run) -> bool:
    """Whether a run was meant to stop early, but reached `n_estimators` first."""
    params = study.points[run.trial.point].params
    stops_early = params.early_stopping_rounds is not None
    return stops_early and run.outcome.rounds_run == params.n_estimators


def _notes(study: Study, arm: _Arm) -> str:
    """Say why the arm's tuning may have sold it short."""
    notes: list[str] = []
    if arm.runs:
        notes += _edges_reached(arm)
        if 2 * sum(_ran_out_of_rounds(study, run) for run in arm.runs) >= len(arm.runs):
            notes.append("n_estimators reached")
    if arm.n_diverged:
        notes.append(f"{arm.n_diverged} of {len(arm.grid)} settings diverged")
    return "; ".join(notes)


def _scores_by_split(study: Study, arm: _Arm) -> Float[np.ndarray, " splits"]:
    """Average the test scores over the seeds, which are no new evidence about the data."""
    if not arm.runs:
        return np.full(len(study.splits), np.nan)
    scores = [run.outcome.score for run in arm.runs]
    return np.reshape(scores, (len(study.splits), -1)).mean(axis=1)


def _most_often_chosen(arm: _Arm) -> Choices:
    if not arm.runs:
        return {}
    counts = collections.Counter(run.trial.point for run in arm.runs)
    return max(arm.runs, key=lambda run: counts[run.trial.point]).chosen


def _summary_row(study: Study, arm: _Arm, baseline: _Arm, confidence: float) -> dict[str, object]:
    """Make an arm's row of the main table."""
    scores = _scores_by_split(study, arm)
    score = estimate(scores, study.splits, confidence)
    difference = estimate(scores - _scores_by_split(study, baseline), study.splits, confidence)
    return {
        "score": score.mean,
        "standard_error": score.standard_error,
        "difference": difference.mean,
        "low": difference.low,
        "high": difference.high,
        "p_value": difference.p_value,
        "n_rounds": np.mean([run.outcome.n_rounds for run in arm.runs] or np.nan),
        "seconds": np.mean([run.outcome.seconds for run in arm.runs] or np.nan),
        "chosen": _most_often_chosen(arm),
        "notes": _notes(study, arm),
    }


def _run_row(arm: _Arm, run: _Run) -> dict[str, object]:
    """Make a row of the table of runs."""
    return {
        "arm": arm.name,
        "fold": run.trial.split,
        "seed": run.trial.seed,
        "setting": run.trial.point,
        "chosen": run.chosen,
        **run.outcome.columns(),
    }


def ablate(
    objective: ObjectiveLike,
    X: ArrayLike | Dataset,
    y: ArrayLike | None = None,
    *,
    arms: Arms = "updates",
    tune: Grid | None = None,
    cv: CrossValidation = 5,
    metric: MetricLike | None = None,
    baseline: Update | None = None,
    confidence: float = 0.95,
    **params: Any,
) -> Ablation:
    """Tune each arm on validation rows, and compare the arms on test rows.

    Args:
        objective: As for `train`.
        X: Features, or a `Dataset`.
        y: Labels.
        arms: Each arm's name and parameters, which may hold a `"tune"` of its own; a list
            of values of `update`, such as `[jb.Auto(), jb.Auto(prior_strength=0)]`, which are named
            as they print; or `"updates"`, `"safeguards"` or `"curvatures"`.
        tune: The grid that is searched within each arm and split. The default is four rates and
            three values of `min_equivalent_samples`.
        cv: As for `sweep`.
        metric: As for `sweep`.
        baseline: The arm that the others are compared with; the first by default.
        confidence: The level of the confidence intervals.
        **params: As for `sweep`.
    """
    import pandas as pd

    named = _named_arms(arms, objective)
    baseline = next(iter(named)) if baseline is None else str(label(baseline))
    if baseline not in named:
        raise ValueError(f"the baseline {baseline!r} is no arm; {suggestion(baseline, named)}")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
    all_arms = _make_arms(named, tune, params)

    # Fit every point of every arm.
    choices = [{**arm.fixed, **tuned} for arm in all_arms for tuned in arm.grid]
    study = Study(objective, X, y, choices, cv, metric, params, needs_validation=True)
    outcomes = run_members(study)

    # Tune each arm on the validation rows, and time what that chooses.
    for arm in all_arms:
        _choose_winners(study, outcomes, arm)
    if not any(arm.winners for arm in all_arms):
        first = next(outcome.error for outcome in outcomes.values() if outcome.error)
        raise FloatingPointError(f"every setting of every arm diverged; the first because {first}")
    curve_rows = _time_winners(study, outcomes, all_arms)

    # Compare the arms on the test rows.
    baseline_arm = next(arm for arm in all_arms if arm.name == baseline)
    summary_rows = [_summary_row(study, arm, baseline_arm, confidence) for arm in all_arms]
    members = trials_table(outcomes, [tuned for arm in all_arms for tuned in arm.grid])
    arm_of_point = [arm.name for arm in all_arms for _ in arm.points]
    members.insert(0, "arm", [arm_of_point[trial.point] for trial in outcomes])
    return Ablation(
        table=pd.DataFrame(summary_rows, pd.Index(list(named), name="arm")),
        runs=pd.DataFrame([_run_row(arm, run) for arm in all_arms for run in arm.runs]),
        curves=pd.DataFrame(curve_rows, columns=["arm", "fold", "seed", *_CurvePoint._fields]),
        members=members,
        splits=study.splits,
        metric=study.metric_name,
        baseline=baseline,
        confidence=confidence,
    )
