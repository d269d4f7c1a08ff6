"""Migrating the checkpoints and sweep results of version 0.1.0.

They are keyed on a digest of that version's records of a fit, with its bins, intercept and first
memory, all of which it found in other ways. `data.released` gives its bins, and this module the
rest. The names and orders in it are those of the stored format.
"""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxboost.boosting import updates
from jaxboost.boosting.combiners import Dart, PastRounds
from jaxboost.boosting.custom import RowFunction, SamplerFromFunction
from jaxboost.boosting.linear_learner import LinearUpdate
from jaxboost.boosting.loss import BoundLoss, PerOutput
from jaxboost.boosting.loss_params import ParamsFromFunction, ParamsOptimiser
from jaxboost.boosting.parts import HeldOut
from jaxboost.data import released
from jaxboost.objectives.bound import Margins
from jaxboost.training import start
from jaxboost.training.chunks import Carry
from jaxboost.training.compilation import whole
from jaxboost.training.compilation.stages import frozen_loss
from jaxboost.training.fingerprint import Identity, fingerprint, identity_of, numbers_of
from jaxboost.training.job import Job
from jaxboost.training.params import Params
from jaxboost.training.prepare import Prepared, bind
from jaxboost.trees.forest import Forest

_GUESS_ROWS = 4096
# The columns of the matrix that was the state of "auto".
_RADIUS, _MAX_RADIUS, _UNIT, _EMPHASIS, _IS_NONSMOOTH, _AGE, _LOSS = range(7)
_PLAIN_NUMBERS = (
    *("reg_lambda", "reg_alpha", "gamma", "min_child_weight", "min_child_samples"),
    *("min_equivalent_samples", "max_delta_step", "hessian_floor", "subsample", "sketch_eps"),
    *("top_rate", "other_rate", "rate_drop", "skip_drop", "one_drop"),
)


