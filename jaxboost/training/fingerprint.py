"""Digests of all that decides a fit, so that it is never resumed from another's results."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.boosting.combiners import Dart
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.tree_learner import Tree
from jaxboost.objectives.tracing import Traced
from jaxboost.training import start
from jaxboost.training.metrics.metric import LOSS
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared
from jaxboost.training.schedules import hyperparams_of
from jaxboost.training.user_parts import UserPart

_MAX_ROUNDS = 1 << 20  # of a schedule that are looked at


def _pieces(value: object) -> Iterator[bytes | np.ndarray]:
    if isinstance(value, jax.Array | np.ndarray):
        yield f"array {value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).ravel().view(np.uint8)
    elif isinstance(value, Traced | UserPart):
        yield value.digest.encode()
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: item[0]))
    elif dataclasses.is_dataclass(value):
        yield from _pieces((type(value).__name__, vars(value)))
    elif isinstance(value, tuple | list):
        for item in (len(value), *value):
            yield from _pieces(item)
    else:
        yield f"{value!r},".encode()


def fingerprint(*values: object) -> str:
    """Digest nested arrays and frozen functions, in a way that is the same in every process."""
    digest = hashlib.sha256()
    for piece in _pieces(values):
        digest.update(piece)  # type: ignore[arg-type]
    return digest.hexdigest()


class Identity(NamedTuple):
    """All of a prepared fit that decides its trees. Any kernels give the same, so they are not."""

    algorithm: dict[str, object]
    columns: object
    cuts: tuple[object, ...]
    schema: tuple[object, ...]
    labels: tuple[object, ...]  # the rows, the evaluation sets, and the offsets of all
    forest: tuple[object, ...]
    coefficients: tuple[np.ndarray, ...]  # the first weights, intercept and loss parameters
    memory: tuple[np.ndarray, ...]
    has_momentum: bool
    scoring: tuple[object, ...]

    def digest(self) -> str:
        """Digest it all. The nesting is part of the format of checkpoints and results files."""
        data = (self.columns, self.cuts, self.schema, *self.labels)
        beginning = (self.forest, *self.coefficients, self.memory, self.has_momentum)
        return fingerprint(self.algorithm, data, beginning, *self.scoring)


def _without_spare_room(part: object) -> object:
    """Drop the depth that there is room for, which in a sweep depends on the other members."""
    if isinstance(part, Tree):
        return dataclasses.replace(part, limits=part.limits._replace(depth=0))
    return dataclasses.replace(part, n_nodes=0) if isinstance(part, Dart) else part


def identity_of(prepared: Prepared) -> Identity:
    job, task, first = prepared.job, prepared.task, prepared.first
    # A metric is any Python function, so it is known by its score of fixed, random margins.
    probes = []
    for name, scorer in prepared.scorers.items():
        margins = start.constant_margins(first.intercept, job.eval_sets[name])
        noise = np.random.default_rng(0).uniform(0, 0.5, margins.shape).astype(margins.dtype)
        with np.errstate(all="ignore"):
            probes.append(scorer(margins + noise, first.params[0]))
    watched = job.watched, job.watched != LOSS and job.metrics[job.watched].maximize
    eval_sets = [
        (eval_set.columns, eval_set.loss.rows, eval_set.metric_columns or ())
        for eval_set in prepared.eval_sets
    ]
    offsets = [data.base_margin for data in (job.data, *job.eval_sets.values())]
    parts = {name: _without_spare_room(part) for name, part in vars(task.algorithm).items()}
    return Identity(
        algorithm=parts | {"loss": task.loss.function},
        columns=task.features.columns,
        cuts=job.data.cuts,
        schema=first.schema,
        labels=(task.loss.rows, eval_sets, offsets),
        forest=first.forest,
        coefficients=(first.weights, first.intercept, first.params),
        memory=first.memory,
        has_momentum=job.params.momentum != 0,
        scoring=(list(prepared.scorers), watched, probes),
    )


def numbers_of(params: Params, dtype: np.dtype) -> tuple[Hyperparams, tuple[int, int]]:
    """Gather the parameters in which fits can differ that share one preparation."""
    n_rounds = min(params.n_estimators, _MAX_ROUNDS)
    limits = (int(params.n_estimators), int(params.early_stopping_rounds or 0))
    return hyperparams_of(params, dtype, range(n_rounds), n_rounds), limits


def of_params(params: Params, dtype: np.dtype) -> str:
    return fingerprint(*numbers_of(params, dtype))
