"""Digests of all that decides a fit, so that it is never resumed from another's results."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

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


def of_setup(setup: Setup) -> str:
    """Any kernels give the same trees, so they are left out."""
    job, first, probes = setup.job, setup.first, []
    # A metric is any Python function, so it is known by its score of fixed, random margins.
    for name, scorer in setup.scorers.items():
        margins = start.constant_margins(first.intercept, job.eval_sets[name])
        noise = np.random.default_rng(0).uniform(0, 0.5, margins.shape).astype(margins.dtype)
        with np.errstate(all="ignore"):
            probes.append(scorer(margins + noise, first.params[0]))
    method = vars(setup.program.method) | {
        "limits": setup.program.method.limits[1:],
        "kernels": None,
    }
    watched = job.watched, job.watched != LOSS and job.metrics[job.watched].maximize
    offsets = [own.base_margin for own in (job.data, *job.eval_sets.values())]
    begins = (
        first.forest,
        first.weights,
        first.intercept,
        first.params,
        first.memory,
        job.params.momentum != 0,
    )
    data = (setup.features.columns, job.data.cuts, first.schema, setup.rows, setup.watched, offsets)
    return fingerprint(method, data, begins, list(setup.scorers), watched, probes)


def of_params(params: Params, dtype: np.dtype) -> str:
    n_rounds = min(params.n_estimators, _MOST_ROUNDS)
    limits = (int(params.n_estimators), int(params.early_stopping_rounds or 0))
    return fingerprint(settings_of(params, dtype, range(n_rounds), n_rounds), limits)
