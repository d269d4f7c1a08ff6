"""One fit in progress: its state on the device, and the rounds that it has finished."""

import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from jaxboost.model.contents import Addition, Contents, History, extended
from jaxboost.model.model import Model
from jaxboost.training import inspection, memory
from jaxboost.training.chunks import MAX_ROUNDS, Carry, Chunk, ChunkRequest, Record
from jaxboost.training.evaluation import held_out_loss
from jaxboost.training.features import size_of
from jaxboost.training.inputs import TRAIN, UPDATE
from jaxboost.training.metrics.metric import LOSS
from jaxboost.training.monitor import Callback, EarlyStopping, Progress, Scores, should_stop
from jaxboost.training.origin import addition, margins_of
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared
from jaxboost.training.schedules import hyperparams_of

_SECONDS_PER_CHUNK = 0.3  # Ctrl-C and the progress bar wait for the end of a chunk
_FIRST_CHUNK_WORK = 3e8  # rows x features x outputs x levels; about that long on a CPU
_UNTIMED_ROUNDS = 16


class Fit:
    """Runs chunks of rounds, and keeps their trees and scores.

    `params` may differ from the prepared job's in its `Hyperparams`, rounds and patience.
    """

    def __init__(
        self, prepared: Prepared, params: Params, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.prepared = prepared
        self.params = params
        self.callbacks = callbacks
        self.carry = prepared.devices.placed(prepared.first_carry())
        self.n_rounds = 0  # without those of `init_model`
        self.stop_reason = "completed"
        self.stopping = _early_stopping(prepared, params)
        self.cautions: list[str] = []  # what the user is to be warned of

        self._contents = prepared.first
        self._additions: list[Addition] = []  # the rounds that are not yet in the contents
        self._latest_scores: Scores = {}
        self._left_domain: set[str] = set()  # the evaluation sets that have such a warning
        self._affordable_rounds: float = _UNTIMED_ROUNDS
        if prepared.devices.is_timed:
            n_trees = len(prepared.first.intercept) * params.num_parallel_tree
            work = size_of(prepared.task.features) * n_trees * params.max_depth
            self._affordable_rounds = _FIRST_CHUNK_WORK / work

    @property
    def is_over(self) -> bool:
        return self.n_rounds >= self.params.n_estimators or self.stop_reason != "completed"

    @property
    def next_round(self) -> int:
        """The number of the next round, counting those of `init_model`."""
        return self.prepared.first.n_rounds + self.n_rounds

    def advance(self) -> None:
        """Run at least one round."""
        devices = self.prepared.devices
        began = time.perf_counter()
        n_before = self.n_rounds
        self.append_rounds(devices.run(self.carry, self.request()))
        if devices.is_timed:
            seconds = time.perf_counter() - began
            self._affordable_rounds = _SECONDS_PER_CHUNK * (self.n_rounds - n_before) / seconds

    def request(self) -> ChunkRequest:
        """Ask for a chunk, with no round that early stopping or a callback could prevent."""
        job, stopping = self.prepared.job, self.stopping
        n_rounds = 1 if self.callbacks else min(max(int(self._affordable_rounds), 1), MAX_ROUNDS)
        n_rounds = 0 if self.is_over else min(n_rounds, self.params.n_estimators - self.n_rounds)
        rounds = range(self.next_round, self.next_round + n_rounds)
        # A chunk must take a metric that it cannot see never to improve.
        is_seen = job.watched == self.prepared.scoring.stops_on
        numbers: PyTree = {
            "n_rounds": np.int32(n_rounds),
            "rounds_left": np.int32(min(stopping.rounds_left, n_rounds) if stopping else n_rounds),
            "patience": np.int32(min(stopping.patience, 2**31 - 1) if stopping else n_rounds),
            "best_score": job.dtype.type(stopping.best_score if stopping and is_seen else -np.inf),
        }
        return ChunkRequest(hyperparams_of(self.params, job.dtype, rounds, MAX_ROUNDS), **numbers)

    def append_rounds(self, chunk: Chunk) -> None:
        """Take in what a chunk made."""
        prepared = self.prepared
        self.carry = chunk.carry
        n_new = int(chunk.n_rounds)
        records = jax.tree.map(lambda stacked: np.asarray(stacked)[:n_new], chunk.records)
        if not np.isfinite(records.added.loss[-1]):
            has_stepped = bool(np.any(records.added.values[-1]))
            raise inspection.explain_last_round(prepared, self._fetched(), has_stepped)
        self._note_rows_outside(records)

        history = self._history(records)
        cuts, is_exact = prepared.job.data.cuts, prepared.layout.is_exact
        rounds = addition(records.added, history, prepared.first, cuts, is_exact, self.n_rounds)
        state = chunk.carry.state
        kept = memory.flattened(memory.Memory(prepared.traits, state.update, state.optimiser))
        self._additions.append(rounds)
        self._contents = self._contents._replace(memory=kept)
        self._count_rounds(n_new, history)
        self._latest_scores = {
            name: {metric: float(curve[-1]) for metric, curve in curves.items()}
            for name, curves in history.items()
            if name != UPDATE
        }

        progress = Progress(self.next_round - 1, self._latest_scores)
        if self.callbacks and should_stop(self.callbacks, progress):
            self.stop_reason = "callback"
            inspection.refuse_unrepeatable(prepared, self.model(), self._fetched)
        elif self.is_over:
            self._inspect_result()

    def latest_scores(self) -> Scores:
        return self._latest_scores

    def model(self) -> Model:
        """Make a model of the rounds so far."""
        self._contents = extended(self._contents, self._additions)
        self._additions = []
        best_round = self.stopping.best_round if self.stopping else None
        contents = self._contents._replace(best_iteration=best_round, stop_reason=self.stop_reason)
        return Model(contents, self.prepared.link)

    def snapshot(self) -> Contents:
        """Give the model so far, with the whole state as its memory."""
        return self.model().contents._replace(memory=tuple(jax.tree.leaves(self._fetched())))

    def resume(self, saved: Contents) -> None:
        """Go on from a snapshot of the same fit."""
        carry: Carry = jax.tree.unflatten(jax.tree.structure(self.carry), saved.memory)
        self.carry = self.prepared.devices.placed(carry)
        self.stop_reason = saved.stop_reason
        kept = memory.Memory(self.prepared.traits, carry.state.update, carry.state.optimiser)
        learnt = {name: getattr(saved, name) for name in Addition._fields}
        self._contents = self._contents._replace(**learnt, memory=memory.flattened(kept))
        self._count_rounds(saved.n_rounds - self.prepared.first.n_rounds, saved.history)

    def _fetched(self) -> Carry:
        return self.prepared.devices.fetched(self.carry)

    def _count_rounds(self, n_new: int, history: History) -> None:
        """Count new rounds, whose scores end the history, and see whether to stop early."""
        if self.stopping and n_new:
            last_set = list(self.prepared.scorers)[-1]
            scores = history[last_set][self.prepared.job.watched]
            self.stopping.observe(self.next_round, scores[-n_new:])
            if not self.stopping.rounds_left:
                self.stop_reason = "early_stopping"
        self.n_rounds += n_new

    def _note_rows_outside(self, records: Record) -> None:
        """Keep a warning for each evaluation set in which rows have left the loss's domain."""
        for index, name in enumerate(self.prepared.scorers):
            has_left = np.asarray(records.n_outside[index]) > 0
            if name in self._left_domain or not has_left.any():
                continue
            round_ = self.next_round + int(np.argmax(has_left))
            self.cautions.append(
                inspection.rows_outside(self.prepared, self._fetched(), index, round_)
            )
            self._left_domain.add(name)

    def _inspect_result(self) -> None:
        """Look for anything that would make the finished model quietly useless."""
        prepared, model = self.prepared, self.model()
        inspection.refuse_unrepeatable(prepared, model, self._fetched)
        stall = inspection.stall(prepared, self.params, model.contents, self._fetched)
        if stall is not None:
            self.stop_reason = "stalled"
            self.cautions.append(stall)
        # Held-out rows may have given this warning already.
        if not self._left_domain and (edge := inspection.nearness_to_edge(prepared, self._fetched)):
            self.cautions.append(edge)

    def _history(self, records: Record) -> History:
        added = records.added
        info = {
            key: np.array(curve[:, 0] if curve.shape[1:] == (1,) else curve, float)
            for key, curve in added.info.items()
        }
        history = {UPDATE: info, TRAIN: {LOSS: np.array(added.loss, float)}}
        for index, (name, scorer) in enumerate(self.prepared.scorers.items()):
            curves = {key: np.array(curve, float) for key, curve in records.scores[index].items()}
            if any(np.isnan(curve).any() for curve in curves.values()):
                # If the input was at fault, the same metric in NumPy says how.
                margins = np.asarray(self.carry.held_out[index].margins)
                with np.errstate(all="ignore"):
                    scorer(margins, np.asarray(added.params[-1]), curves)
            on_host = [key for key in scorer.metrics if key not in curves]
            if on_host:
                by_round: PyTree = zip(records.held_out_margins[index], added.params, strict=True)
                scores = [scorer(margins, params, on_host) for margins, params in by_round]
                curves |= {key: np.array([score[key] for score in scores]) for key in on_host}
            history[name] = {key: curves[key] for key in (LOSS, *scorer.metrics)}
        return history


def _early_stopping(prepared: Prepared, params: Params) -> EarlyStopping | None:
    """Begin to watch the metric. A model that is continued sets the score to beat."""
    job, first = prepared.job, prepared.first
    if params.early_stopping_rounds is None:
        return None
    maximize = job.watched != LOSS and bool(job.metrics[job.watched].maximize)
    stopping = EarlyStopping(maximize, params.early_stopping_rounds)
    if not first.n_rounds:
        return stopping
    name, data = list(job.eval_sets.items())[-1]
    margins = margins_of(Model(first), data, first.n_rounds)
    if job.watched == LOSS:
        loss = prepared.eval_sets[-1].loss.with_params(prepared.task.loss.params)
        score, _ = held_out_loss(loss, margins)
    else:
        score = prepared.scorers[name](margins, first.params[-1], [job.watched])[job.watched]
    stopping.begin_after(first.n_rounds - 1, score)
    return stopping
