"""One fit in progress: its arrays on the device, and the rounds that it has finished."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxboost.boosting import inputs, start
from jaxboost.boosting.chunks import Records, Schedule, Watched, run_chunk
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.diagnosis import explain_failure
from jaxboost.boosting.evaluation import Scorer
from jaxboost.boosting.inputs import TRAIN, UPDATE
from jaxboost.boosting.loss_params import params_rule
from jaxboost.boosting.metrics import LOSS, Metric
from jaxboost.boosting.monitor import Scores
from jaxboost.boosting.params import Params, settings_of
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.step import Method, State
from jaxboost.data.binning import bin_features
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import Contents, History, extended
from jaxboost.model.link import FrozenLink, link_of
from jaxboost.model.model import Model
from jaxboost.objectives import bound
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.screening import screen
from jaxboost.trees.forest import Forest, empty_forest, pack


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
        rows = [
            bound.make_rows(
                objective, own, inputs.loss_weights(own, params.scale_pos_weight), sets, dtype
            )
            for own in sets
        ]
        loss = bound.freeze(objective, rows[0])
        losses = [loss] + [
            loss if own.groups is None else bound.freeze(objective, own) for own in rows[1:]
        ]
        for own in zip(losses, sets, rows, strict=True):
            screen(objective, *own)
        rule, optimiser_state = params_rule(objective, data, rows[0])
        method = inputs.method_for(objective, params, loss, rule, dtype)
        link = link_of(objective, rows[0])
        self.link = link and FrozenLink(link, objective.params, objective.n_outputs, dtype)
        self.scorers = {
            name: Scorer(name, own, objective, metrics, self.link)
            for name, own in eval_sets.items()
        }
        self.data, self.init_model = data, init_model
        self.settings, self.rows, *watched_rows = jax.device_put(
            (settings_of(params, dtype), *rows)
        )
        self.watched = tuple(
            Watched(
                data.bins if own.X is data.X else bin_features(own.X, data.cuts, for_growth=False),
                own_rows,
            )
            for own, own_rows in zip(sets[1:], watched_rows, strict=True)
        )

        self.first = self._first_contents(objective, params, method)
        margins = [self._first_margins(own) for own in sets]
        first_params = self.first.params[-1]
        if not self.first.memory:
            memory = start.first_memory(
                method.update, method.problem(self.rows, jax.device_put(first_params)), margins[0]
            )
            self.first = self.first._replace(memory=(memory, *optimiser_state))
        method = dataclasses.replace(method, update=method.update.specialised(self.first.memory[0]))
        self.schedule = Schedule(method, tuple(losses[1:]), bool(metrics))
        # The chunks consume their state, so it must not share memory with the model.
        owned = jax.tree.map(
            np.array, (np.int32(self.first.n_rounds), first_params, self.first.memory)
        )
        first_round, first_params, carried_memory = jax.device_put(owned)
        self.carried = (
            State(first_round, margins[0], first_params, carried_memory),
            tuple(margins[1:]),
        )

    def _first_contents(self, objective: Objective, params: Params, method: Method) -> Contents:
        """The model before this fit's first round, with a memory only if that can be reused."""
        data, dtype = self.data, self.rows.dtype
        first_params = bound.first_params(objective, dtype)
        frozen = [
            *method.loss.units,
            *([method.params_rule.function] if method.params_rule else []),
        ]
        memory_key = " ".join([params.update, *(own.digest for own in frozen)])
        width = objective.n_outputs if method.shares_trees else 1
        if self.init_model is None:
            problem = method.problem(self.rows, jax.device_put(first_params))
            intercept = start.choose_intercept(
                problem, data, objective.n_outputs, params.base_score
            )
            forest, history, past_params, memory = (
                empty_forest(data.cuts.values.dtype, dtype, width),
                History(),
                first_params[None],
                tuple[np.ndarray, ...](),
            )
        else:
            known = self.init_model.contents
            _check_continuation(known, objective.n_outputs, width, len(first_params), params)
            intercept, history, past_params = (
                known.intercept.astype(dtype),
                known.history,
                known.params.astype(dtype),
            )
            forest = known.forest._replace(value=known.forest.value.astype(dtype))
            memory = known.memory if known.memory_key == memory_key else ()
        return Contents(
            forest=forest,
            intercept=intercept,
            link=self.link.link if self.link else None,
            params=past_params,
            params_template=objective.params,
            history=history,
            memory=memory,
            memory_key=memory_key,
            n_features=data.X.shape[1],
            feature_names=data.feature_names,
            missing=data.missing,
            needs_base_margin=data.base_margin is not None,
            best_iteration=None,
            stop_reason="completed",
        )

    def _first_margins(self, data: Dataset) -> Margins:
        margins = start.constant_margins(self.first.intercept, data)
        if self.init_model is not None:
            earlier = Model(
                self.first._replace(needs_base_margin=self.init_model.contents.needs_base_margin)
            )
            margins[:, : len(data)] = earlier.margins(data.X, data.base_margin, 0, earlier.n_rounds)
        return jnp.array(margins)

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


def _check_continuation(
    known: Contents, n_outputs: int, width: int, n_params: int, params: Params
) -> None:
    if params.base_score is not None:
        raise ValueError("base_score has no effect with init_model, which has its own intercept")
    if len(known.intercept) != n_outputs:
        raise ValueError(
            f"init_model has {len(known.intercept)} outputs, and the objective {n_outputs}"
        )
    if known.forest.value.shape[1] != width:
        raise ValueError("init_model was trained with another multi_strategy")
    if known.params.shape[1] != n_params:
        raise ValueError(
            f"init_model has {known.params.shape[1]} loss parameters, and the objective {n_params}"
        )
