"""Running chunks with the training rows spread over a mesh. Every device has all else whole."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxboost.boosting.chunks import Carried, Order, Program, Watched, run_chunk
from jaxboost.boosting.compilation import run_compiled
from jaxboost.boosting.job import Job
from jaxboost.data.bins import dense_columns, dense_rows, padded_size
from jaxboost.objectives.bound import Shard
from jaxboost.trees.kernels import formulation_for
from jaxboost.trees.kernels.portable import Portable


def spans_processes(mesh: Any) -> bool:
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
    obstacles = [f"a function as {name}" for name, own in parts.items() if callable(own)]
    obstacles += ["a loss that couples rows"] * (objective.coupling != "row")
    if obstacles:
        raise ValueError(f"{obstacles[0]} needs all rows on one device, so it cannot use a mesh")
    if params.booster == "gblinear" or params.tree_method == "exact":
        raise ValueError("booster='gblinear' and tree_method='exact' cannot use a mesh")
    if job.data.bins.is_sparse:
        raise ValueError("a sparse matrix cannot be spread over a mesh")


def _row_numbers(mesh: Mesh, counts: list[int]) -> np.ndarray:
    """For each device, some of its own process's rows, and then -1."""
    owners = np.array([own.process_index * (len(counts) > 1) for own in mesh.devices.flat])
    shares: dict[int, np.ndarray] = {}
    for process, rows in enumerate(np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])):
        places = np.flatnonzero(owners == process)
        shares |= dict(zip(places, np.array_split(rows, len(places)), strict=True))
    numbers = np.full((mesh.size, padded_size(max(map(len, shares.values())))), -1, np.int32)
    for place, rows in shares.items():
        numbers[place, : len(rows)] = rows
    return numbers.ravel()


def _run(static: Any, carried: Carried, *arguments: Any) -> Any:
    program, mesh = static

    def spec(array: Any) -> Any:
        return P(*[None] * (array.ndim - 1), mesh.axis_names)

    whole = functools.partial(jax.tree.map, lambda _: P())
    (state, watched), (order, rows, bins, sets) = carried, arguments
    of_carried = whole(state)._replace(position=jax.tree.map(spec, state.position)), whole(watched)
    by_row = jax.tree.map(lambda _: P(mesh.axis_names), rows)
    of_rows = whole(rows)._replace(
        y=by_row.y, weight=by_row.weight, extras=by_row.extras, shard=by_row.shard
    )
    of_bins = whole(bins)
    of_bins = of_bins._replace(columns=of_bins.columns._replace(dense=spec(bins.columns.dense)))
    return jax.shard_map(
        functools.partial(run_chunk, program),
        mesh=mesh,
        in_specs=(of_carried, P(), of_rows, of_bins, P()),
        out_specs=(P(), of_carried, P()),
        check_vma=False,
    )(carried, order, rows, bins, sets)


class OnMesh:
    """Where a fit's arrays lie, and how its chunks are run, in place of `OnOneDevice`."""

    def __init__(
        self, mesh: Mesh, job: Job, program: Program, rows: Any, watched: tuple[Watched, ...]
    ) -> None:
        data, axes = job.data, tuple(mesh.axis_names)
        self.mesh, self.n_padded = Mesh(mesh.devices, axes), data.n_padded
        self.is_timed = not spans_processes(mesh)  # processes must agree on every chunk's length
        self.numbers = _row_numbers(mesh, getattr(data, "counts", [len(data)]))
        kernels = Portable(formulation_for(mesh.devices.flat[0].platform), axes, mesh.size)
        self.program = program._replace(method=dataclasses.replace(program.method, kernels=kernels))
        y, weight, extras = jax.tree.map(self._spread, rows[:3])
        shard = Shard(self._spread(np.arange(data.n_padded, dtype=np.int32)), axes, data.n_padded)
        whole = self._copied(rows._replace(y=None, weight=None, extras=None))
        self.rows = whole._replace(y=y, weight=weight, extras=extras, shard=shard)
        layout = data.bins._replace(
            columns=dense_columns(None), by_row=dense_rows(np.zeros((0, 0), "u1"))
        )
        dense = self._spread(data.bins.columns.dense, 1, data.own_rows.start or 0)
        layout, self.watched = self._copied((layout, watched))
        self.features = layout._replace(columns=layout.columns._replace(dense=dense))

    def _spread(self, array: Any, axis: int = 0, first_row: int = 0) -> jax.Array:
        """Padding is 0, and so has no weight."""
        array = np.asarray(array)

        def shard(index: Any) -> np.ndarray:
            numbers = self.numbers[index[axis]]
            part = array.take(np.maximum(numbers - first_row, 0), axis)
            np.moveaxis(part, axis, 0)[numbers < 0] = 0
            return part

        shape = (*array.shape[:axis], len(self.numbers), *array.shape[axis + 1 :])
        sharding = NamedSharding(self.mesh, P(*[None] * axis, self.mesh.axis_names))
        return jax.make_array_from_callback(shape, sharding, shard)

    def _copied(self, tree: Any) -> Any:
        def copied(array: Any) -> jax.Array:
            own, sharding = np.asarray(array), NamedSharding(self.mesh, P())
            return jax.make_array_from_callback(own.shape, sharding, lambda _: own.copy())

        return jax.tree.map(copied, tree)

    def placed(self, carried: Any) -> Carried:
        position = jax.tree.map(lambda own: self._spread(own, 1), carried[0].position)
        state, watched = self._copied((carried[0]._replace(position=None), carried[1]))
        return state._replace(position=position), watched

    def fetched(self, carried: Any) -> Carried:
        def in_order(spread: jax.Array) -> np.ndarray:
            found = np.asarray(
                spread if self.is_timed else multihost_utils.process_allgather(spread, True)
            )
            margins = np.zeros((len(found), self.n_padded), found.dtype)
            margins[:, self.numbers[self.numbers >= 0]] = found[:, self.numbers >= 0]
            return margins

        state, watched = jax.device_get((carried[0]._replace(position=None), carried[1]))
        return state._replace(position=jax.tree.map(in_order, carried[0].position)), watched

    def run(self, carried: Carried, order: Order) -> Any:
        arguments = (carried, self._copied(order), self.rows, self.features, self.watched)
        size = carried[0].position.margins.size // self.mesh.size
        return run_compiled(_run, (self.program, self.mesh), *arguments, size=size, donates=True)
