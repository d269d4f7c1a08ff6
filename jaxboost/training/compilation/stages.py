"""Running a function in stages, between which Python calls a small program for the loss."""

import contextlib
import dataclasses
import functools
import math
import operator
import pickle
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.native import disk_cache, executables, staging
from jaxboost.native.host import core_count
from jaxboost.objectives.bound import (
    ALL_TERMS,
    VALUE_ONLY,
    WITH_GRADIENT,
    FrozenLoss,
    LossParams,
    Margins,
    Rows,
)
from jaxboost.objectives.expansion import Expansion
from jaxboost.training.compilation import source, whole
from jaxboost.training.compilation.store import Store

_HESSIAN_PRODUCT = 0  # in place of a number of terms
# Up to so much arithmetic, computing all terms costs less than compiling a program for fewer. The
# value is needed in every round, and the gradient alone mostly before the first.
_MAX_SPARE_WORK = {VALUE_ONLY: 1e6, WITH_GRADIENT: 2e7}
_MAX_SMALL_SIZE = 1 << 15  # margins


@jax.tree_util.register_static
class _Request(NamedTuple):
    """What a stage asks of a loss."""

    loss: int  # its place among the function's arguments
    n_terms: int
    shape: tuple[int, ...]  # of the margins


def _shapes_of_terms(
    margins: Margins, params: LossParams, has_matrices: bool
) -> list[tuple[int, ...]]:
    n_outputs, n_rows = margins.shape
    curvature_shape = (n_outputs, *margins.shape) if has_matrices else margins.shape
    return [(n_rows,), margins.shape, curvature_shape, (len(params), n_rows)]


def _is_packed(margins: Margins | jax.ShapeDtypeStruct, has_matrices: bool) -> bool:
    """Tell whether the terms come as one array, which compiles sooner and runs a little slower."""
    return margins.size <= _MAX_SMALL_SIZE and not has_matrices


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """A `LossFunction` of which only the shapes of the results are known."""

    index: int
    has_matrices: bool
    has_open_loop: bool

    def expand_off_zero(
        self, rows: Rows, margins: Margins, params: LossParams, n_terms: int
    ) -> Expansion:
        shapes = _shapes_of_terms(margins, params, self.has_matrices)
        terms: list[PyTree]
        if _is_packed(margins, self.has_matrices):
            sizes = [math.prod(shape[:-1]) for shape in shapes]
            (packed,) = self._call(n_terms, [(sum(sizes), margins.shape[1])], rows, params, margins)
            starts = np.cumsum([0, *sizes])
            terms = [packed[starts[i] : starts[i + 1]].reshape(shapes[i]) for i in range(n_terms)]
        else:
            terms = self._call(n_terms, shapes[:n_terms], rows, params, margins)
        return Expansion(*terms, *[None] * (ALL_TERMS - n_terms))

    def hessian_product(
        self, rows: Rows, margins: Margins, params: LossParams, direction: Margins
    ) -> Margins:
        return self._call(_HESSIAN_PRODUCT, [margins.shape], rows, params, margins, direction)[0]

    def _call(
        self,
        n_terms: int,
        shapes: list[tuple[int, ...]],
        rows: Rows,
        params: LossParams,
        *margins: Margins,
    ) -> list[jax.Array]:
        request = _Request(self.index, n_terms, margins[0].shape)
        results = [jax.ShapeDtypeStruct(shape, margins[0].dtype) for shape in shapes]
        arrays = jax.tree.leaves((rows.y, rows.weight, rows.extras, rows.hyper, params, margins))
        return staging.outside_call(request, results, *arrays)


def _is_loss(node: object) -> bool:
    return isinstance(node, BoundLoss)


def losses_in(arguments: PyTree) -> list[BoundLoss]:
    return [node for node in jax.tree.leaves(arguments, _is_loss) if _is_loss(node)]


def frozen_loss(loss: BoundLoss) -> FrozenLoss:
    assert isinstance(loss.function, FrozenLoss)
    return loss.function


def without_losses(arguments: PyTree) -> PyTree:
    """Put placeholders for the losses, so that nothing is left by which two could differ."""
    nodes, structure = jax.tree.flatten(arguments, _is_loss)
    places = [place for place, node in enumerate(nodes) if _is_loss(node)]
    for index, place in enumerate(places):
        loss = nodes[place]
        placeholder = _Placeholder(index, loss.function.has_matrices, loss.function.has_open_loop)
        rows = loss.rows if loss.shares_hyper else loss.rows._replace(hyper={})
        nodes[place] = dataclasses.replace(loss, function=placeholder, rows=rows)
    return jax.tree.unflatten(structure, nodes)


