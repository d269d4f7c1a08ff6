"""One fit in progress: its arrays on the device, and the rounds that it has finished."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.boosting import inputs
from jaxboost.boosting.chunks import Chunk, Watched, programs
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.inputs import TRAIN
from jaxboost.boosting.metrics import LOSS, Metric
from jaxboost.boosting.monitor import Scores
from jaxboost.boosting.params import Params, settings_of
from jaxboost.boosting.start import Start, find_start
from jaxboost.data.binning import bin_features
from jaxboost.data.dataset import Dataset
from jaxboost.model.link import apply_link
from jaxboost.model.model import Model
from jaxboost.model.storage import Contents, History
from jaxboost.objectives.objective import Objective
from jaxboost.trees.forest import Forest, concatenate, empty_forest, pack


class Batch(NamedTuple):
    """Some finished rounds."""

    forest: Forest
    scores: list[Scores]
    memory: Float[np.ndarray, "outputs fields"]  # after the last of them


class Fit:
    """Everything here must run inside `jax.enable_x64` if `dtype` is float64."""

    def __init__(
        self,
        objective: Objective,
        params: Params,
        data: Dataset,
        eval_sets: Mapping[str, Dataset],
        metrics: Mapping[str, Metric],
        init_model: Model | None,
        dtype: np.dtype,
    ) -> None:
        self.data, self.eval_sets, self.metrics, self.init_model = (
            data,
            eval_sets,
            metrics,
            init_model,
        )
        sets = [data, *eval_sets.values()]
        rows = [inputs.host_rows(own, sets, objective, params, dtype) for own in sets]
        self.method = inputs.method_for(objective, params, rows[0])
        self.link = inputs.link_of(objective, rows[0])
        self.traced_link = self.link and self.link.trace(objective.n_outputs, dtype)
        self.keywords = {
            name: _metric_inputs(name, own, objective, metrics) for name, own in eval_sets.items()
        }
        self.settings, self.rows, *watched_rows = jax.device_put(
            (settings_of(params, dtype), *rows)
        )
        self.start: Start = find_start(
            self.method, self.rows, data, params.base_score, init_model, objective.n_outputs
        )
        self.memory_key = f"{params.update} {self.method.loss.digest}"

        self.watched = tuple(
            Watched(data.bins if own.X is data.X else bin_features(own.X, data.cuts), own_rows)
            for own, own_rows in zip(sets[1:], watched_rows, strict=True)
        )
        state = programs(self.method).init(self.method, self.rows, self.start.margins(data))
        if init_model is not None:
            state = state._replace(round=jax.device_put(np.int32(init_model.n_rounds)))
            if init_model.contents.memory_key == self.memory_key:
                state = state._replace(memory=jax.numpy.array(init_model.contents.memory))
        self.first_memory = np.array(state.memory)
        self.carried = (state, tuple(self.start.margins(own) for own in sets[1:]))

    def run(self, n_rounds: int) -> Batch:
        """Run at least one round, and at most `n_rounds`."""
        arguments = (self.settings, self.data.bins, self.rows, self.watched, np.int32(n_rounds))
        self.carried, chunk = programs(self.method).run_chunk(
            self.method, bool(self.metrics), self.carried, *arguments
        )
        done = int(chunk.n_rounds)
        chunk = Chunk(
            chunk.n_rounds, *jax.tree.map(lambda record: np.asarray(record)[:done], chunk[1:])
        )
        made, state = chunk.rounds, self.carried[0]
        if not np.isfinite(made.loss[-1]):
            raise explain_failure(
                self.method,
                self.rows,
                state.margins,
                f"round {int(state.round) - 1}",
                np.any(made.values[-1]),
            )
        for index, name in enumerate(self.eval_sets):
            if not np.isfinite(chunk.watched_losses[index][-1]):
                when = f"eval_set {name!r} after round {int(state.round) - 1}"
                raise explain_failure(
                    self.method, self.watched[index].rows, self.carried[1][index], when, False
                )
        trees, values = jax.tree.map(
            lambda record: record.reshape(-1, *record.shape[2:]), (made.trees, made.values)
        )
        return Batch(
            pack(trees, values, self.data.cuts), self._scores(chunk), np.array(made.memory[-1])
        )

    def _scores(self, chunk: Chunk) -> list[Scores]:
        scores: list[Scores] = [{TRAIN: {LOSS: loss}} for loss in chunk.rounds.loss.tolist()]
        for index, name in enumerate(self.eval_sets):
            for offset, loss in enumerate(chunk.watched_losses[index].tolist()):
                others = (
                    self._metric_scores(name, np.asarray(chunk.watched_margins[index][offset]))
                    if self.metrics
                    else {}
                )
                scores[offset][name] = {LOSS: loss, **others}
        return scores

    def _metric_scores(
        self, name: str, margins: Float[np.ndarray, "outputs rows"]
    ) -> dict[str, float]:
        kept, y, keywords = self.keywords[name]
        margins = margins[:, kept]
        shown = dict.fromkeys(
            ("margin", "prediction"), margins[0] if len(margins) == 1 else margins.T
        )
        if (
            self.link
            and self.traced_link
            and any(metric.on == "prediction" for metric in self.metrics.values())
        ):
            shown["prediction"] = apply_link(self.link, self.traced_link, margins, keywords)
        return {
            key: metric.score(shown[metric.on], y, keywords) for key, metric in self.metrics.items()
        }

    def model(self, batches: list[Batch], best_iteration: int | None, stop_reason: str) -> Model:
        earlier = self.init_model
        forests = ([earlier.forest] if earlier else []) + [batch.forest for batch in batches]
        names = {TRAIN: [LOSS], **{name: [LOSS, *self.metrics] for name in self.eval_sets}}
        scores = [own for batch in batches for own in batch.scores]
        history = {
            name: {key: np.array([own[name][key] for own in scores]) for key in keys}
            for name, keys in names.items()
        }
        contents = Contents(
            forest=concatenate(forests)
            if forests
            else empty_forest(self.data.cuts.values.dtype, self.start.intercept.dtype),
            intercept=self.start.intercept,
            link=self.link,
            history=_joined(earlier.history, earlier.n_rounds, history, len(scores))
            if earlier
            else history,
            memory=batches[-1].memory if batches else self.first_memory,
            memory_key=self.memory_key,
            n_features=self.data.X.shape[1],
            feature_names=self.data.feature_names,
            missing=self.data.missing,
            needs_base_margin=self.data.base_margin is not None,
            best_iteration=best_iteration,
            stop_reason=stop_reason,
        )
        return Model(contents, self.traced_link)


def _metric_inputs(
    name: str, data: Dataset, objective: Objective, metrics: Mapping[str, Metric]
) -> tuple[Any, np.ndarray, dict[str, Any]]:
    """Which rows count, their labels, and the keywords on offer."""
    weight = data.sample_weight
    kept = slice(len(data)) if weight is None else np.flatnonzero(weight)
    keywords = {
        **(objective.hyper or {}),
        **{key: column[kept] for key, column in data.extras.items()},
    }
    for key, metric in metrics.items():
        if weight is not None and not metric.names_taken(["sample_weight"]):
            raise ValueError(
                f"eval_set {name!r} is weighted, so the metric {key!r} must take sample_weight"
            )
    return (
        kept,
        data.y[kept],
        {"sample_weight": None if weight is None else weight[kept], **keywords},
    )


def _joined(first: History, n_first: int, second: History, n_second: int) -> History:
    """One history after another, with NaN for the rounds in which a score was not kept."""
    joined: History = {}
    for name, metric in [
        (name, metric)
        for history in (first, second)
        for name in history
        for metric in history[name]
    ]:
        parts = [
            history.get(name, {}).get(metric, np.full(n, np.nan))
            for history, n in ((first, n_first), (second, n_second))
        ]
        joined.setdefault(name, {})[metric] = np.concatenate(parts)
    return joined
