"""Running every trial of a study: one per core on a CPU, and in batches elsewhere."""

import contextlib
import itertools
import threading
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import NamedTuple

import jax

from jaxboost.native import thread_pool
from jaxboost.native.host import core_count
from jaxboost.studies.batches import advance_together, affordable_batch_size, program_key
from jaxboost.studies.result_store import ResultStore
from jaxboost.studies.study import Study
from jaxboost.studies.trials import Fold, Outcome, PreparedFold, Trial, failure
from jaxboost.training.fit import Fit
from jaxboost.training.monitor import ProgressBar
from jaxboost.trees.kernels import on_cpu

_POLL_SECONDS = 0.1  # how often the main thread updates the progress bar


class _Assignment(NamedTuple):
    """What a thread takes on at a time: one trial, or a device's share of a fold's trials."""

    fold: Fold
    trials: list[Trial]


class _PreparedTrial(NamedTuple):
    trial: Trial
    fold: PreparedFold


class _RunningTrial(NamedTuple):
    trial: Trial
    fold: PreparedFold
    fit: Fit
    key: str  # in the results file
    start_time: float


class _Runner:
    """Runs a study's trials on a pool of threads, which take assignments in turn."""

    def __init__(self, study: Study, store: ResultStore | None) -> None:
        self.study = study
        self.store = store
        self.options = study.options
        self.devices = list(self.options.devices or [jax.default_device.value])
        with jax.default_device(self.devices[0]):
            self.is_batched = self.options.batch_size is not None or not on_cpu()
        self.outcomes: dict[Trial, Outcome] = {}
        self.assignments = self._make_assignments()
        self.assignments_lock = threading.Lock()
        self.stop = threading.Event()

    def run_all(self) -> dict[Trial, Outcome]:
        """Run every trial, and show the progress. An error in any thread stops them all."""
        study = self.study
        n_trials = len(study.points) * len(study.splits) * len(study.seeds)
        is_per_device = self.is_batched or self.options.devices
        default_threads = len(self.devices) if is_per_device else core_count()
        n_threads = min(self.options.n_jobs or default_threads, n_trials)
        devices = itertools.cycle(self.devices)
        bar = ProgressBar(n_trials, self.options.verbose, "fit")
        with thread_pool.shared_by(n_threads), ThreadPoolExecutor(n_threads) as pool:
            workers = [
                pool.submit(self._work, next(devices), jax.enable_x64.value)
                for _ in range(n_threads)
            ]
            try:
                while True:
                    status = wait(workers, _POLL_SECONDS, FIRST_EXCEPTION)
                    bar.show(len(self.outcomes), {})
                    for worker in status.done:
                        worker.result()  # raises the thread's error, if it had one
                    if not status.not_done:
                        return self.outcomes
            finally:
                self.stop.set()
                bar.close()

    def _make_assignments(self) -> Iterator[_Assignment]:
        """Hand out the trials fold by fold, so that only about one fold is in memory."""
        study = self.study
        by_preparation: dict[Hashable, list[int]] = {}
        for index, point in enumerate(study.points):
            by_preparation.setdefault(point.preparation_key, []).append(index)
        # Unlike points come first, so that their programs compile side by side.
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*by_preparation.values()))
        order = [index for index in interleaved if index is not None]
        for split in range(len(study.splits)):
            fold = study.fold(split)
            trials = [Trial(point, split, seed) for point in order for seed in study.seeds]
            n_shares = len(self.devices) if self.is_batched else len(trials)
            for first in range(min(n_shares, len(trials))):
                yield _Assignment(fold, trials[first::n_shares])

    def _work(self, device: "jax.Device | None", is_x64: bool) -> None:
        """Take assignments until none is left."""
        # JAX's contexts belong to a thread, so the caller's are entered again.
        with jax.default_device(device), jax.enable_x64(is_x64):
            while not self.stop.is_set():
                with self.assignments_lock:
                    assignment = next(self.assignments, None)
                if assignment is None:
                    return
                for group in self._prepare_in_groups(assignment):
                    with group[0].fold.precision():
                        self._run_group(group)

    def _take_released_result(self, fold: Fold, trial: Trial) -> bool:
        """Use the result that version 0.1.0 left in the file. Returns whether there was one."""
        if self.store is None or not self.store.has_released_keys:
            return False
        try:
            prepared_fold = fold.as_released().prepared_for(self.study.points[trial.point])
        except (ArithmeticError, ValueError):
            return False  # that version found no start for this loss, and so has no result
        with prepared_fold.precision():
            result = self.store.read(prepared_fold.key(self.study.params(trial)))
            if result is None or "error" in result:
                return False
            self.outcomes[trial] = prepared_fold.outcome(result)
        return True

    def _prepare_in_groups(self, assignment: _Assignment) -> list[list[_PreparedTrial]]:
        """Prepare the trials, and group those that can share a batch."""
        groups: dict[Hashable, list[_PreparedTrial]] = {}
        for trial in assignment.trials:
            point = self.study.points[trial.point]
            try:
                if self._take_released_result(assignment.fold, trial):
                    continue
                fold = assignment.fold.prepared_for(point)
            except ArithmeticError as error:
                self.outcomes[trial] = failure(str(error))
                continue
            key = (program_key(fold.prepared), point.max_bin)
            groups.setdefault(key, []).append(_PreparedTrial(trial, fold))
        return list(groups.values())

    def _start_each(self, group: list[_PreparedTrial]) -> Iterator[_RunningTrial]:
        """Start each trial when it is asked for, unless the results file has it already."""
        for trial, fold in group:
            params = self.study.params(trial)
            key = fold.key(params) if self.store else ""
            if self.store and (result := self.store.read(key)):
                self.outcomes[trial] = fold.outcome(result)
                continue
            fit = Fit(fold.prepared, params)
            running = _RunningTrial(trial, fold, fit, key, start_time=time.perf_counter())
            if fit.is_over:
                self._finish(running, None)
            else:
                yield running

    def _run_group(self, group: list[_PreparedTrial]) -> None:
        """Advance a batch of trials a chunk at a time, and replace each one that ends."""
        batch_size = 1
        if len(group) > 1:
            largest = self.options.batch_size or affordable_batch_size(group[0].fold.prepared)
            batch_size = min(largest, len(group))
        waiting = self._start_each(group)
        batch: list[_RunningTrial] = []
        while not self.stop.is_set():
            batch += itertools.islice(waiting, batch_size - len(batch))
            if not batch:
                return
            fits = [running.fit for running in batch]
            errors = advance_together(fits, batch_size) if batch_size > 1 else [_advance(fits[0])]
            unfinished = []
            for running, error in zip(batch, errors, strict=True):
                if error or running.fit.is_over:
                    self._finish(running, error)
                else:
                    unfinished.append(running)
            batch = unfinished

    def _finish(self, running: _RunningTrial, error: ArithmeticError | None) -> None:
        """Save a trial's result, and score it."""
        seconds = time.perf_counter() - running.start_time
        fold = running.fold
        result = {"error": str(error)} if error else fold.result_of(running.fit.model(), seconds)
        if self.store:
            self.store.write(running.key, result)
        self.outcomes[running.trial] = fold.outcome(result)


def _advance(fit: Fit) -> ArithmeticError | None:
    """Run a chunk of one fit, and return its failure, if any."""
    try:
        fit.advance()
    except ArithmeticError as error:
        return error
    return None


def run_members(study: Study) -> dict[Trial, Outcome]:
    """Run every trial, and give the outcomes in order of grid point, split and seed."""
    path = study.options.results
    opened = contextlib.nullcontext() if path is None else contextlib.closing(ResultStore(path))
    with opened as store:
        outcomes = _Runner(study, store).run_all()
    return {trial: outcomes[trial] for trial in sorted(outcomes)}
