"""Everything that a fit needs before its first round."""

from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.loss_params import NoParams, OptimiserState
from jaxboost.boosting.parts import HeldOut
from jaxboost.boosting.task import Algorithm, Task, init
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Traits
from jaxboost.data.dataset import Dataset
from jaxboost.model.contents import Contents
from jaxboost.model.link import FrozenLink
from jaxboost.model.model import Model
from jaxboost.native.host import require_memory
from jaxboost.objectives import bound
from jaxboost.objectives.screening import screen
from jaxboost.training import algorithm, inputs, memory, start
from jaxboost.training.algorithm import Layout
from jaxboost.training.chunks import Carry, EvalSet, OnOneDevice, Scoring
from jaxboost.training.compilation import forget_if_patched
from jaxboost.training.evaluation import Scorer, device_columns, device_metrics
from jaxboost.training.features import for_growth, for_routing
from jaxboost.training.freezing import Sizes, freeze_params_rule
from jaxboost.training.job import Job
from jaxboost.training.metrics.metric import LOSS
from jaxboost.training.origin import held_out_start, margins_of, origin
from jaxboost.training.schedules import hyperparams_of
from jaxboost.training.sharding import OnMesh, check_shardable
from jaxboost.trees.kernels import choose_kernels, exact_kernels, on_cpu

_SHARED_DEPTH = 8  # all depths up to this one share compiled code


class Prepared(NamedTuple):
    """A fit that is ready to run. Fits that differ only in their `Hyperparams` can share one."""

    job: Job
    task: Task
    eval_sets: tuple[EvalSet, ...]
    scoring: Scoring
    tree: Tree  # the usual learner, which sets the sizes of any other
    layout: Layout
    first: Contents  # the model to which rounds are added
    traits: Traits
    update_state: PyTree
    optimiser_state: OptimiserState
    link: FrozenLink | None
    scorers: dict[str, Scorer]  # of the evaluation sets, for metrics that run on the host
    devices: OnOneDevice | OnMesh

    def first_carry(self) -> Carry:
        """Make the state before the first round, and the margins of the evaluation sets."""
        job, earlier = self.job, Model(self.first)
        has_momentum = job.params.momentum != 0
        training = held_out_start(earlier, job.data, has_momentum)
        held_out: tuple[HeldOut, ...] = tuple(
            held_out_start(earlier, data, has_momentum) for data in job.eval_sets.values()
        )
        intercept, placed = jax.device_put((earlier.intercept, training))
        state = init(
            self.task,
            intercept,
            placed.margins,
            placed.velocity,
            self.optimiser_state,
            self.update_state,
        )
        if job.params.booster == "gblinear":
            state = state._replace(learner=self.first.weights.sum(axis=0))
        return Carry(state, held_out)


def bind(job: Job, sets: list[Dataset]) -> list[BoundLoss]:
    """Bind the loss to each set's rows, which stay in NumPy arrays."""
    objective, params = job.objective, job.params
    kernels = exact_kernels() if params.tree_method == "exact" else choose_kernels()
    wanted = params.names_taken(sets[0].extras)
    functions = (params.update, params.row_sampler, params.leaf_solver, objective.params_update)
    shares_hyper = any(map(callable, functions)) or bool(params.user_objects)
    loss_params = bound.first_params(objective, job.dtype)
    losses: list[BoundLoss] = []
    for data in sets:
        weight = inputs.loss_weights(data, params.scale_pos_weight)
        rows = bound.make_rows(objective, data, weight, sets, job.dtype, wanted)
        if losses and rows.groups is None:
            function = losses[0].function  # a loss for single rows is the same for every set
        else:
            needs_curvature = data is job.data and (params.update != "gradient" or job.is_released)
            function = bound.freeze(objective, rows, needs_curvature, not job.is_released)
        assert isinstance(function, bound.FrozenLoss)
        screen(objective, function, data, rows)
        losses.append(BoundLoss(function, rows, loss_params, kernels, shares_hyper))  # type: ignore[arg-type]
    return losses


def _depth_to_compile(job: Job, shares_depths: bool) -> int:
    """Choose the depth to make room for. Spare room costs little, unless every tree is kept."""
    params = job.params
    keeps_many_trees = params.booster == "dart" or params.num_parallel_tree > 1
    if not shares_depths or keeps_many_trees or params.learner or not on_cpu() or job.is_released:
        return int(params.max_depth)
    return max(int(params.max_depth), _SHARED_DEPTH)


