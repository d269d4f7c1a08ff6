"""One member of a study: a setting, a split and a seed."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxboost.data import released
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import GROUP
from jaxboost.studies.folds import Split
from jaxboost.studies.journal import KEY_PREFIX
from jaxboost.studies.settings import Setting
from jaxboost.training.diagnosis import OUTSIDE_DOMAIN, refuse_bad_labels
from jaxboost.training.evaluation import Scorer, held_out_loss
from jaxboost.training.fingerprint import fingerprint, identity_of, of_params
from jaxboost.training.job import Job, make_job, names_taken_by
from jaxboost.training.metrics.metric import Metric
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared, bind, prepare
from jaxboost.training.released import as_released, of_released_params, released_identity

HostMargins = Float[np.ndarray, "outputs rows"]
Judge = Callable[[HostMargins, np.ndarray], float]  # of margins and the loss's parameters


class Member(NamedTuple):
    setting: int
    split: int
    seed: int


class Outcome(NamedTuple):
    score: float
    validation_score: float
    n_rounds: int  # in the model that is scored
    rounds_run: int
    seconds: float
    error: str  # why it diverged, or ""
    predictions: np.ndarray | None  # for the test rows


def failure(error: str) -> Outcome:
    return Outcome(np.nan, np.nan, 0, 0, np.nan, error, None)


def _judge(prepared: Prepared, data: Dataset, metric: Metric | None) -> Judge:
    if metric is not None:
        scorer = Scorer("held-out", data, prepared.job.objective, {"score": metric}, prepared.link)
        return lambda margins, params: scorer(margins, params)["score"]
    (loss,) = bind(prepared.job, [data])

    def mean_loss(margins: HostMargins, params: np.ndarray) -> float:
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


class Bench:
    """One split, set up for the settings that share a key."""

    def __init__(
        self, job: Job, held_out: dict[str, Dataset], metric: Metric | None, is_released: bool
    ) -> None:
        self.is_released = is_released
        self.precision = functools.partial(jax.enable_x64, job.dtype == np.float64)
        with self.precision():
            self.prepared = prepare(as_released(job) if is_released else job)
            self.held_out = held_out
            self.judges = {
                name: _judge(self.prepared, own, metric) for name, own in held_out.items()
            }

    def margins(self, model: Model, name: str, n_rounds: int) -> HostMargins:
        data = self.held_out[name]
        return model.margins(data.X, data.base_margin, 0, n_rounds)

    def record(self, model: Model, seconds: float) -> dict[str, Any]:
        """What the results file keeps. Scores are not kept, as the metric may have been edited."""
        used = model.n_rounds if model.best_iteration is None else model.best_iteration + 1
        margins = {name: self.margins(model, name, used) for name in self.held_out}
        counts = {"n_rounds": used, "rounds_run": model.n_rounds, "seconds": seconds}
        return {**margins, **counts, "params": model.contents.params[used]}

    def outcome(self, record: dict[str, Any]) -> Outcome:
        if "error" in record:
            return failure(str(record["error"]))
        margins, params, link = record["test"], record["params"], self.prepared.link
        with np.errstate(all="ignore"):
            scores = {name: judge(record[name], params) for name, judge in self.judges.items()}
        if not np.isfinite(list(scores.values())).all():
            return failure(f"a score is not finite: {scores}")
        extras = self.held_out["test"].extras
        return Outcome(
            scores["test"],
            scores.get("validation", np.nan),
            int(record["n_rounds"]),
            int(record["rounds_run"]),
            float(record["seconds"]),
            "",
            np.asarray(as_prediction(margins)) if link is None else link(margins, extras, params),
        )

    @functools.cached_property
    def _fingerprint(self) -> str:
        held_out = [(own.bins.columns, own.base_margin, len(own)) for own in self.held_out.values()]
        with self.precision():
            identity = (released_identity if self.is_released else identity_of)(self.prepared)
        return fingerprint(identity.digest(), held_out)

    def key(self, params: Params) -> str:
        """Of the results file."""
        digest_params = of_released_params if self.is_released else of_params
        digest = fingerprint(self._fingerprint, digest_params(params, self.prepared.job.dtype))
        return digest if self.is_released else KEY_PREFIX + digest


class Fold:
    """One split's rows, and the benches on them. Each is made when a thread first needs it."""

    def __init__(
        self,
        data: Mapping[int, Dataset],
        split: Split,
        sizes: list[int],
        metric: Metric | None,
        is_released: bool = False,
    ) -> None:
        self._data, self._split, self._sizes, self._metric = data, split, sizes, metric
        self._is_released = is_released
        self._made: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        key = key, jax.default_device.value  # each device has copies of its own
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._made:
                self._made[key] = make()
            return self._made[key]

    def _parts(self, max_bin: int) -> dict[str, Dataset]:
        named = zip(Split._fields, self._split, self._sizes, strict=True)
        return {
            name: self._data[max_bin].subset(rows, size) for name, rows, size in named if len(rows)
        }

    def job(self, setting: Setting) -> tuple[Job, dict[str, Dataset]]:
        """With the held-out sets."""
        held_out = dict(self._once(setting.max_bin, lambda: self._parts(setting.max_bin)))
        train, objective = held_out.pop("train"), setting.objective
        params = dataclasses.replace(setting.params, max_depth=setting.depth_limit)
        watched = held_out["validation"] if params.early_stopping_rounds else None
        taken = names_taken_by([self._metric] if self._metric else [], objective, train)
        return make_job(objective, params, train, watched, [], None, {GROUP, *taken}), held_out

    def bench(self, setting: Setting) -> Bench:
        return self._once(
            setting.setup_key, lambda: Bench(*self.job(setting), self._metric, self._is_released)
        )

    def as_released(self) -> "Fold":
        """The fold as version 0.1.0 set it up, by which the results of that version are found."""

        def make() -> Fold:
            data = {max_bin: released.dataset(table) for max_bin, table in self._data.items()}
            return Fold(data, self._split, self._sizes, self._metric, is_released=True)

        return self._once("released", make)
