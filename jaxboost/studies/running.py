"""Running every member of a study: one per core on a CPU, and in batches elsewhere."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax

from jaxboost.native import thread_pool
from jaxboost.native.host import core_count
from jaxboost.studies.batches import advance_together, affordable_members, program_of
from jaxboost.studies.journal import Journal
from jaxboost.studies.members import Bench, Fold, Member, Outcome, failure
from jaxboost.studies.study import Study
from jaxboost.training.fit import Fit
from jaxboost.training.monitor import ProgressBar
from jaxboost.trees.kernels import on_cpu

_SECONDS_PER_LOOK = 0.1


class _Running(NamedTuple):
    member: Member
    bench: Bench
    fit: Fit
    key: str
    began: float


class _Run:
    """Threads take tasks in turn. A task is one member, or all that can share a batch."""

    def __init__(self, study: Study, journal: Journal | None) -> None:
        self.study, self.journal, self.options = study, journal, study.options
        self.devices = list(self.options.devices or [jax.default_device.value])
        with jax.default_device(self.devices[0]):
            self.is_batched = self.options.batch_size is not None or not on_cpu()
        self.outcomes: dict[Member, Outcome] = {}
        self.tasks, self.lock, self.stop = self._tasks(), threading.Lock(), threading.Event()

    def _tasks(self) -> Iterator[tuple[Fold, list[Member]]]:
        """A fold is let go once its tasks are done, so only about one is in memory."""
        study = self.study
        alike: dict[Any, list[int]] = {}
        for index, setting in enumerate(study.settings):
            alike.setdefault(setting.setup_key, []).append(index)
        # Unlike settings come first, so that their programs compile side by side.
        turns = itertools.chain.from_iterable(itertools.zip_longest(*alike.values()))
        order = [index for index in turns if index is not None]
        for split in range(len(study.splits)):
            fold = study.fold(split)
            members = [Member(index, split, seed) for index in order for seed in study.seeds]
            n_tasks = len(self.devices) if self.is_batched else len(members)
            shares = (members[first::n_tasks] for first in range(n_tasks))
            yield from ((fold, share) for share in shares if share)

    def all_members(self) -> dict[Member, Outcome]:
        study = self.study
        total = len(study.settings) * len(study.splits) * len(study.seeds)
        usual = len(self.devices) if self.is_batched or self.options.devices else core_count()
        n_threads, devices = min(self.options.n_jobs or usual, total), itertools.cycle(self.devices)
        bar = ProgressBar(total, self.options.verbose, "fit")
        with thread_pool.shared_by(n_threads), ThreadPoolExecutor(n_threads) as pool:
            workers = [
                pool.submit(self._work, next(devices), jax.enable_x64.value)
                for _ in range(n_threads)
            ]
            try:
                while True:
                    ended, going = wait(workers, _SECONDS_PER_LOOK, FIRST_EXCEPTION)
                    bar.show(len(self.outcomes), {})
                    for worker in ended:
                        worker.result()
                    if not going:
                        return self.outcomes
            finally:
                self.stop.set()
                bar.close()

    def _work(self, device: Any, is_wide: bool) -> None:
        # JAX's contexts belong to a thread, so the caller's are entered again.
        with jax.default_device(device), jax.enable_x64(is_wide):
            while not self.stop.is_set():
                with self.lock:
                    task = next(self.tasks, None)
                if task is None:
                    return
                for bench_members in self._batches(*task):
                    with bench_members[0][0].precision():
                        self._run(bench_members)

    def _take_released_result(self, fold: Fold, member: Member) -> bool:
        """Whether version 0.1.0 left this member's result in the file. If so, it is used."""
        if self.journal is None or not self.journal.has_released_keys:
            return False
        try:
            bench = fold.as_released().bench(self.study.settings[member.setting])
        except (ArithmeticError, ValueError):
            return False  # that version found no start for this loss, and so has no result
        with bench.precision():
            record = self.journal.read(bench.key(self.study.params(member)))
            if record is None or "error" in record:
                return False
            self.outcomes[member] = bench.outcome(record)
        return True

    def _batches(self, fold: Fold, members: list[Member]) -> list[list[tuple[Bench, Member]]]:
        batches: dict[Any, list[tuple[Bench, Member]]] = {}
        for member in members:
            setting = self.study.settings[member.setting]
            try:
                if self._take_released_result(fold, member):
                    continue
                bench = fold.bench(setting)
            except ArithmeticError as error:
                self.outcomes[member] = failure(str(error))
                continue
            batches.setdefault((program_of(bench.prepared), setting.max_bin), []).append(
                (bench, member)
            )
        return list(batches.values())

    def _started(self, members: list[tuple[Bench, Member]]) -> Iterator[_Running]:
        for bench, member in members:
            params = self.study.params(member)
            key = bench.key(params) if self.journal else ""
            if self.journal and (record := self.journal.read(key)):
                self.outcomes[member] = bench.outcome(record)
                continue
            running = _Running(member, bench, Fit(bench.prepared, params), key, time.perf_counter())
            if running.fit.is_over:
                self._finish(running, None)
            else:
                yield running

    def _run(self, members: list[tuple[Bench, Member]]) -> None:
        size = 1
        if len(members) > 1:
            size = self.options.batch_size or affordable_members(members[0][0].prepared)
        size, waiting = min(size, len(members)), self._started(members)
        running: list[_Running] = []
        while not self.stop.is_set():
            running += itertools.islice(waiting, size - len(running))
            if not running:
                return
            fits, going = [own.fit for own in running], []
            errors = advance_together(fits, size) if size > 1 else [_advance(fits[0])]
            for own, error in zip(running, errors, strict=True):
                if error or own.fit.is_over:
                    self._finish(own, error)
                else:
                    going.append(own)
            running = going

    def _finish(self, running: _Running, error: ArithmeticError | None) -> None:
        member, bench, fit, key, began = running
        seconds = time.perf_counter() - began
        record = {"error": str(error)} if error else bench.record(fit.model(), seconds)
        if self.journal:
            self.journal.write(key, record)
        self.outcomes[member] = bench.outcome(record)


def _advance(fit: Fit) -> ArithmeticError | None:
    try:
        fit.advance()
    except ArithmeticError as error:
        return error
    return None


def run_members(study: Study) -> dict[Member, Outcome]:
    """Every member's outcome, in order."""
    path = study.options.results
    with contextlib.nullcontext() if path is None else contextlib.closing(Journal(path)) as journal:
        return dict(sorted(_Run(study, journal).all_members().items()))