def _require_memory(job: Job, tree: Tree, loss: BoundLoss, n_cells: int) -> None:
    """Refuse a fit whose derivatives, histograms and nodes alone would not fit in memory."""
    data, params, n_outputs = job.data, job.params, job.objective.n_outputs
    width = n_outputs if tree.shares_trees else 1
    n_curvatures = n_outputs**2 if loss.function.has_matrices else n_outputs
    for_rows = 4 * data.n_padded * (2 * n_outputs + n_curvatures)
    for_cells = 16 * width * n_cells * (tree.limits.leaves or tree.limits.depth + 1)
    n_rounds_kept = params.n_estimators + 1 if params.booster == "dart" else 1
    for_nodes = 20 * tree.n_nodes(data.n_padded) * params.num_parallel_tree * n_rounds_kept
    what = f"a fit of {len(data):,} rows and {n_outputs:,} outputs"
    require_memory(for_rows + for_cells + for_nodes, what)


def prepare(job: Job, mesh: Mesh | None = None, shares_depths: bool = True) -> Prepared:
    """Freeze the loss, bin the data, choose the parts, and find where the fit starts.

    This, and the fits that use it, must run inside `jax.enable_x64` if the job is in float64.
    """
    objective, params, data = job.objective, job.params, job.data
    forget_if_patched()
    if mesh is not None:
        check_shardable(job)
    host_losses = bind(job, [data, *job.eval_sets.values()])
    sizes = Sizes(host_losses[0].rows, len(data), objective.n_outputs)
    has_matrices = host_losses[0].function.has_matrices
    depth = _depth_to_compile(job, shares_depths and mesh is None)
    tree = algorithm.make_tree(objective, params, data.schema, sizes, has_matrices, depth)
    layout = algorithm.layout_of(params, tree)
    learner = algorithm.make_learner(params, tree)
    sampler = algorithm.make_sampler(params, sizes)
    combiner = algorithm.make_combiner(params, tree, sizes)
    params_rule, optimiser_state = freeze_params_rule(objective, data, sizes.rows)

    loss, *held_out_losses = jax.device_put(host_losses)
    features = for_growth(params, data, job.dtype)
    _require_memory(job, tree, loss, getattr(features, "n_cells", 0))

    # Where the fit starts. What "auto" finds there decides its rule, so its memory comes first.
    # Any other rule must exist before its state can be made.
    first = origin(job, layout, loss, params_rule)
    loss = loss.with_params(jax.device_put(first.params[-1]))
    margins = margins_of(Model(first), data, first.n_rounds)
    initial = memory.Memory(Traits(), None, optimiser_state)
    if params.auto:
        traits, trust_state = start.survey(params.auto, loss, margins)
        initial = memory.restored(first.memory, memory.Memory(traits, trust_state, optimiser_state))

    is_averaged = params.num_parallel_tree > 1
    has_one_loss = isinstance(params_rule, NoParams)
    knows_loss_before = has_one_loss and not (combiner.moves_margins or is_averaged)
    update = algorithm.make_update(params, sizes, initial.traits, knows_loss_before)
    parts = Algorithm(
        update, sampler, learner, combiner, params_rule, int(params.num_parallel_tree)
    )
    rounds = range(first.n_rounds, first.n_rounds + min(params.n_estimators, 1))
    task = Task(features, loss, hyperparams_of(params, job.dtype, rounds, 1), parts)
    task = algorithm.with_user_parts_frozen(task, params, margins, optimiser_state)
    if not params.auto:
        update_state = start.first_update_state(task.algorithm.update, loss, margins)
        initial = memory.restored(first.memory, initial._replace(update_state=update_state))
    first = first._replace(memory=memory.flattened(initial))

    link = first.link and FrozenLink(first.link, objective.params, objective.n_outputs, job.dtype)
    metrics = device_metrics(job.metrics, link)
    eval_sets = tuple(
        EvalSet(
            columns=for_routing(params, held_out, data, job.dtype),
            loss=held_out_loss,
            metric_columns=device_columns(held_out, metrics, link, job.dtype),
        )
        for held_out, held_out_loss in zip(job.eval_sets.values(), held_out_losses, strict=True)
    )
    scoring = Scoring(
        metrics=metrics,
        stops_on=job.watched if job.watched in dict(metrics.means) else LOSS,
        keeps_margins=len(metrics.means) < len(job.metrics),
    )
    devices: OnOneDevice | OnMesh = OnOneDevice(task, eval_sets, scoring)
    if mesh is not None:
        devices = OnMesh(mesh, data, task, eval_sets, scoring)
    return Prepared(
        job=job,
        task=task,
        eval_sets=eval_sets,
        scoring=scoring,
        tree=tree,
        layout=layout,
        first=first,
        traits=initial.traits,
        update_state=initial.update_state,
        optimiser_state=initial.optimiser_state,
        link=link,
        scorers={
            name: Scorer(name, held_out, objective, job.metrics, link)
            for name, held_out in job.eval_sets.items()
        },
        devices=devices,
    )
