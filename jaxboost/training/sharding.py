"""Running chunks with the training rows spread over a mesh.

Each device holds its share of the rows, and a copy of everything else.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxboost.boosting.combiners import Momentum
from jaxboost.boosting.task import State, Task
from jaxboost.data.bins import dense_columns, dense_rows, padded_size
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.bound import Shard
from jaxboost.training.chunks import (
    Carry,
    Chunk,
    ChunkRequest,
    EvalSet,
    Scoring,
    run_chunk,
    without_hyperparams,
)
from jaxboost.training.compilation import whole
from jaxboost.training.job import Job
from jaxboost.trees.kernels import formulation_for
from jaxboost.trees.kernels.portable import Portable


def spans_processes(mesh: Mesh | None) -> bool:
    """Tell whether a mesh has devices of other processes."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
    processes = set() if mesh is None else {device.process_index for device in mesh.devices.flat}
    if 1 < len(processes) < jax.process_count():
        raise ValueError("a mesh must have devices of every process, or of this one alone")
    return len(processes) > 1


def check_shardable(job: Job) -> None:
    objective, params = job.objective, job.params
    parts = {name: getattr(params, name) for name in ("update", "row_sampler", "leaf_solver")}
    parts["params_update"] = objective.params_update
    obstacles = [f"a function as {name}" for name, part in parts.items() if callable(part)]
    obstacles += [f"a class of your own as {name}" for name in params.user_objects]
    obstacles += ["a loss that couples rows"] * (objective.coupling != "row")
    if obstacles:
        raise ValueError(f"{obstacles[0]} needs all rows on one device, so it cannot use a mesh")
    if params.booster == "gblinear" or params.tree_method == "exact":
        raise ValueError("booster='gblinear' and tree_method='exact' cannot use a mesh")
    if job.data.bins.is_sparse:
        raise ValueError("a sparse matrix cannot be spread over a mesh")


def _row_numbers(mesh: Mesh, counts: list[int]) -> np.ndarray:
    """List, for each device, some of its own process's rows, and then -1."""
    owners = np.array([device.process_index * (len(counts) > 1) for device in mesh.devices.flat])
    shares: dict[int, np.ndarray] = {}
    for process, rows in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        places = np.flatnonzero(owners == process)
        shares |= dict(zip(places, np.array_split(rows, len(places)), strict=True))
    numbers = np.full((mesh.size, padded_size(max(map(len, shares.values())))), -1, np.int32)
    for place, rows in shares.items():
        numbers[place, : len(rows)] = rows
    return numbers.ravel()


def _fields_by_row(task: Task) -> tuple[str, ...]:
    """Name the fields of the state that have an entry for each row."""
    has_velocity = isinstance(task.algorithm.combiner, Momentum)
    return ("margins", "combiner") if has_velocity else ("margins",)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _StaticMesh:
    mesh: Mesh


def _run_on_shards(
    carry: Carry,
    request: ChunkRequest,
    task: Task,
    eval_sets: tuple[EvalSet, ...],
    scoring: Scoring,
    where: _StaticMesh,
) -> Chunk:
    axes = where.mesh.axis_names
    copied = functools.partial(jax.tree.map, lambda _: P())
    rows_first = functools.partial(jax.tree.map, lambda _: P(axes))
    rows_last = P(None, axes)

    state_specs = copied(carry.state)._replace(**dict.fromkeys(_fields_by_row(task), rows_last))
    carry_specs = Carry(state_specs, copied(carry.held_out))
    task_specs, rows = copied(task), task.loss.rows
    rows_specs = task_specs.loss.rows._replace(
        y=rows_first(rows.y),
        weight=rows_first(rows.weight),
        extras=rows_first(rows.extras),
        shard=rows_first(rows.shard),
    )
    columns_specs = task_specs.features.columns._replace(dense=rows_last)
    task_specs = dataclasses.replace(
        task_specs,
        features=task_specs.features._replace(columns=columns_specs),
        loss=task_specs.loss.with_rows(rows_specs),
    )
    everywhere: PyTree = P()
    return jax.shard_map(
        functools.partial(run_chunk, scoring=scoring),
        mesh=where.mesh,
        in_specs=(carry_specs, everywhere, task_specs, everywhere),
        out_specs=Chunk(everywhere, carry_specs, everywhere),
        check_vma=False,
    )(carry, request, task, eval_sets)