def _answer(request: _Request, function: FrozenLoss, rows: Rows, per_call: PyTree) -> PyTree:
    """Compute what a stage asked for. A stage may have chosen some of the rows."""
    y, weight, extras, hyper, params, (margins, *direction) = per_call
    rows = rows._replace(y=y, weight=weight, extras=extras, hyper={**rows.hyper, **hyper})
    if request.n_terms == _HESSIAN_PRODUCT:
        return function.hessian_product(rows, margins, params, *direction)
    terms = function.expand_off_zero(rows, margins, params, request.n_terms)
    if not _is_packed(margins, function.has_matrices):
        return terms
    shapes = _shapes_of_terms(margins, params, has_matrices=False)
    pieces = [
        jnp.zeros(shape, margins.dtype) if term is None else term
        for term, shape in zip(terms, shapes, strict=True)
    ]
    return jnp.vstack(pieces)


def _loss_signature(
    loss: BoundLoss, request: _Request, is_brief: bool
) -> tuple[whole.Signature, list[jax.Array]]:
    """Describe the program that answers a request, and give its arguments that never change."""
    function, rows = frozen_loss(loss), loss.rows
    n_outputs, n_rows = request.shape
    n_terms = request.n_terms
    margins = jax.ShapeDtypeStruct(request.shape, rows.dtype)
    is_trained_on = request.loss == 0  # other sets are only ever scored
    # In a linked program XLA would drop spare terms that are not packed, and round otherwise.
    may_have_spares = is_trained_on and (is_brief or _is_packed(margins, function.has_matrices))
    if may_have_spares and function.work(rows, n_rows) < _MAX_SPARE_WORK.get(n_terms, 0):
        n_terms = ALL_TERMS

    def for_rows(column: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((n_rows, *column.shape[1:]), column.dtype)

    per_call = (
        *jax.tree.map(for_rows, (rows.y, rows.weight, rows.extras)),
        rows.hyper if loss.shares_hyper else {},
        loss.params,
        (margins, margins) if n_terms == _HESSIAN_PRODUCT else (margins,),
    )
    fixed = (function, rows.without_columns())
    arguments = (_Request(0, n_terms, request.shape), *fixed, per_call)
    signature = whole.signature_of(_answer, arguments, n_outputs * n_rows)
    return signature, jax.tree.leaves(fixed)


def _remembering(program: executables.Function) -> executables.Function:
    """Skip a call that repeats the last, as when a round begins where the last was checked."""
    last_arrays: Sequence[jax.Array] = ()
    last_results: Sequence[jax.Array] = ()

    def is_repeat(arrays: Sequence[jax.Array]) -> bool:
        # Margins that are still being computed are new, and waiting for them would cost time.
        if not last_arrays or not isinstance(arrays[-1], jax.Array) or not arrays[-1].is_ready():  # type: ignore[attr-defined]
            return False
        if last_arrays[-1].is_deleted() or not all(map(operator.is_, arrays[:-1], last_arrays)):
            return False
        return np.asarray(arrays[-1]).tobytes() == np.asarray(last_arrays[-1]).tobytes()

    def call(*arrays: jax.Array) -> Sequence[jax.Array]:
        nonlocal last_arrays, last_results
        if not is_repeat(arrays):
            last_results = program(*arrays)
            last_arrays = arrays if isinstance(arrays[-1], jax.Array) else ()
        return last_results

    return call


class _LossPrograms(dict[Hashable, executables.Function]):
    """The programs that answer a plan's requests. Each is compiled when it is first called for."""

    def __init__(self, losses: list[BoundLoss], is_brief: bool, is_traced: bool = False) -> None:
        self._is_brief = is_brief
        self._losses = losses
        self._is_traced = is_traced
        self._programs: dict[Hashable, executables.Function] = {}  # one can serve many requests

    def __missing__(self, request: _Request) -> executables.Function:
        signature, fixed = _loss_signature(self._losses[request.loss], request, self._is_brief)
        if self._is_traced:
            self[request] = lambda *arrays: jax.tree.leaves(signature.of_arrays(*fixed, *arrays))
        else:
            key = (request.loss, signature)
            if key not in self._programs:
                program = functools.partial(
                    whole.program_for(signature, whole.loss_programs).function, *fixed
                )
                is_small = math.prod(request.shape) <= _MAX_SMALL_SIZE
                self._programs[key] = _remembering(program) if is_small else program
            self[request] = self._programs[key]
        return self[request]


class _Staged(NamedTuple):
    plan: staging.Plan
    stages: list[executables.Executable]
    result_structure: PyTree


plans: Store[_Staged | None] = Store(36)


def _load(key: str) -> _Staged | None:
    payload = disk_cache.read(key)
    if payload is None:
        return None
    try:
        plan, stage_keys, result_structure = pickle.loads(payload)
    except (AttributeError, ImportError):  # a user's class of state has moved
        return None
    with ThreadPoolExecutor(core_count()) as pool:
        stages = [stage for stage in pool.map(executables.load, stage_keys) if stage]
    return _Staged(plan, stages, result_structure) if len(stages) == len(stage_keys) else None


def _cut(signature: whole.Signature) -> tuple[staging.Plan, list[staging.Source], PyTree]:
    """Trace a function and cut it into stages. Also gives the structure of its result."""
    traced, shapes = jax.make_jaxpr(signature.of_arrays, return_shape=True)(*signature.shapes)
    return *staging.cut(traced), jax.tree.structure(shapes)


def _compile(signature: whole.Signature) -> _Staged | None:
    try:
        plan, sources, result_structure = _cut(signature)
    except NotImplementedError:
        return None  # a user's part differentiates or batches the loss, or has a side effect
    # Lowering needs Python, but XLA can compile earlier stages meanwhile.
    with ThreadPoolExecutor(core_count()) as pool:
        compiling = [
            pool.submit(executables.compile_lowered, executables.lower(*source), signature.options)
            for source in sources
        ]
    return _Staged(plan, [stage.result() for stage in compiling], result_structure)


def _load_or_compile(signature: whole.Signature) -> _Staged | None:
    key = source.key_for(signature)
    staged = _load(key) if key else None
    if staged is not None:
        return staged
    staged = _compile(signature)
    if key and staged and all(stage.key for stage in staged.stages):
        stage_keys = [stage.key for stage in staged.stages]
        with contextlib.suppress(AttributeError, pickle.PicklingError):  # or it has no name
            disk_cache.write(key, pickle.dumps((staged.plan, stage_keys, staged.result_structure)))
    return staged


class Runner:
    """A function's stages, with the programs for its losses."""

    def __init__(self, staged: _Staged, losses: _LossPrograms, shared: PyTree) -> None:
        self._staged = staged
        self._functions = [stage.function for stage in staged.stages]
        self._losses = losses
        self._arrays = jax.tree.leaves(shared)
        self.n_calls = 0

    def __call__(self, *last_arrays: ArrayLike) -> PyTree:
        """Compute the function, with other arrays in place of the last of its arguments."""
        arrays: list[PyTree] = [*self._arrays[: len(self._arrays) - len(last_arrays)], *last_arrays]
        results, n_calls = staging.run(self._staged.plan, self._functions, self._losses, arrays)
        self.n_calls += n_calls
        return jax.tree.unflatten(self._staged.result_structure, results)


def runner_for(
    function: Callable[..., PyTree], arguments: PyTree, size: int, is_brief: bool
) -> Runner | None:
    """Find or compile the stages of `function(*arguments)`; None if it cannot be cut into any."""
    shared = without_losses(arguments)
    signature = whole.signature_of(function, shared, size)
    staged = plans.get(signature, lambda: _load_or_compile(signature))
    return (
        None
        if staged is None
        else Runner(staged, _LossPrograms(losses_in(arguments), is_brief), shared)
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Linked:
    """A function whose stages are to be joined, with its losses, into one program."""

    function: Callable[..., PyTree]


def run_linked(arguments: PyTree, linked: Linked) -> PyTree:
    """Compute `linked.function(*arguments)` under `jit`, to the same bits as `run` does."""
    shared = without_losses(arguments)
    plan, sources, result_structure = _cut(whole.signature_of(linked.function, shared, 0))
    losses = _LossPrograms(losses_in(arguments), is_brief=False, is_traced=True)
    functions = [source.function for source in sources]
    results = staging.link(plan, functions, losses, jax.tree.leaves(shared))
    return jax.tree.unflatten(result_structure, results)
