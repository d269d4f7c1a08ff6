"""What a fit needs before its first round. Fits that differ only in `Settings` can share it."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.boosting import inputs, start
from jaxboost.boosting.chunks import Carried, Program, Watched
from jaxboost.boosting.evaluation import Scorer
from jaxboost.boosting.job import Job
from jaxboost.boosting.loss_params import params_rule
from jaxboost.boosting.method import Method, method_for
from jaxboost.boosting.origin import margins_of, origin, position_of
from jaxboost.boosting.step import State
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import Contents
from jaxboost.model.link import FrozenLink
from jaxboost.model.model import Model
from jaxboost.native.host import require_memory
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.objectives.screening import screen


class Setup(NamedTuple):
    job: Job
    program: Program
    rows: Rows
    watched: tuple[Watched, ...]
    first: Contents  # the model to which rounds are added
    link: FrozenLink | None
    scorers: dict[str, Scorer]

    def first_state(self) -> Carried:
        """Chunks consume their state, so this is made of copies."""
        earlier, job = Model(self.first), self.job
        position, *watched = (
            position_of(earlier, own, job.params.momentum != 0)
            for own in (job.data, *job.eval_sets.values())
        )
        kept = (np.int32(earlier.n_rounds), earlier.intercept, self.first.params[-1])
        round_, intercept, params = jax.device_put(tuple(map(np.array, kept)))
        memory = jax.device_put(tuple(map(np.array, self.first.memory)))
        return State(round_, intercept, position, params, memory), tuple(watched)


def bind(job: Job, sets: list[Dataset]) -> tuple[list[FrozenLoss], list[Rows]]:
    """The loss and rows of each set. A loss for single rows is the same for all."""
    losses: list[FrozenLoss] = []
    all_rows, objective = [], job.objective
    for data in sets:
        weight = inputs.loss_weights(data, job.params.scale_pos_weight)
        wanted = job.params.names_taken(sets[0].extras)
        rows = bound.make_rows(objective, data, weight, sets, job.dtype, wanted)
        is_known = losses and rows.groups is None
        losses.append(losses[0] if is_known else bound.freeze(objective, rows))
        screen(objective, losses[-1], data, rows)
        all_rows.append(rows)
    return losses, all_rows


def _require_memory(method: Method, data: Dataset, n_outputs: int) -> None:
    """A lower bound: the margins and their derivatives, and one tree's histograms."""
    width = n_outputs if method.shares_trees else 1
    curvatures = n_outputs**2 if method.loss.has_matrices else n_outputs
    by_row = 4 * data.n_padded * (2 * n_outputs + curvatures)
    by_cell = 32 * width * data.bins.n_cells * (method.depth_limit + 1)
    require_memory(by_row + by_cell, f"a fit of {len(data):,} rows and {n_outputs:,} outputs")


def set_up(job: Job) -> Setup:
    """This, and the fits that use it, must run inside `jax.enable_x64` if the job is in float64."""
    objective, params, data = job[:3]
    losses, all_rows = bind(job, [data, *job.eval_sets.values()])
    rule, optimiser_state = params_rule(objective, data, all_rows[0])
    method = method_for(objective, params, losses[0], rule, all_rows[0], len(data))
    rows, *watched_rows = jax.device_put(all_rows)
    _require_memory(method, data, objective.n_outputs)
    first = origin(objective, params, method, data, rows, job.init_model)
    if not first.memory:
        problem, earlier = method.problem(rows, jax.device_put(first.params[-1])), Model(first)
        margins = margins_of(earlier, data, earlier.n_rounds)
        memory = start.first_memory(method.update, problem, margins)
        first = first._replace(memory=(memory, *optimiser_state))
    method = dataclasses.replace(method, update=method.update.specialised(first.memory[0]))

    link = first.link and FrozenLink(first.link, objective.params, objective.n_outputs, job.dtype)
    sets = job.eval_sets.items()
    scorers = {name: Scorer(name, own, objective, job.metrics, link) for name, own in sets}
    watched = tuple(map(Watched, (own.binned_like(data) for _, own in sets), watched_rows))
    program = Program(method, tuple(losses[1:]), bool(job.metrics))
    return Setup(job, program, rows, watched, first, link, scorers)
