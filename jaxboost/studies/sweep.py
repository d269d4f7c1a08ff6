"""`sweep`: cross-validating a grid of settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxboost.data.dataset import Dataset
from jaxboost.studies.folds import CrossValidation, Split
from jaxboost.studies.grid import Choices, Grid, ObjectiveLike, expand, label, varied_names
from jaxboost.studies.running import run_members
from jaxboost.studies.study import Study
from jaxboost.studies.trials import Outcome, Trial
from jaxboost.training.metrics.metric import MetricLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def trials_table(outcomes: Mapping[Trial, Outcome], choices: Sequence[Choices]) -> "DataFrame":
    """Make a table with a row for each trial. `choices` has the values of each grid point."""
    import pandas as pd

    rows = [
        {
            "setting": trial.point,
            **{name: label(value) for name, value in choices[trial.point].items()},
            "fold": trial.split,
            "seed": trial.seed,
            **outcome.columns(),
            "diverged": bool(outcome.error),
            "error": outcome.error,
        }
        for trial, outcome in outcomes.items()
    ]
    table = pd.DataFrame(rows)
    # A parameter that only later points set would otherwise come last.
    leading = ["setting", *varied_names(choices)]
    return table[[*leading, *(name for name in table if name not in leading)]]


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
    _outcomes: Mapping[Trial, Outcome]
    _n_rows: int

    @property
    def names(self) -> list[str]:
        """What the grid varies."""
        return varied_names(self.settings)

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
        """The number of the setting that has the best mean score."""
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
        """The best setting's mean score, which having chosen it makes a little too good."""
        return float(self.summary["score"][self.best_setting])

    def out_of_fold(self, setting: int | None = None, seed: int | None = None) -> np.ndarray:
        """Give each row's prediction from the first fold that tested on it, or NaN if none did.

        The defaults are the best setting and the first seed.
        """
        setting = self.best_setting if setting is None else setting
        seed = int(self.table["seed"].iloc[0]) if seed is None else seed
        if Trial(setting, 0, seed) not in self._outcomes:
            raise ValueError(f"no member has setting {setting} and seed {seed}")
        outcomes = [self._outcomes[Trial(setting, fold, seed)] for fold in range(len(self.splits))]
        if errors := [outcome.error for outcome in outcomes if outcome.error]:
            raise FloatingPointError(f"setting {setting} diverged: {errors[0]}")
        by_fold = [np.asarray(outcome.predictions) for outcome in outcomes]
        dtype = np.result_type(np.float32, *by_fold)
        predictions = np.full((self._n_rows, *by_fold[0].shape[1:]), np.nan, dtype)
        # Backwards, so that the first fold to test on a row has the last word.
        for fold in reversed(range(len(self.splits))):
            predictions[self.splits[fold].test] = by_fold[fold]
        return predictions

    def plot(self) -> "Figure":
        """Draw a panel for each thing that varies, with every setting's score and the best's."""
        from jaxboost.studies.plots import plot_sweep

        return plot_sweep(self.summary, self.names, self.metric, self._sign)

    def __repr__(self) -> str:
        return f"Sweep of {self.metric} over {len(self.splits)} folds\n{self.summary.head(10)}"


def sweep(
    objective: ObjectiveLike,
    X: ArrayLike | Dataset,
    y: ArrayLike | None = None,
    *,
    grid: Grid | None = None,
    cv: CrossValidation = 5,
    metric: MetricLike | None = None,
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
    if set_twice := set(params).intersection(*choices):
        raise ValueError(f"{min(set_twice)} has no effect, as the grid sets it")
    study = Study(objective, X, y, choices, cv, metric, params)
    outcomes = run_members(study)
    return Sweep(
        table=trials_table(outcomes, choices),
        settings=choices,
        splits=study.splits,
        metric=study.metric_name,
        _sign=study.sign,
        _outcomes=outcomes,
        _n_rows=len(study.data),
    )
