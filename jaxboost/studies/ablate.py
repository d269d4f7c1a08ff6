"""`ablate`: comparing ways to boost, each tuned, on the same splits."""

import collections
import dataclasses
import numbers
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxboost.objectives.names import suggestion
from jaxboost.studies.ablation import Ablation
from jaxboost.studies.comparison import estimate
from jaxboost.studies.members import Bench, Member, Outcome
from jaxboost.studies.running import run_members
from jaxboost.studies.settings import Choices, expand, label
from jaxboost.studies.study import Study
from jaxboost.studies.sweep import members_table
from jaxboost.training.fit import Fit
from jaxboost.training.prepare import prepare

_ARMS: dict[str, dict[str, Choices]] = {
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
_TUNED = {"learning_rate": (0.03, 0.1, 0.3, 1.0), "min_equivalent_samples": (1, 10, 100)}
# A best value at one of these says nothing, as there is nothing beyond it worth trying.
_NATURAL_LIMITS = {
    **dict.fromkeys(("min_equivalent_samples", "min_child_samples", "max_depth"), (0, 1)),
    **dict.fromkeys(("subsample", "colsample_bytree", "colsample_bylevel"), (1,)),
    "colsample_bynode": (1,),
}
_CURVE_POINTS = 40


def _arms(arms: Any, objective: Any) -> dict[str, Choices]:
    if isinstance(arms, str):
        if arms not in _ARMS:
            raise ValueError(f"unknown arms {arms!r}; {suggestion(arms, _ARMS)}")
        can_draw = getattr(objective, "sample", None) is not None
        return {name: own for name, own in _ARMS[arms].items() if name != "fisher" or can_draw}
    is_named = isinstance(arms, Mapping) and all(isinstance(own, Mapping) for own in arms.values())
    if not is_named or not arms:
        raise TypeError("arms must map each arm's name to a dict of its parameters")
    return {str(name): own for name, own in arms.items()}


def _grid(arm: Choices, tune: Any, fixed: Choices) -> list[dict[str, Any]]:
    """What is tuned within an arm, less what the arm itself sets."""
    tune = arm.get("tune", tune)
    if tune is None:
        taken = {*fixed, *arm}
        taken |= {"min_equivalent_samples"} if "min_child_weight" in taken else set()
        tune = {name: values for name, values in _TUNED.items() if name not in taken}
    parts = [tune] if isinstance(tune, Mapping) else tune
    if twice := {name for part in parts for name in part}.intersection(fixed):
        raise ValueError(f"{min(twice)} is both fixed and tuned")
    return expand([{name: part[name] for name in part if name not in arm} for part in parts])


def _choose(
    study: Study, outcomes: Mapping[Member, Outcome], settings: range
) -> tuple[list[Member], int]:
    """The members that each split's validation rows prefer, and how many settings diverged."""
    diverged = {member.setting for member, outcome in outcomes.items() if outcome.error}
    sound = [setting for setting in settings if setting not in diverged]
    chosen: list[Member] = []
    for split in range(len(study.splits) if sound else 0):
        rivals = [[Member(setting, split, seed) for seed in study.seeds] for setting in sound]
        scores = [np.mean([outcomes[own].validation_score for own in seeds]) for seeds in rivals]
        chosen += rivals[np.argmin(study.sign * np.array(scores))]
    return chosen, len(settings) - len(sound)


def _timed(study: Study, bench: Bench, member: Member) -> tuple[float, list[dict[str, float]]]:
    """Fit a member again, with the machine to itself. Gives its seconds and its test curve."""
    params = study.params(member)
    Fit(
        bench.prepared, dataclasses.replace(params, n_estimators=1)
    ).advance()  # compiles if need be
    began = time.perf_counter()
    fit = Fit(prepare(bench.prepared.job), params)
    clock = [(0, time.perf_counter() - began)]
    while not fit.is_over:
        fit.advance()
        clock.append((fit.n_rounds, time.perf_counter() - began))
    model, judge = fit.model(), bench.judges["test"]
    used = model.n_rounds if model.best_iteration is None else model.best_iteration + 1
    rounds = np.unique(np.geomspace(1, max(used, 1), _CURVE_POINTS).round().astype(int))[:used]
    curve = [
        {
            "round": own,
            "seconds": float(np.interp(own, *np.transpose(clock))),
            "score": judge(bench.margins(model, "test", own), model.contents.params[own]),
        }
        for own in rounds
    ]
    return clock[-1][1], curve


def _edges(grid: Sequence[Choices], picks: Sequence[Choices]) -> Iterator[str]:
    for name in dict.fromkeys(name for own in grid for name in own):
        values = [own[name] for own in grid if name in own]
        if not all(isinstance(own, numbers.Real) for own in values) or min(values) == max(values):
            continue
        for side, edge in (("least", min(values)), ("greatest", max(values))):
            is_usual = 2 * sum(own.get(name) == edge for own in picks) >= len(picks)
            if is_usual and edge not in _NATURAL_LIMITS.get(name, (0,)):
                yield f"{name} at its {side}"


def _notes(study: Study, grid: Sequence[Choices], runs: Sequence[Any], n_diverged: int) -> str:
    notes = list(_edges(grid, [run["chosen"] for run in runs])) if runs else []
    limits = [study.settings[run["setting"]].params for run in runs]
    ran_out = [
        params.early_stopping_rounds is not None and run["rounds_run"] == params.n_estimators
        for run, params in zip(runs, limits, strict=True)
    ]
    notes += ["n_estimators reached"] if runs and 2 * sum(ran_out) >= len(runs) else []
    notes += [f"{n_diverged} of {len(grid)} settings diverged"] if n_diverged else []
    return "; ".join(notes)


def _scores(study: Study, runs: Sequence[Any]) -> np.ndarray:
    """By split, with seeds averaged, since they are no new evidence about the data."""
    if not runs:
        return np.full(len(study.splits), np.nan)
    return np.reshape([run["score"] for run in runs], (len(study.splits), -1)).mean(axis=1)


def _summary(
    study: Study, runs: Sequence[Any], base: Sequence[Any], confidence: float
) -> dict[str, Any]:
    scores = _scores(study, runs)
    score = estimate(scores, study.splits, confidence)
    gap = estimate(scores - _scores(study, base), study.splits, confidence)
    usual = collections.Counter(run["setting"] for run in runs).most_common(1)
    return {
        "score": score.mean,
        "standard_error": score.standard_error,
        "difference": gap.mean,
        **dict(zip(("low", "high", "p_value"), gap[2:], strict=True)),
        **{key: np.mean([run[key] for run in runs] or np.nan) for key in ("n_rounds", "seconds")},
        "chosen": next((run["chosen"] for run in runs if run["setting"] == usual[0][0]), {}),
    }


def _replay(
    study: Study, chosen: Mapping[str, Sequence[Member]]
) -> Iterator[tuple[str, Member, float, list[dict[str, float]]]]:
    """The arms take turns, so that a slow spell of the machine falls on all of them."""
    for split in range(len(study.splits)):
        fold = study.fold(split)
        for arm, members in chosen.items():
            for member in (own for own in members if own.split == split):
                bench = fold.bench(study.settings[member.setting])
                with bench.precision(), np.errstate(all="ignore"):
                    timed = _timed(study, bench, member)
                yield arm, member, *timed


def ablate(
    objective: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    arms: Mapping[str, Choices] | str = "updates",
    tune: Choices | Sequence[Choices] | None = None,
    cv: Any = 5,
    metric: Any = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    **params: Any,
) -> Ablation:
    """Tune each arm on validation rows, and compare the arms on test rows.

    Args:
        objective: As for `train`.
        X: Features, or a `Dataset`.
        y: Labels.
        arms: Each arm's name and parameters, which may hold a `"tune"` of its own; or
            `"updates"`, `"safeguards"` or `"curvatures"`.
        tune: The grid that is searched within each arm and split. The default is four rates and
            three values of `min_equivalent_samples`.
        cv: As for `sweep`.
        metric: As for `sweep`.
        baseline: The arm that the others are compared with; the first by default.
        confidence: Of the intervals.
        **params: As for `sweep`.
    """
    import pandas as pd

    named = _arms(arms, objective)
    baseline = next(iter(named)) if baseline is None else str(baseline)
    if baseline not in named:
        raise ValueError(f"the baseline {baseline!r} is no arm; {suggestion(baseline, named)}")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
    grids = {name: _grid(arm, tune, params) for name, arm in named.items()}
    owners = [name for name, grid in grids.items() for _ in grid]
    tuned = [own for grid in grids.values() for own in grid]
    fixed = {name: {key: arm[key] for key in arm if key != "tune"} for name, arm in named.items()}
    choices = [fixed[name] | own for name, own in zip(owners, tuned, strict=True)]
    study = Study(objective, X, y, choices, cv, metric, params, needs_validation=True)
    outcomes = run_members(study)

    spans = {
        name: range(owners.index(name), owners.index(name) + len(grids[name])) for name in named
    }
    picks = {name: _choose(study, outcomes, span) for name, span in spans.items()}
    if not any(members for members, _ in picks.values()):
        first = next(own.error for own in outcomes.values() if own.error)
        raise FloatingPointError(f"every setting of every arm diverged; the first because {first}")
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in named}
    curves = []
    for arm, member, seconds, curve in _replay(study, {name: picks[name][0] for name in named}):
        where = {"arm": arm, "fold": member.split, "seed": member.seed}
        chosen = {name: label(value) for name, value in tuned[member.setting].items()}
        found = dict(zip(Outcome._fields[:4], outcomes[member], strict=False))
        runs[arm].append(where | {"setting": member.setting, "chosen": chosen} | found)
        runs[arm][-1]["seconds"] = seconds
        curves += [where | point for point in curve]

    rows = [
        _summary(study, runs[name], runs[baseline], confidence)
        | {"notes": _notes(study, grids[name], runs[name], picks[name][1])}
        for name in named
    ]
    members = members_table(outcomes, tuned)
    members.insert(0, "arm", [owners[member.setting] for member in outcomes])
    return Ablation(
        table=pd.DataFrame(rows, pd.Index(list(named), name="arm")),
        runs=pd.DataFrame([run for own in runs.values() for run in own]),
        curves=pd.DataFrame(curves, columns=["arm", "fold", "seed", "round", "seconds", "score"]),
        members=members,
        splits=study.splits,
        metric=study.metric_name,
        baseline=baseline,
        confidence=confidence,
    )
