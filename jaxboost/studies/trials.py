"""One trial of a study, and the prepared rows on which it is fitted and scored."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real

from jaxboost.data import released
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import GROUP
from jaxboost.studies.folds import Split
from jaxboost.studies.grid import GridPoint
from jaxboost.studies.result_store import KEY_PREFIX, StoredResult
from jaxboost.training.diagnosis import OUTSIDE_DOMAIN, refuse_bad_labels
from jaxboost.training.evaluation import Scorer, held_out_loss
from jaxboost.training.fingerprint import fingerprint, identity_of, of_params
from jaxboost.training.job import Job, make_job, names_taken_by
from jaxboost.training.metrics.metric import Metric
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared, bind, prepare
from jaxboost.training.released import as_released, of_released_params, released_identity

HostMargins = Float[np.ndarray, "outputs rows"]
HostParams = Float[np.ndarray, " params"]  # the loss's own parameters
ScoreFunction = Callable[[HostMargins, HostParams], float]
Cached = TypeVar("Cached")


class Trial(NamedTuple):
    """One fit of a study."""

    point: int  # an index into the study's grid points
    split: int  # an index into its splits
    seed: int


class Outcome(NamedTuple):
    """How a trial did."""

    score: float  # on the test rows
    validation_score: float
    n_rounds: int  # in the model that is scored
    rounds_run: int
    seconds: float
    error: str  # why it diverged, or ""
    predictions: Real[np.ndarray, "test_rows *entry"] | None

    def columns(self) -> dict[str, float]:
        """Give the entries that the tables of sweeps and ablations show."""
        return {
            "score": self.score,
            "validation_score": self.validation_score,
            "n_rounds": self.n_rounds,
            "rounds_run": self.rounds_run,
            "seconds": self.seconds,
        }


def failure(error: str) -> Outcome:
    """Make the outcome of a trial that diverged."""
    return Outcome(
        score=np.nan,
        validation_score=np.nan,
        n_rounds=0,
        rounds_run=0,
        seconds=np.nan,
        error=error,
        predictions=None,
    )


def rounds_in_use(model: Model) -> int:
    """Count the rounds that a model predicts with: up to its best, if it was stopped early."""
    return model.n_rounds if model.best_iteration is None else model.best_iteration + 1


def _score_function(prepared: Prepared, data: Dataset, metric: Metric | None) -> ScoreFunction:
    """Make the function that scores held-out rows, by the metric or else by the mean loss."""
    if metric is not None:
        scorer = Scorer("held-out", data, prepared.job.objective, {"score": metric}, prepared.link)
        return lambda margins, params: scorer(margins, params)["score"]
    (loss,) = bind(prepared.job, [data])

    def mean_loss(margins: HostMargins, params: HostParams) -> float:
        padded = np.pad(margins, ((0, 0), (0, data.n_padded - len(data))), "edge")
        trained = loss.with_params(jnp.asarray(params))
        mean, n_outside = held_out_loss(trained, padded)
        if n_outside and np.isfinite(margins).all():
            try:
                refuse_bad_labels(trained, padded, prepared.first.intercept, "a held-out fold")
            except FloatingPointError:
                return np.nan
            warnings.warn(f"in a fold, {OUTSIDE_DOMAIN}", RuntimeWarning, stacklevel=1)
        return float(mean)

    return mean_loss


class PreparedFold:
    """One split, prepared for all the grid points that share a `preparation_key`.

    Attributes:
        prepared: What every such trial's `Fit` starts from.
        held_out: The "test" rows, and the "validation" rows if there are any.
        scorers: A function that scores each of those.
        precision: Makes the context, of float32 or float64, in which to use all of these.
        is_released: Whether it is prepared as version 0.1.0 did, to find that version's results.
    """

    def __init__(
        self, job: Job, held_out: dict[str, Dataset], metric: Metric | None, is_released: bool
    ) -> None:
        self.held_out = held_out
        self.is_released = is_released
        self.precision = functools.partial(jax.enable_x64, job.dtype == np.float64)
        with self.precision():
            self.prepared = prepare(as_released(job) if is_released else job)
            self.scorers = {
                name: _score_function(self.prepared, data, metric)
                for name, data in held_out.items()
            }

    def margins(self, model: Model, name: str, n_rounds: int) -> HostMargins:
        """Compute a held-out set's margins after so many rounds."""
        data = self.held_out[name]
        return model.margins(data.X, data.base_margin, 0, n_rounds)

    def result_of(self, model: Model, seconds: float) -> StoredResult:
        """Gather what the results file keeps: margins, not scores, as the metric may be edited."""
        n_rounds = rounds_in_use(model)
        return {
            **{name: self.margins(model, name, n_rounds) for name in self.held_out},
            "n_rounds": n_rounds,
            "rounds_run": model.n_rounds,
            "seconds": seconds,
            "params": model.contents.params[n_rounds],
        }

    def outcome(self, result: StoredResult) -> Outcome:
        """Score a trial's result, which is either new or from the results file."""
        if "error" in result:
            return failure(str(result["error"]))
        params = result["params"]
        with np.errstate(all="ignore"):
            scores = {name: score(result[name], params) for name, score in self.scorers.items()}
        if not np.isfinite(list(scores.values())).all():
            return failure(f"a score is not finite: {scores}")
        link = self.prepared.link
        if link is None:
            predictions = np.asarray(as_prediction(result["test"]))
        else:
            predictions = link(result["test"], self.held_out["test"].extras, params)
        return Outcome(
            score=scores["test"],
            validation_score=scores.get("validation", np.nan),
            n_rounds=int(result["n_rounds"]),
            rounds_run=int(result["rounds_run"]),
            seconds=float(result["seconds"]),
            error="",
            predictions=predictions,
        )

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A digest of all that the trials share. Its order is part of the results file's format."""
        held_out = [
            (data.bins.columns, data.base_margin, len(data)) for data in self.held_out.values()
        ]
        identify = released_identity if self.is_released else identity_of
        with self.precision():
            identity = identify(self.prepared)
        return fingerprint(identity.digest(), held_out)

    def key(self, params: Params) -> str:
        """Compute the key under which the results file keeps the trial with these parameters."""
        digest_params = of_released_params if self.is_released else of_params
        digest = fingerprint(self._fingerprint, digest_params(params, self.prepared.job.dtype))
        return digest if self.is_released else KEY_PREFIX + digest


