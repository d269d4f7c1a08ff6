"""What a fit needs before its first round. Fits that differ only in `Settings` can share it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import inputs, start
from jaxboost.boosting.chunks import Carried, Order, Program, Watched, run_chunk
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.evaluation import Scorer, device_columns, device_metrics
from jaxboost.boosting.features import for_growth, for_routing
from jaxboost.boosting.job import Job
from jaxboost.boosting.loss_params import params_rule
from jaxboost.boosting.method import Method, method_for
from jaxboost.boosting.metrics import LOSS
from jaxboost.boosting.origin import margins_of, origin, position_of
from jaxboost.boosting.sharding import OnMesh, check_shardable
from jaxboost.boosting.step import State, first_past
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import Contents
from jaxboost.model.link import FrozenLink
from jaxboost.model.model import Model
from jaxboost.native.host import require_memory
from jaxboost.objectives import bound
from jaxboost.objectives.bound import FrozenLoss, Rows
from jaxboost.objectives.screening import screen


class OnOneDevice(NamedTuple):
    """Where a fit's arrays lie, and how its chunks are run. `sharding.OnMesh` is the other way."""

    program: Program
    rows: Rows
    features: Any
    watched: tuple[Watched, ...]
    is_timed: bool = True  # whether a chunk's length may depend on the clock

    def placed(self, carried: Carried) -> Carried:
        # Chunks consume their state, so it is made of copies.
        return jax.tree.map(jnp.array, carried)

    def fetched(self, carried: Carried) -> Carried:
        return jax.tree.map(np.array, carried)

    def run(self, carried: Carried, order: Order) -> Any:
        size, arguments = (
            carried[0].position.margins.size,
            (carried, order, self.rows, self.features, self.watched),
        )
        return run_compiled(run_chunk, self.program, *arguments, size=size, donates=True)


class Setup(NamedTuple):
    job: Job
    program: Program
    features: Any
    rows: Rows
    watched: tuple[Watched, ...]
    first: Contents  # the model to which rounds are added
    link: FrozenLink | None
    scorers: dict[str, Scorer]
    devices: OnOneDevice | OnMesh

    def first_state(self) -> Carried:
        """In NumPy arrays."""
        earlier, job = Model(self.first), self.job
        position, *watched = (
            position_of(earlier, own, job.params.momentum != 0)
            for own in (job.data, *job.eval_sets.values())
        )
        fields = (np.int32(earlier.n_rounds), earlier.intercept, position, self.first.params[-1])
        weights = self.first.weights.sum(axis=0)
        past = first_past(
            self.devices.program.method, self.devices.features, position.margins, weights
        )
        return State._make((*fields, self.first.memory, past)), tuple(watched)


def bind(job: Job, sets: list[Dataset]) -> tuple[list[FrozenLoss], list[Rows]]:
    """The loss and rows of each set. A loss for single rows is the same for all."""
    losses: list[FrozenLoss] = []
    all_rows, objective = [], job.objective
    for data in sets:
        weight = inputs.loss_weights(data, job.params.scale_pos_weight)
        wanted = job.params.names_taken(sets[0].extras)
        rows = bound.make_rows(objective, data, weight, sets, job.dtype, wanted)
        is_known = losses and rows.groups is None
        needs_curvature = data is job.data and job.params.update != "gradient"
        losses.append(losses[0] if is_known else bound.freeze(objective, rows, needs_curvature))
        screen(objective, losses[-1], data, rows)
        all_rows.append(rows)
    return losses, all_rows


def _require_memory(method: Method, data: Dataset, n_cells: int, n_outputs: int) -> None:
    """A lower bound: the margins and their derivatives, one tree's histograms, and the nodes."""
    width = n_outputs if method.shares_trees else 1
    curvatures = n_outputs**2 if method.loss.has_matrices else n_outputs
    by_row = 4 * data.n_padded * (2 * n_outputs + curvatures)
    by_cell = 16 * width * n_cells * (method.limits.leaves or method.limits.depth + 1)
    by_node = 20 * method.n_nodes(data.n_padded) * method.n_parallel * (method.dart_rounds or 1)
    require_memory(
        by_row + by_cell + by_node, f"a fit of {len(data):,} rows and {n_outputs:,} outputs"
    )


def set_up(job: Job, mesh: Any = None) -> Setup:
    """This, and the fits that use it, must run inside `jax.enable_x64` if the job is in float64."""
    objective, params, data = job[:3]
    if mesh is not None:
        check_shardable(job)
    losses, all_rows = bind(job, [data, *job.eval_sets.values()])
    rule, optimiser_state = params_rule(objective, data, all_rows[0])
    method = method_for(objective, params, losses[0], rule, all_rows[0], data)
    rows, *watched_rows = jax.device_put(all_rows)
    features = for_growth(params, data, job.dtype)
    _require_memory(method, data, getattr(features, "n_cells", 0), objective.n_outputs)
    first = origin(objective, params, method, data, rows, job.init_model)
    if not first.memory or not method.update.can_use(first.memory[0]):
        problem, earlier = method.problem(rows, jax.device_put(first.params[-1])), Model(first)
        margins = margins_of(earlier, data, earlier.n_rounds)
        memory = start.first_memory(method.update, problem, margins)
        first = first._replace(memory=(memory, *(first.memory[1:] or optimiser_state)))
    method = dataclasses.replace(method, update=method.update.specialised(first.memory[0]))

    link = first.link and FrozenLink(first.link, objective.params, objective.n_outputs, job.dtype)
    sets = job.eval_sets.items()
    scorers = {name: Scorer(name, own, objective, job.metrics, link) for name, own in sets}
    metrics = device_metrics(job.metrics, link)
    watched = tuple(
        Watched(
            for_routing(params, own, data, job.dtype),
            own_rows,
            device_columns(own, metrics, link, job.dtype),
        )
        for (_, own), own_rows in zip(sets, watched_rows, strict=True)
    )
    stops_on = job.watched if job.watched in dict(metrics.means) else LOSS
    keeps_margins = len(metrics.means) < len(job.metrics)
    program = Program(method, tuple(losses[1:]), metrics, stops_on, keeps_margins)
    devices: Any = OnOneDevice(program, rows, features, watched)
    if mesh is not None:
        devices = OnMesh(mesh, job, program, rows, watched)
    return Setup(job, program, features, rows, watched, first, link, scorers, devices)
