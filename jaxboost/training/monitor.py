"""Following a fit round by round: the history, early stopping and callbacks."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

_QUIET_SECONDS = 0.5

Scores = dict[str, dict[str, float]]


class Progress(NamedTuple):
    """What a callback is told after each round."""

    round: int  # counted from 0, including the rounds of `init_model`
    scores: Scores  # `scores[data_set][metric]`


Callback = Callable[[Progress], bool | None]


@dataclasses.dataclass
class EarlyStopping:
    maximize: bool
    patience: int
    best_round: int | None = None
    best_score: float = math.inf  # negated when maximising
    rounds_since_best: int = 0

    @property
    def rounds_left(self) -> int:
        """How many more rounds are sure to be run."""
        return self.patience - self.rounds_since_best

    def begin_after(self, round_: int, score: float) -> None:
        """Take the last round of a model that is continued for the best so far."""
        self.observe(round_, [score])
        self.rounds_since_best = 0  # even if that score is NaN

    def observe(self, first_round: int, scores: Iterable[float]) -> None:
        for round_, score in enumerate(scores, first_round):
            signed = -score if self.maximize else score
            if signed < self.best_score:
                self.best_round = round_
                self.best_score = signed
                self.rounds_since_best = 0
            else:
                self.rounds_since_best += 1


def as_callbacks(callbacks: Callback | Sequence[Callback] | None) -> list[Callback]:
    listed = [] if callbacks is None else [callbacks] if callable(callbacks) else list(callbacks)
    for callback in listed:
        if not callable(callback):
            raise TypeError(f"a callback must be a function of one argument, not {callback!r}")
    return listed


def should_stop(callbacks: Sequence[Callback], progress: Progress) -> bool:
    """Call the callbacks. Only True stops a fit, and not what `log.write(...)` returns."""
    answers = [callback(progress) for callback in callbacks]
    return any(
        answer is True or (getattr(answer, "dtype", None) == "bool" and answer)
        for answer in answers
    )


class ProgressBar:
    """Shown if `verbose` is true, and by default for a slow fit on a terminal or in a notebook."""

    def __init__(self, total: int, verbose: bool | None, unit: str = "round") -> None:
        is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._bar: Any = None
        if verbose or (verbose is None and is_watched):
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, unit=unit, delay=0 if verbose else _QUIET_SECONDS)

    def show(self, done: int, scores: Mapping[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(scores, refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