class Fold:
    """One split's rows and their preparations, each of which is made when a thread first needs it.

    Args:
        data: All rows, binned for each `max_bin` in the grid.
        split: Which rows are in each part.
        padded_sizes: The least size to pad each part to, so that folds can share compiled code.
        metric: What scores the held-out rows, if not the loss.
        is_released: As for `PreparedFold`.
    """

    def __init__(
        self,
        data: Mapping[int, Dataset],
        split: Split,
        padded_sizes: Mapping[str, int],
        metric: Metric | None,
        is_released: bool = False,
    ) -> None:
        self._data = data
        self._split = split
        self._padded_sizes = padded_sizes
        self._metric = metric
        self._is_released = is_released
        self._cache: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def prepared_for(self, point: GridPoint) -> PreparedFold:
        """Prepare the fold for a grid point, or reuse the preparation of a like one."""
        return self._once(point.preparation_key, lambda: self._prepare(point))

    def as_released(self) -> "Fold":
        """Give the fold as version 0.1.0 set it up, by which that version's results are found."""

        def make() -> Fold:
            data = {max_bin: released.dataset(table) for max_bin, table in self._data.items()}
            return Fold(data, self._split, self._padded_sizes, self._metric, is_released=True)

        return self._once("released", make)

    def _once(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        """Call `make` the first time that a key is asked for. Other threads wait for its result."""
        key = (key, jax.default_device.value)  # each device needs copies of its own
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._cache:
                self._cache[key] = make()
            return self._cache[key]

    def _parts(self, max_bin: int) -> dict[str, Dataset]:
        """Take the rows of each part of the split that has any."""
        return {
            name: self._data[max_bin].subset(rows, self._padded_sizes[name])
            for name, rows in self._split._asdict().items()
            if len(rows)
        }

    def _prepare(self, point: GridPoint) -> PreparedFold:
        parts = self._once(point.max_bin, lambda: self._parts(point.max_bin))
        train = parts["train"]
        held_out = {name: data for name, data in parts.items() if name != "train"}
        params = dataclasses.replace(point.params, max_depth=point.depth_limit)
        taken = names_taken_by([self._metric] if self._metric else [], point.objective, train)
        job = make_job(
            point.objective,
            params,
            train,
            eval_set=held_out["validation"] if params.early_stopping_rounds else None,
            metrics=[],
            taken_elsewhere={GROUP, *taken},
        )
        return PreparedFold(job, held_out, self._metric, self._is_released)