def _guesses(job: Job) -> Float[np.ndarray, "3 outputs"]:
    """List 0, 1, and the median label unless the loss couples rows."""
    n_outputs = job.objective.n_outputs
    y = job.data.y[job.data.counted]
    sample = y[:: 1 + len(y) // _GUESS_ROWS].astype(np.float64)
    columns = sample.reshape(len(sample), -1).T
    guesses = np.zeros((3, n_outputs), job.dtype)
    guesses[1] = 1
    if job.objective.coupling == "row":
        used = columns if sample.shape[1:] == (n_outputs,) else columns[:1]
        finite = [np.sort(column[np.isfinite(column)]) for column in used]
        guesses[2] = [labels[len(labels) // 2] if len(labels) else 0 for labels in finite]
    return guesses


def _descend(loss: BoundLoss, offset: Margins, guesses: Float[Array, "3 outputs"]) -> PerOutput:
    return start.track_intercept(loss, offset, guesses).point


def as_released(job: Job) -> Job:
    """Make a job, whose data must be binned by `data.released`, start where it did."""
    job = job._replace(is_released=True)
    if job.init_model is not None or job.params.base_score is not None:
        return job
    loss, *_ = bind(job, [job.data, *job.eval_sets.values()])
    offset = start.constant_margins(np.zeros(job.objective.n_outputs, job.dtype), job.data)
    intercept = whole.run(_descend, (loss, offset, _guesses(job)), offset.size)
    return job._replace(params=dataclasses.replace(job.params, base_score=np.asarray(intercept)))


def _row_part(function: RowFunction) -> object:
    return "RowPart", vars(function)


def _update(prepared: Prepared) -> object:
    params, rule = prepared.job.params, prepared.task.algorithm.update
    rule = rule.rule if isinstance(rule, LinearUpdate) else rule
    if not isinstance(rule, updates.Classical):
        is_rough = prepared.traits.is_nonsmooth
        fields = {"line_search": params.line_search, "is_rough": is_rough, "checks_steps": True}
        return "TrustRegion", fields
    name: object = params.update
    safeguard = rule.safeguard if isinstance(rule, updates.Newton) else "clip"
    if isinstance(rule, updates.FromFunction):
        name = _row_part(rule.function)
        safeguard = "none"
    common = {"line_search": rule.line_search, "checks_steps": False}
    return "Classical", {"rule": name, "safeguard": safeguard, **common}


def _method(prepared: Prepared) -> dict[str, object]:
    params, algorithm, tree = prepared.job.params, prepared.task.algorithm, prepared.tree
    rule, sampler, combiner = algorithm.params_rule, algorithm.sampler, algorithm.combiner
    params_rule = None
    if isinstance(rule, ParamsOptimiser | ParamsFromFunction):
        params_rule = "ParamsRule", {"n_rows": None, **vars(rule)}
    units = [unit.traced for unit in frozen_loss(prepared.task.loss).units]
    is_function = isinstance(sampler, SamplerFromFunction)
    return {
        "loss": ("FrozenLoss", {"units": units}),
        "update": _update(prepared),
        "params_rule": params_rule,
        "kernels": None,
        "limits": (tree.limits.leaves, tree.limits.is_best_first),
        "counts_rows": tree.counts_rows,
        "shares_trees": tree.shares_trees,
        "has_equivalent_minimum": tree.has_equivalent_minimum,
        "constraints": tree.constraints,
        "is_exact": tree.is_exact,
        "is_linear": params.booster == "gblinear",
        "proposal": tree.proposal,
        "n_parallel": algorithm.n_parallel,
        "dart_rounds": combiner.max_rounds if isinstance(combiner, Dart) else None,
        "normalize_type": params.normalize_type,
        "sampler": _row_part(sampler.function) if is_function else params.sampling_method,  # type: ignore[attr-defined]
        "criterion": tree.criterion,
        "solver": tree.leaf_solver,
    }


def _first_memory(prepared: Prepared) -> tuple[PyTree, ...]:
    job, first, state = prepared.job, prepared.first, prepared.update_state
    if job.init_model is not None and job.init_model.contents.memory_key == first.memory_key:
        return job.init_model.contents.memory
    matrix = np.zeros((len(first.intercept), _LOSS + 1 if job.params.auto else 0), job.dtype)
    if job.params.auto:
        matrix[:, _RADIUS] = state.radius
        matrix[:, _MAX_RADIUS] = state.max_radius
        matrix[:, _IS_NONSMOOTH] = prepared.traits.is_nonsmooth
        matrix[:, _AGE] = np.inf
        matrix[:, _LOSS] = np.nan
    return matrix, *prepared.optimiser_state


def released_identity(prepared: Prepared) -> Identity:
    """Describe such a job's fit, without the fields that have been added since."""
    first = prepared.first
    return identity_of(prepared)._replace(
        algorithm=_method(prepared),
        cuts=released.cuts_fields(prepared.job.data.cuts),
        schema=released.schema_fields(first.schema),
        forest=first.forest[: Forest._fields.index("row_weight")],
        memory=_first_memory(prepared),
    )


def of_released_params(params: Params, dtype: np.dtype) -> str:
    """Digest what `fingerprint.of_params` does."""
    hyper, limits = numbers_of(params, dtype)
    integers = [number[()] for number in (hyper.round, hyper.max_depth, hyper.random_state)]
    shares = np.array([hyper.colsample_bytree, hyper.colsample_bylevel, hyper.colsample_bynode])
    plain = [getattr(hyper, name) for name in _PLAIN_NUMBERS]
    return fingerprint((hyper.learning_rate, hyper.momentum, *integers, shares, *plain), limits)


def migrated_state(saved: tuple[np.ndarray, ...], prepared: Prepared) -> tuple[np.ndarray, ...]:
    """Rearrange the arrays of a checkpoint's state into today's order."""
    params, fresh = prepared.job.params, prepared.first_carry()
    arrays: PyTree = iter(saved)

    def next_margins() -> HeldOut:
        return HeldOut(next(arrays), next(arrays) if params.momentum != 0 else None)

    state = fresh.state._replace(round=next(arrays), intercept=next(arrays))
    training = next_margins()
    state = state._replace(
        margins=training.margins, combiner=training.velocity, params=next(arrays)
    )
    matrix = next(arrays)
    state = state._replace(optimiser=tuple(next(arrays) for _ in state.optimiser))
    if params.auto:
        update = state.update._replace(
            radius=matrix[:, _RADIUS],
            max_radius=matrix[:, _MAX_RADIUS],
            penalty_unit=matrix[:, _UNIT],
            emphasis=matrix[:, _EMPHASIS],
            age=matrix[0, _AGE],
            last_loss=matrix[0, _LOSS],
        )
        state = state._replace(update=update)
    if params.booster == "dart":
        state = state._replace(combiner=PastRounds(next(arrays), next(arrays), next(arrays)))
    if params.booster == "gblinear":
        state = state._replace(learner=next(arrays))
    return tuple(jax.tree.leaves(Carry(state, tuple(next_margins() for _ in fresh.held_out))))
