"""`sweep`: cross-validating a grid of settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxboost.studies.folds import Split
from jaxboost.studies.members import Member, Outcome
from jaxboost.studies.running import run_members
from jaxboost.studies.settings import Choices, expand, label
from jaxboost.studies.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def members_table(outcomes: Mapping[Member, Outcome], choices: Sequence[Choices]) -> "DataFrame":
    import pandas as pd

    rows = [
        {"setting": member.setting}
        | {name: label(value) for name, value in choices[member.setting].items()}
        | {"fold": member.split, "seed": member.seed}
        | dict(zip(Outcome._fields[:5], outcome, strict=False))
        | {"diverged": bool(outcome.error), "error": outcome.error}
        for member, outcome in outcomes.items()
    ]
    names = ["setting", *dict.fromkeys(name for own in choices for name in own)]
    table = pd.DataFrame(rows)
    return table[[*names, *(name for name in table if name not in names)]]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """What `sweep` found.

    Attributes:
        table: A row per setting, fold and seed.
        settings: Each setting's entries of the grid.
        splits: Each fold's `train`, `validation` and `test` row numbers.
        metric: The name of the score.
    """

    table: "DataFrame"
    settings: Sequence[Choices]
    splits: Sequence[Split]
    metric: str
    _sign: int
    _outcomes: Mapping[Member, Outcome]
    _n_rows: int

    @property
    def names(self) -> list[str]:
        """What the grid varies."""
        return list(dict.fromkeys(name for own in self.settings for name in own))

    @property
    def summary(self) -> "DataFrame":
        """A row per setting, the best first. One with a member that diverged has no score."""
        groups = self.table.groupby("setting")
        summary = groups[self.names].first() if self.names else groups.size().to_frame()[[]]
        diverged = groups["diverged"].sum()
        summary = summary.assign(
            score=groups["score"].mean().where(diverged == 0),
            score_sd=groups["score"].std().where(diverged == 0),
            n_rounds=groups["n_rounds"].mean(),
            diverged=diverged,
        )
        return summary.sort_values("score", ascending=self._sign > 0, kind="stable")

    @property
    def best_setting(self) -> int:
        if self.summary["diverged"].all():
            first = self.table["error"][self.table["diverged"]].iloc[0]
            raise FloatingPointError(f"every setting diverged; the first because {first}")
        return int(self.summary.index[0])

    @property
    def best(self) -> dict[str, Any]:
        """The entries of the grid that have the best mean score."""
        return dict(self.settings[self.best_setting])

    @property
    def best_score(self) -> float:
        """Their mean score, which choosing the best makes a little too good."""
        return float(self.summary["score"][self.best_setting])

    def out_of_fold(self, setting: int | None = None, seed: int | None = None) -> np.ndarray:
        """Each row's prediction from the first fold that tested on it, or NaN if none did.

        The defaults are the best setting and the first seed.
        """
        setting = self.best_setting if setting is None else setting
        seed = int(self.table["seed"].iloc[0]) if seed is None else seed
        if Member(setting, 0, seed) not in self._outcomes:
            raise ValueError(f"no member has setting {setting} and seed {seed}")
        members = [self._outcomes[Member(setting, fold, seed)] for fold in range(len(self.splits))]
        if errors := [own.error for own in members if own.error]:
            raise FloatingPointError(f"setting {setting} diverged: {errors[0]}")
        parts: list[Any] = [own.predictions for own in members]
        dtype = np.result_type(np.float32, *parts)
        predictions = np.full((self._n_rows, *parts[0].shape[1:]), np.nan, dtype)
        for split, part in list(zip(self.splits, parts, strict=True))[::-1]:
            predictions[split.test] = part
        return predictions

    def plot(self) -> "Figure":
        """A panel for each thing that varies, with every setting's score and the best's marked."""
        from jaxboost.studies.plots import plot_sweep

        return plot_sweep(self.summary, self.names, self.metric, self._sign)

    def __repr__(self) -> str:
        return f"Sweep of {self.metric} over {len(self.splits)} folds\n{self.summary.head(10)}"


def sweep(
    objective: Any,
    X: Any,
    y: ArrayLike | None = None,
    *,
    grid: Choices | Sequence[Choices] | None = None,
    cv: Any = 5,
    metric: Any = None,
    **params: Any,
) -> Sweep:
    """Fit every setting on every fold, stopping early on an inner split, and score the folds.

    Args:
        objective: As for `train`.
        X: Features, or a `Dataset`.
        y: Labels.
        grid: A dict from names to lists of values, or a list of such dicts. The names are those
            of `train`'s parameters, `"objective"`, or `"loss.NAME"` for a `hyper` entry.
        cv: A number of folds, a scikit-learn splitter, or a list of `(train, test)` or
            `(train, validation, test)` rows.
        metric: A name or a `Metric`. The default is the loss, which must then not vary.
        **params: Row data and fixed parameters as for `train`, but with `n_estimators=1000` and
            `early_stopping_rounds=20` by default; and the options in `docs/studies.md`.
    """
    choices = expand(grid)
    if twice := set(params).intersection(*choices):
        raise ValueError(f"{min(twice)} has no effect, as the grid sets it")
    study = Study(objective, X, y, choices, cv, metric, params)
    outcomes = run_members(study)
    table = members_table(outcomes, choices)
    return Sweep(
        table, choices, study.splits, study.metric_name, study.sign, outcomes, len(study.data)
    )
