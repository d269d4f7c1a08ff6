"""Recognising the checkpoints and sweep results of version 0.1.0.

They are keyed on a digest of a fit's bins, intercept and first memory, all of which that version
found in other ways. `data.released` gives its bins, and this module the rest.
"""

import dataclasses

import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting import start
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.fingerprint import Identity, identity_of
from jaxboost.boosting.job import Job
from jaxboost.boosting.problem import Margins, Problem
from jaxboost.boosting.setup import Setup, bind
from jaxboost.boosting.trust_memory import LOSS
from jaxboost.boosting.trust_region import TrustRegion
from jaxboost.data import released
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Params, Rows
from jaxboost.trees.forest import Forest
from jaxboost.trees.kernels import choose_kernels
from jaxboost.trees.kernels.layout import Kernels

_GUESS_ROWS = 4096


def _guesses(job: Job) -> Float[np.ndarray, "3 outputs"]:
    """0, 1, and the median label unless the loss couples rows."""
    n_outputs, y = job.objective.n_outputs, job.data.y[job.data.counted]
    sample = y[:: 1 + len(y) // _GUESS_ROWS].astype(np.float64)
    columns = sample.reshape(len(sample), -1).T
    guesses = np.zeros((3, n_outputs), job.dtype)
    guesses[1] = 1
    if job.objective.coupling == "row":
        used = columns if sample.shape[1:] == (n_outputs,) else columns[:1]
        finite = [np.sort(column[np.isfinite(column)]) for column in used]
        guesses[2] = [labels[len(labels) // 2] if len(labels) else 0 for labels in finite]
    return guesses


def _descend(
    static: tuple[FrozenLoss, Kernels], rows: Rows, params: Params, offset: Margins, guesses: Array
) -> Float[Array, " outputs"]:
    return start.track_intercept(Problem(*static, rows, params), offset, guesses).point


def _loss_and_rows(job: Job) -> tuple[FrozenLoss, Rows]:
    """Every update then had the loss's curvature traced, whether or not it used it."""
    _, (rows, *_) = bind(job, [job.data, *job.eval_sets.values()])
    return bound.freeze(job.objective, rows), rows


def with_released_intercept(job: Job) -> Job:
    """The job, whose data must be binned by `data.released`, starting where it did."""
    if job.init_model is not None or job.params.base_score is not None:
        return job
    loss, rows = _loss_and_rows(job)
    offset = start.constant_margins(np.zeros(job.objective.n_outputs, job.dtype), job.data)
    arguments = (rows, bound.first_params(job.objective, job.dtype), offset, _guesses(job))
    static = (loss, choose_kernels())
    intercept = run_compiled(_descend, static, *arguments, size=offset.size, is_brief=True)
    return job._replace(params=dataclasses.replace(job.params, base_score=np.asarray(intercept)))


def released_identity(setup: Setup) -> Identity:
    """What decided a fit of such a job, without the fields that have been added since."""
    identity, first, earlier = identity_of(setup), setup.first, setup.job.init_model
    method = identity.method | {"loss": _loss_and_rows(setup.job)[0]}
    memory, update = first.memory, setup.program.method.update
    if isinstance(update, TrustRegion):
        fields = {
            name: getattr(update, name) for name in ("line_search", "is_rough", "checks_steps")
        }
        method["update"] = ("TrustRegion", fields)
        narrow = memory[0][:, : LOSS + 1].copy()
        narrow[:, LOSS] = np.nan
        is_inherited = earlier is not None and earlier.contents.memory_key == first.memory_key
        memory = earlier.contents.memory if earlier and is_inherited else (narrow, *memory[1:])
    return identity._replace(
        method=method,
        cuts=released.cuts_fields(setup.job.data.cuts),
        schema=released.schema_fields(first.schema),
        forest=first.forest[: Forest._fields.index("row_weight")],
        memory=memory,
    )
