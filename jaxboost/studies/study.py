"""What a sweep or an ablation asks for, checked before any trial runs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.data.bins import padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.studies.folds import CrossValidation, Split, make_splits
from jaxboost.studies.grid import Choices, ObjectiveLike, make_points
from jaxboost.studies.trials import Fold, Trial
from jaxboost.training.inputs import DATASET_OPTIONS, ROW_DATA, training_set
from jaxboost.training.metrics.metric import Metric, MetricLike, resolve_metrics
from jaxboost.training.params import Params

_MAX_SHARED_PADDED_SIZE = 1 << 20  # beyond this, padding decides which rows "auto" measures


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that `sweep` and `ablate` share, which `docs/studies.md` explains."""

    seeds: Sequence[int] | None = None
    repeats: int = 1
    stratify: bool | None = None
    validation_fraction: float = 0.2
    split_seed: int = 0
    results: str | os.PathLike[str] | None = None
    n_jobs: int | None = None
    batch_size: int | None = None
    devices: "Sequence[jax.Device] | None" = None
    verbose: bool | None = None

    def __post_init__(self) -> None:
        if self.devices is not None and not (
            len(self.devices) and all(isinstance(device, jax.Device) for device in self.devices)
        ):
            raise TypeError("devices must be a list such as jax.local_devices()")
        for name in ("n_jobs", "batch_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")


def _resolve_metric(requested: MetricLike | None) -> Metric | None:
    """Resolve the metric that scores the trials. None stands for the loss."""
    metrics, _ = resolve_metrics(None if requested is None else [requested], None)
    metric = next(iter(metrics.values()), None)
    if metric is not None and metric.maximize is None:
        raise ValueError("the metric needs a direction: use jb.Metric(fn, maximize=...)")
    return metric


class Study:
    """The grid points, splits and seeds whose combinations are to be fitted.

    Args:
        objective: This and the next two arguments are as for `sweep`.
        X: Features, or a `Dataset`.
        y: Labels.
        varied: Each grid point's values.
        cv: As for `sweep`.
        metric: As for `sweep`.
        keywords: The `Options`, row data and fixed parameters, all together.
        needs_validation: Whether to hold out validation rows even if nothing stops early.
    """

    def __init__(
        self,
        objective: ObjectiveLike,
        X: ArrayLike | Dataset,
        y: ArrayLike | None,
        varied: Sequence[Choices],
        cv: CrossValidation,
        metric: MetricLike | None,
        keywords: Mapping[str, Any],
        needs_validation: bool = False,
    ) -> None:
        option_names = [field.name for field in dataclasses.fields(Options)]
        options = Options(**{name: keywords[name] for name in option_names if name in keywords})
        study_keywords = (*option_names, *ROW_DATA, *DATASET_OPTIONS)
        fixed = {name: value for name, value in keywords.items() if name not in study_keywords}
        if options.seeds is not None and "random_state" in fixed:
            raise ValueError("random_state has no effect with seeds")

        self.options = options
        self.data = training_set(X, y, keywords)
        self.metric = _resolve_metric(metric)
        self.points = make_points(objective, varied, fixed, self.data, study_keywords)
        if self.metric is None and len({point.loss_key for point in self.points}) > 1:
            raise ValueError(
                "the loss varies, so the members' own losses cannot be compared; pass a metric"
            )
        self.seeds = _seeds(options.seeds, self.points[0].params)
        needs_validation |= any(point.params.early_stopping_rounds for point in self.points)
        self.splits = make_splits(
            self.data,
            cv,
            repeats=options.repeats,
            stratify=options.stratify,
            validation_fraction=options.validation_fraction if needs_validation else None,
            split_seed=options.split_seed,
        )
        bin_counts = {point.max_bin for point in self.points}
        self._binned = {count: self.data.with_max_bin(count) for count in bin_counts}

    @property
    def metric_name(self) -> str:
        return "loss" if self.metric is None else str(self.metric.name)

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that turns a score into something to minimise."""
        return -1 if self.metric is not None and self.metric.maximize else 1

    def fold(self, index: int) -> Fold:
        """Make one split's fold. Each part is padded alike in all folds, so they compile once."""
        padded_sizes = {}
        for part in Split._fields:
            size = padded_size(max(len(getattr(split, part)) for split in self.splits))
            padded_sizes[part] = size if size < _MAX_SHARED_PADDED_SIZE else 0
        return Fold(self._binned, self.splits[index], padded_sizes, self.metric)

    def params(self, trial: Trial) -> Params:
        """Give a trial's parameters: those of its grid point, with its seed."""
        return dataclasses.replace(self.points[trial.point].params, random_state=trial.seed)


def _seeds(seeds: Sequence[int] | None, params: Params) -> list[int]:
    """Validate the seeds, and drop repeats. By default there is only `random_state`."""
    listed = [params.random_state] if seeds is None else list(np.atleast_1d(seeds).tolist())
    is_seed = [isinstance(seed, int) and 0 <= seed < 2**32 for seed in listed]
    if seeds is not None and (np.ndim(seeds) != 1 or not listed or not all(is_seed)):
        raise ValueError(f"seeds must be a list of integers from 0 to 2**32 - 1, not {seeds!r}")
    return list(dict.fromkeys(listed))