class OnMesh:
    """Where a fit's arrays lie, and how its chunks are run, in place of `OnOneDevice`."""

    def __init__(
        self,
        mesh: Mesh,
        data: Dataset,
        task: Task,
        eval_sets: tuple[EvalSet, ...],
        scoring: Scoring,
    ) -> None:
        axes = tuple(mesh.axis_names)
        self.mesh = Mesh(mesh.devices, axes)
        self.n_padded = data.n_padded
        self.scoring = scoring
        self.is_timed = not spans_processes(mesh)  # processes must agree on every chunk's length
        self.numbers = _row_numbers(mesh, getattr(data, "counts", [len(data)]))
        formulation = formulation_for(mesh.devices.flat[0].platform)

        rows = task.loss.rows
        loss = self._copied(task.loss.with_rows(rows.without_columns()))
        spread_rows = loss.rows._replace(
            y=self._spread(rows.y),
            weight=self._spread(rows.weight),
            extras=jax.tree.map(self._spread, rows.extras),
            shard=Shard(
                self._spread(np.arange(data.n_padded, dtype=np.int32)), axes, data.n_padded
            ),
        )
        kernels = Portable(formulation, axes, mesh.size)
        loss = dataclasses.replace(loss, rows=spread_rows, kernels=kernels)

        no_rows = dense_rows(np.zeros((0, 0), np.uint8))
        bins = self._copied(data.bins._replace(columns=dense_columns(None), by_row=no_rows))
        dense = self._spread(data.bins.columns.dense, 1, data.own_rows.start or 0)
        bins = bins._replace(columns=bins.columns._replace(dense=dense))
        self.task = dataclasses.replace(without_hyperparams(task), features=bins, loss=loss)
        self.eval_sets = tuple(
            eval_set._replace(
                loss=dataclasses.replace(eval_set.loss, kernels=Portable(formulation))
            )
            for eval_set in self._copied(eval_sets)
        )

    def _spread(self, array: ArrayLike, axis: int = 0, first_row: int = 0) -> jax.Array:
        """Give each device its rows. Padding is 0, and so has no weight."""
        on_host = np.asarray(array)

        def shard(index: PyTree) -> np.ndarray:
            numbers = self.numbers[index[axis]]
            part = on_host.take(np.maximum(numbers - first_row, 0), axis)
            np.moveaxis(part, axis, 0)[numbers < 0] = 0
            return part

        shape = (*on_host.shape[:axis], len(self.numbers), *on_host.shape[axis + 1 :])
        sharding = NamedSharding(self.mesh, P(*[None] * axis, self.mesh.axis_names))
        return jax.make_array_from_callback(shape, sharding, shard)

    def _gathered(self, spread: jax.Array) -> np.ndarray:
        """Bring margins back from the devices, in the order of the rows."""
        if not self.is_timed:
            spread = multihost_utils.process_allgather(spread, tiled=True)
        by_device = np.asarray(spread)
        is_row = self.numbers >= 0
        margins = np.zeros((len(by_device), self.n_padded), by_device.dtype)
        margins[:, self.numbers[is_row]] = by_device[:, is_row]
        return margins

    def _copied(self, tree: PyTree) -> PyTree:
        """Give each device a copy of every array."""

        def copy(array: ArrayLike) -> jax.Array:
            on_host = np.asarray(array)
            sharding = NamedSharding(self.mesh, P())
            return jax.make_array_from_callback(on_host.shape, sharding, lambda _: on_host.copy())

        return jax.tree.map(copy, tree)

    def _moved(self, carry: Carry, move_rows: PyTree, move_others: PyTree) -> Carry:
        names = _fields_by_row(self.task)
        by_row = {name: move_rows(getattr(carry.state, name)) for name in names}
        emptied: PyTree = dict.fromkeys(names)
        others = move_others(Carry(carry.state._replace(**emptied), carry.held_out))
        state: State = others.state._replace(**by_row)
        return Carry(state, others.held_out)

    def placed(self, carry: Carry) -> Carry:
        return self._moved(carry, functools.partial(self._spread, axis=1), self._copied)

    def fetched(self, carry: Carry) -> Carry:
        return self._moved(carry, self._gathered, jax.device_get)

    def run(self, carry: Carry, request: ChunkRequest) -> Chunk:
        fixed = (self.task, self.eval_sets, self.scoring, _StaticMesh(self.mesh))
        arguments = (carry, self._copied(request), *fixed)
        size = carry.state.margins.size // self.mesh.size
        return whole.run(_run_on_shards, arguments, size, consumes_first=True, is_spread=True)
