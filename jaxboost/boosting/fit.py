"""One fit in progress: its state on the device, and the rounds that it has finished."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from jaxboost.boosting import stalls
from jaxboost.boosting.chunks import MAX_ROUNDS, Carried, Order, Records
from jaxboost.boosting.diagnosis import (
    NEAR_EDGE,
    OUTSIDE_DOMAIN,
    explain_failure,
    refuse_bad_labels,
)
from jaxboost.boosting.features import size_of
from jaxboost.boosting.first_score import first_score
from jaxboost.boosting.inputs import TRAIN, UPDATE
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.monitor import Callback, EarlyStopping, Progress, Scores, should_stop
from jaxboost.boosting.origin import addition
from jaxboost.boosting.params import Params, settings_of
from jaxboost.boosting.probe import Probe
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.setup import Setup
from jaxboost.boosting.start import constant_margins
from jaxboost.boosting.traits import is_near_edge
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.model.contents import Addition, Contents, History, extended
from jaxboost.model.model import Model

_SECONDS_PER_CHUNK = 0.3  # Ctrl-C and the progress bar wait for the end of a chunk
_FIRST_CHUNK_WORK = 3e8  # rows x features x outputs x levels; about that long on a CPU
_UNTIMED_ROUNDS = 16


class _Batch(NamedTuple):
    rounds: Addition
    memory: tuple[np.ndarray, ...]  # after the last of them


class Fit:
    """`params` may differ from the setup's in `Settings`, rounds and patience."""

    def __init__(self, setup: Setup, params: Params, callbacks: Sequence[Callback] = ()) -> None:
        job = setup.job
        self.setup, self.params, self.callbacks = setup, params, callbacks
        self.carried, self._first = setup.devices.placed(setup.first_state()), setup.first
        self.n_rounds, self.stop_reason = 0, "completed"
        self.stopping: EarlyStopping | None = None
        if params.early_stopping_rounds is not None:
            maximize = job.watched != LOSS and bool(job.metrics[job.watched].maximize)
            self.stopping = EarlyStopping(maximize, params.early_stopping_rounds)
            if setup.first.n_rounds:
                self.stopping.begin_after(setup.first.n_rounds - 1, first_score(setup))
        self.cautions: list[str] = []  # what the user is to be warned of
        self._left_domain: set[str] = set()  # the evaluation sets that have such a warning
        self._batches: list[_Batch] = []
        n_trees = len(setup.first.intercept) * params.num_parallel_tree
        work = size_of(setup.features) * n_trees * params.max_depth
        self._affordable = _FIRST_CHUNK_WORK / work if setup.devices.is_timed else _UNTIMED_ROUNDS

    @property
    def is_over(self) -> bool:
        return self.n_rounds >= self.params.n_estimators or self.stop_reason != "completed"

    def order(self) -> Order:
        """The next chunk. It runs no round that early stopping or a callback could prevent."""
        most = 1 if self.callbacks else min(max(int(self._affordable), 1), MAX_ROUNDS)
        count = 0 if self.is_over else min(most, self.params.n_estimators - self.n_rounds)
        first = self.setup.first.n_rounds + self.n_rounds
        dtype, stopping = self.dtype, self.stopping
        settings = settings_of(self.params, dtype, range(first, first + count), MAX_ROUNDS)
        patience = min(stopping.patience, 2**31 - 1) if stopping else count
        left = min(stopping.rounds_left, count) if stopping else count
        # A chunk must take a metric that it cannot see never to improve.
        is_seen = self.setup.job.watched == self.setup.program.stops_on
        best = stopping.best_score if stopping and is_seen else -np.inf
        return Order._make(
            (settings, *np.array([count, left, patience], np.int32), dtype.type(best))
        )

    @property
    def dtype(self) -> np.dtype:
        return self.setup.job.dtype

    def advance(self) -> None:
        """Run at least one round."""
        devices, began, before = self.setup.devices, time.perf_counter(), self.n_rounds
        self.absorb(*devices.run(self.carried, self.order()))
        if devices.is_timed:
            seconds = time.perf_counter() - began
            self._affordable = _SECONDS_PER_CHUNK * (self.n_rounds - before) / seconds

    def absorb(self, done: Int32[Array, ""], carried: Carried, records: Records) -> None:
        """Take in what a chunk made."""
        self.carried, count = carried, int(done)
        records = jax.tree.map(lambda record: np.asarray(record)[:count], records)
        self._raise_unless_finite(records)
        self._note_rows_outside(records)
        history, first = self._history(records), self.setup.first
        is_exact = self.setup.program.method.is_exact
        rounds = addition(
            records.made, history, first, self.setup.job.data.cuts, is_exact, self.n_rounds
        )
        self._batches.append(_Batch(rounds, tuple(map(np.array, carried[0].memory))))
        self._count(count, history)
        progress = self.setup.first.n_rounds + self.n_rounds - 1
        if self.callbacks and should_stop(self.callbacks, Progress(progress, self.latest_scores())):
            self.stop_reason = "callback"
        elif self.is_over:
            self._check_for_stall()
            self._note_rows_near_edge()

    def _count(self, n_rounds: int, history: History) -> None:
        """The history ends in so many new rounds."""
        first, self.n_rounds = self.setup.first.n_rounds + self.n_rounds, self.n_rounds + n_rounds
        if self.stopping and n_rounds:
            scores = history[list(self.setup.scorers)[-1]][self.setup.job.watched]
            self.stopping.observe(first, scores[-n_rounds:])
            self.stop_reason = self.stop_reason if self.stopping.rounds_left else "early_stopping"

    def snapshot(self) -> Contents:
        """The model so far, with the whole state as its memory."""
        state = jax.tree.leaves(self.setup.devices.fetched(self.carried))
        return self.model().contents._replace(memory=tuple(state))

    def resume(self, saved: Contents) -> None:
        """Go on from a snapshot of the same fit."""
        state = jax.tree.unflatten(jax.tree.structure(self.carried), saved.memory)
        # A file from before the update's memory had its last fields takes those from the start.
        memory, *optimiser_state = state[0].memory
        memory = np.hstack([memory, self._first.memory[0][:, memory.shape[1] :]])
        state = (state[0]._replace(memory=(memory, *optimiser_state)), state[1])
        self.carried, self.stop_reason = self.setup.devices.placed(state), saved.stop_reason
        learnt = {name: getattr(saved, name) for name in Addition._fields}
        self._first = self._first._replace(**learnt, memory=state[0].memory)
        self._count(saved.n_rounds - self.setup.first.n_rounds, saved.history)

    def latest_scores(self) -> Scores:
        history = self._batches[-1].rounds.history
        sets = {name: own for name, own in history.items() if name != UPDATE}
        return {name: {key: float(own[key][-1]) for key in own} for name, own in sets.items()}

    def _raise_unless_finite(self, records: Records) -> None:
        if np.isfinite(records.made.loss[-1]):
            return
        state, _ = self.setup.devices.fetched(self.carried)
        when, has_stepped = f"round {int(state.round) - 1}", np.any(records.made.values[-1])
        problem = self.setup.program.method.problem(self.setup.rows, state.params)
        if int(state.round) == 1:
            # A base_score can lie outside the domain, and then the step is not to blame.
            first_margins = constant_margins(self.setup.first.intercept, self.setup.job.data)
            if not Probe(problem, first_margins, keeps_rows=False).moved(0).is_finite:
                raise explain_failure(problem, first_margins, when, False)
        raise explain_failure(problem, state.position.margins, when, bool(has_stepped))

    def _note_rows_outside(self, records: Records) -> None:
        """Keep a warning for each evaluation set in which rows have left the loss's domain."""
        setup = self.setup
        for index, name in enumerate(setup.scorers):
            counts = np.asarray(records.n_outside[index])
            if name in self._left_domain or not counts.any():
                continue
            first_round = setup.first.n_rounds + self.n_rounds + int(np.argmax(counts > 0))
            when = f"eval_set {name!r} after round {first_round}"
            if first_round == setup.first.n_rounds:
                state, positions = setup.devices.fetched(self.carried)
                loss, rows = setup.program.watched_losses[index], setup.watched[index].rows
                problem = Problem(loss, setup.program.method.kernels, rows, state.params)
                margins = np.asarray(positions[index].margins)
                refuse_bad_labels(problem, margins, setup.first.intercept, when)
            self._left_domain.add(name)
            self.cautions.append(f"in {when}, {OUTSIDE_DOMAIN}")

    def _note_rows_near_edge(self) -> None:
        """Keep a warning for new rows, unless held-out ones have given one already."""
        setup, method = self.setup, self.setup.program.method
        if self._left_domain or not isinstance(method.update, TrustRegion):
            return
        if method.update.has_edge:
            state, _ = setup.devices.fetched(self.carried)
            problem = method.problem(setup.rows, state.params)
            first_margins = constant_margins(setup.first.intercept, setup.job.data)
            if is_near_edge(problem, first_margins, np.asarray(state.position.margins)):
                self.cautions.append(NEAR_EDGE)

    def _check_for_stall(self) -> None:
        """Mark a fit that has ended no better than it began; under "auto", that can be an error."""
        setup, contents = self.setup, self.model().contents
        if setup.first.n_rounds or not stalls.may_have_stalled(contents):
            return
        state, _ = setup.devices.fetched(self.carried)
        ending = stalls.Ending(
            problem=setup.program.method.problem(setup.rows, state.params),
            params=self.params,
            contents=contents,
            first_margins=constant_margins(contents.intercept, setup.job.data),
            last_margins=np.asarray(state.position.margins),
            could_split=bool((setup.job.data.cuts.n_bins > 1).any()),
        )
        with np.errstate(all="ignore"):
            reason = stalls.why_stalled(ending)
        if reason is not None:
            self.stop_reason = "stalled"
            self.cautions.append(f"the fit has stalled, and the model is a constant: {reason}")

    def _history(self, records: Records) -> History:
        made = records.made
        notes = {
            key: np.array(own[:, 0] if own.shape[1:] == (1,) else own, float)
            for key, own in made.notes.items()
        }
        history = {UPDATE: notes, TRAIN: {LOSS: np.array(made.loss, float)}}
        for index, (name, scorer) in enumerate(self.setup.scorers.items()):
            own = {key: np.array(curve, float) for key, curve in records.scores[index].items()}
            if any(np.isnan(curve).any() for curve in own.values()):
                # If the input was at fault, the same metric in NumPy says how.
                with np.errstate(all="ignore"):
                    scorer(
                        np.asarray(self.carried[1][index].margins), np.asarray(made.params[-1]), own
                    )
            others = [key for key in scorer.metrics if key not in own]
            kept: Any = records.watched_margins[index] if others else ()
            scores = [scorer(*round_, others) for round_ in zip(kept, made.params, strict=False)]
            own |= {key: np.array([found[key] for found in scores]) for key in others}
            history[name] = {key: own[key] for key in (LOSS, *scorer.metrics)}
        return history

    def model(self) -> Model:
        contents = extended(self._first, [batch.rounds for batch in self._batches])
        contents = contents._replace(
            memory=self._batches[-1].memory if self._batches else contents.memory,
            best_iteration=self.stopping.best_round if self.stopping else None,
            stop_reason=self.stop_reason,
        )
        return Model(contents, self.setup.link)
