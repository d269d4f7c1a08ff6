"""What a sweep or an ablation asks for, checked before any member runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxboost.data.bins import padded_size
from jaxboost.studies.folds import make_splits
from jaxboost.studies.members import Fold, Member
from jaxboost.studies.settings import Choices, make_settings
from jaxboost.training.inputs import DATASET_OPTIONS, ROW_DATA, training_set
from jaxboost.training.metrics.metric import Metric, resolve_metrics
from jaxboost.training.params import Params

_MOST_ROWS_PADDED_ALIKE = 1 << 20  # beyond this, padding decides which rows "auto" measures


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that `sweep` and `ablate` share, which `docs/studies.md` explains."""

    seeds: Sequence[int] | None = None
    repeats: int = 1
    stratify: bool | None = None
    validation_fraction: float = 0.2
    split_seed: int = 0
    results: Any = None
    n_jobs: int | None = None
    batch_size: int | None = None
    devices: Sequence[Any] | None = None
    verbose: bool | None = None

    def __post_init__(self) -> None:
        if self.devices is not None and not (
            len(self.devices) and all(isinstance(own, jax.Device) for own in self.devices)
        ):
            raise TypeError("devices must be a list such as jax.local_devices()")
        for name in ("n_jobs", "batch_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")


def _resolved(metric: Any) -> Metric | None:
    metrics, _ = resolve_metrics(None if metric is None else [metric], None)
    found = next(iter(metrics.values()), None)
    if found is not None and found.maximize is None:
        raise ValueError("the metric needs a direction: use jb.Metric(fn, maximize=...)")
    return found


class Study:
    """Settings, splits and seeds. `needs_validation` holds rows out even if nothing stops early."""

    def __init__(
        self,
        objective: Any,
        X: Any,
        y: Any,
        varied: Sequence[Choices],
        cv: Any,
        metric: Any,
        keywords: Mapping[str, Any],
        needs_validation: bool = False,
    ) -> None:
        names = [field.name for field in dataclasses.fields(Options)]
        options = self.options = Options(**{key: keywords[key] for key in names if key in keywords})
        others = (*names, *ROW_DATA, *DATASET_OPTIONS)
        fixed = {key: value for key, value in keywords.items() if key not in others}
        if options.seeds is not None and "random_state" in fixed:
            raise ValueError("random_state has no effect with seeds")
        self.data, self.metric = training_set(X, y, keywords), _resolved(metric)
        self.settings = make_settings(objective, varied, fixed, self.data, others)
        if self.metric is None and len({own.loss_key for own in self.settings}) > 1:
            raise ValueError(
                "the loss varies, so the members' own losses cannot be compared; pass a metric"
            )
        self.seeds = _seeds(options.seeds, self.settings[0].params)
        needs_validation |= any(own.params.early_stopping_rounds for own in self.settings)
        self.splits = make_splits(
            self.data,
            cv,
            repeats=options.repeats,
            stratify=options.stratify,
            validation_fraction=options.validation_fraction if needs_validation else None,
            split_seed=options.split_seed,
        )
        bin_counts = {own.max_bin for own in self.settings}
        self._binned = {count: self.data.with_max_bin(count) for count in bin_counts}

    @property
    def metric_name(self) -> str:
        return "loss" if self.metric is None else str(self.metric.name)

    @property
    def sign(self) -> int:
        """Turns a score into something to minimise."""
        return -1 if self.metric is not None and self.metric.maximize else 1

    def fold(self, index: int) -> Fold:
        sizes = [padded_size(max(map(len, parts))) for parts in zip(*self.splits, strict=True)]
        shared = [size if size < _MOST_ROWS_PADDED_ALIKE else 0 for size in sizes]
        return Fold(self._binned, self.splits[index], shared, self.metric)

    def params(self, member: Member) -> Params:
        return dataclasses.replace(self.settings[member.setting].params, random_state=member.seed)


def _seeds(seeds: Any, params: Params) -> list[int]:
    listed = [params.random_state] if seeds is None else list(np.atleast_1d(seeds).tolist())
    is_seed = [isinstance(seed, int) and 0 <= seed < 2**32 for seed in listed]
    if seeds is not None and (np.ndim(seeds) != 1 or not listed or not all(is_seed)):
        raise ValueError(f"seeds must be a list of integers from 0 to 2**32 - 1, not {seeds!r}")
    return list(dict.fromkeys(listed))
