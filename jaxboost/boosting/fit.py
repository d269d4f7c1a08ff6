"""One fit in progress: its arrays on the device, and the rounds that it has finished."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxboost.boosting import inputs, start
from jaxboost.boosting.chunks import Records, Schedule, Watched, run_chunk
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.evaluation import Scorer
from jaxboost.boosting.inputs import TRAIN, UPDATE
from jaxboost.boosting.loss_params import OptimiserState, params_rule
from jaxboost.boosting.metrics import LOSS, Metric
from jaxboost.boosting.monitor import Scores
from jaxboost.boosting.origin import margins_of, origin
from jaxboost.boosting.params import Params, settings_of
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.step import Method, State
from jaxboost.data.binning import bin_features
from jaxboost.data.bins import Bins
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import History, extended
from jaxboost.model.link import FrozenLink
from jaxboost.model.model import Model
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.screening import screen
from jaxboost.trees.forest import Forest, pack


class Batch(NamedTuple):
    """Some finished rounds."""

    forest: Forest
    history: History
    params: Float[np.ndarray, "rounds params"]
    memory: tuple[np.ndarray, ...]  # after the last of them

    def scores(self) -> list[Scores]:
        sets = {name: own for name, own in self.history.items() if name != UPDATE}
        return [
            {name: {key: float(own[key][i]) for key in own} for name, own in sets.items()}
            for i in range(len(self.params))
        ]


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
        sets = [data, *eval_sets.values()]
        losses, rows = _bind(objective, sets, params.scale_pos_weight, dtype)
        rule, optimiser_state = params_rule(objective, data, rows[0])
        method = inputs.method_for(objective, params, losses[0], rule, dtype)
        self.settings, self.rows, *watched_rows = jax.device_put(
            (settings_of(params, dtype), *rows)
        )
        self.data, self.first = data, origin(objective, params, method, data, self.rows, init_model)

        link = self.first.link
        self.link = link and FrozenLink(link, objective.params, objective.n_outputs, dtype)
        self.scorers = {
            name: Scorer(name, own, objective, metrics, self.link)
            for name, own in eval_sets.items()
        }
        watched_bins = [_bins_like(data, own) for own in eval_sets.values()]
        self.watched = tuple(map(Watched, watched_bins, watched_rows))

        earlier = Model(self.first)
        margins, *watched_margins = (margins_of(earlier, own) for own in sets)
        state = self._first_state(method, margins, optimiser_state)
        method = dataclasses.replace(method, update=method.update.specialised(self.first.memory[0]))
        self.schedule = Schedule(method, tuple(losses[1:]), bool(metrics))
        self.carried = (state, tuple(watched_margins))

    def _first_state(
        self, method: Method, margins: Margins, optimiser_state: OptimiserState
    ) -> State:
        # The chunks consume their state, so it is made of copies.
        params = jax.device_put(self.first.params[-1].copy())
        if not self.first.memory:
            memory = start.first_memory(method.update, method.problem(self.rows, params), margins)
            self.first = self.first._replace(memory=(memory, *optimiser_state))
        carried = jax.device_put(tuple(map(np.array, self.first.memory)))
        return State(jax.device_put(np.int32(self.first.n_rounds)), margins, params, carried)

    def run(self, n_rounds: int) -> Batch:
        """Run at least one round, and at most `n_rounds`."""
        arguments = (self.settings, self.data.bins, self.rows, self.watched, np.int32(n_rounds))
        done, self.carried, records = run_compiled(
            run_chunk,
            self.schedule,
            self.carried,
            *arguments,
            size=self.carried[0].margins.size,
            donates=True,
        )
        done = int(done)
        records = jax.tree.map(lambda record: np.asarray(record)[:done], records)
        self._raise_unless_finite(records)
        made = records.made
        trees, covers = jax.tree.map(
            lambda own: own.reshape(-1, *own.shape[2:]), (made.trees, made.covers)
        )
        forest = pack(
            trees, made.values.reshape(len(covers), -1, covers.shape[1]), covers, self.data.cuts
        )
        return Batch(
            forest,
            self._history(records),
            np.array(made.params),
            tuple(map(np.array, self.carried[0].memory)),
        )

    def _raise_unless_finite(self, records: Records) -> None:
        (state, watched_margins), method = self.carried, self.schedule.method
        if not np.isfinite(records.made.loss[-1]):
            problem, has_stepped = (
                method.problem(self.rows, state.params),
                bool(np.any(records.made.values[-1])),
            )
            raise explain_failure(
                problem, state.margins, f"round {int(state.round) - 1}", has_stepped
            )
        for index, name in enumerate(self.scorers):
            if not np.isfinite(records.watched_losses[index][-1]):
                problem = Problem(
                    self.schedule.watched_losses[index],
                    method.kernels,
                    self.watched[index].rows,
                    state.params,
                )
                raise explain_failure(
                    problem,
                    watched_margins[index],
                    f"eval_set {name!r} after round {int(state.round) - 1}",
                    False,
                )

    def _history(self, records: Records) -> History:
        made = records.made
        notes = {
            key: np.array(own[:, 0] if own.shape[1:] == (1,) else own, float)
            for key, own in made.notes.items()
        }
        history = {UPDATE: notes, TRAIN: {LOSS: np.array(made.loss, float)}}
        for index, (name, scorer) in enumerate(self.scorers.items()):
            rounds = (
                zip(records.watched_margins[index], made.params, strict=True)
                if scorer.metrics
                else ()
            )
            scores = [scorer(np.asarray(margins), np.asarray(params)) for margins, params in rounds]
            history[name] = {LOSS: np.array(records.watched_losses[index], float)}
            history[name] |= {key: np.array([own[key] for own in scores]) for key in scorer.metrics}
        return history

    def model(self, batches: list[Batch], best_iteration: int | None, stop_reason: str) -> Model:
        contents = extended(self.first, [batch[:3] for batch in batches])
        memory = batches[-1].memory if batches else contents.memory
        return Model(
            contents._replace(
                memory=memory, best_iteration=best_iteration, stop_reason=stop_reason
            ),
            self.link,
        )


def _bind(
    objective: Objective, sets: list[Dataset], scale_pos_weight: float, dtype: np.dtype
) -> tuple[list[FrozenLoss], list[Rows]]:
    """The loss and rows of each set. A loss for single rows is the same for all."""
    losses: list[FrozenLoss] = []
    all_rows = []
    for data in sets:
        rows = bound.make_rows(
            objective, data, inputs.loss_weights(data, scale_pos_weight), sets, dtype
        )
        losses.append(
            losses[0] if losses and rows.groups is None else bound.freeze(objective, rows)
        )
        screen(objective, losses[-1], data, rows)
        all_rows.append(rows)
    return losses, all_rows


def _bins_like(training: Dataset, data: Dataset) -> Bins:
    return (
        training.bins
        if data.X is training.X
        else bin_features(data.X, training.cuts, for_growth=False)
    )
