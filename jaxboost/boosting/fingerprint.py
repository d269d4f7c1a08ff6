"""Digests of all that decides a fit, so that it is never resumed from another's results."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.boosting import start
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.params import Params, settings_of
from jaxboost.boosting.setup import Setup
from jaxboost.objectives.tracing import Traced

_MOST_ROUNDS = 1 << 20


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, jax.Array | np.ndarray):
        yield f"array {value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).ravel().view(np.uint8)
    elif isinstance(value, Traced):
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


def fingerprint(*values: Any) -> str:
    """A digest of nested arrays and frozen functions, which is the same in every process."""
    digest = hashlib.sha256()
    for piece in _pieces(values):
        digest.update(piece)
    return digest.hexdigest()


class Identity(NamedTuple):
    """All of a setup that decides a fit. Any kernels give the same trees, so they are left out."""

    method: dict[str, object]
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
        """The nesting is part of the format of checkpoints and results files."""
        data = (self.columns, self.cuts, self.schema, *self.labels)
        beginning = (self.forest, *self.coefficients, self.memory, self.has_momentum)
        return fingerprint(self.method, data, beginning, *self.scoring)


def identity_of(setup: Setup) -> Identity:
    job, first, method, probes = setup.job, setup.first, setup.program.method, []
    # A metric is any Python function, so it is known by its score of fixed, random margins.
    for name, scorer in setup.scorers.items():
        margins = start.constant_margins(first.intercept, job.eval_sets[name])
        noise = np.random.default_rng(0).uniform(0, 0.5, margins.shape).astype(margins.dtype)
        with np.errstate(all="ignore"):
            probes.append(scorer(margins + noise, first.params[0]))
    watched = job.watched, job.watched != LOSS and job.metrics[job.watched].maximize
    offsets = [data.base_margin for data in (job.data, *job.eval_sets.values())]
    return Identity(
        method=vars(method) | {"limits": method.limits[1:], "kernels": None},
        columns=setup.features.columns,
        cuts=job.data.cuts,
        schema=first.schema,
        labels=(setup.rows, setup.watched, offsets),
        forest=first.forest,
        coefficients=(first.weights, first.intercept, first.params),
        memory=first.memory,
        has_momentum=job.params.momentum != 0,
        scoring=(list(setup.scorers), watched, probes),
    )


def of_params(params: Params, dtype: np.dtype) -> str:
    n_rounds = min(params.n_estimators, _MOST_ROUNDS)
    limits = (int(params.n_estimators), int(params.early_stopping_rounds or 0))
    return fingerprint(settings_of(params, dtype, range(n_rounds), n_rounds), limits)
