"""Running a pure function of a loss: in stages that all losses share, or as one program.

Stages spare a new loss nearly all compilation, and cost a little in each round. Once that has added
up to about what compiling costs, they are linked with the loss into one program, which gives the
same bits. Accelerators, meshes and large data always get one program, which is not cut at all.
"""

import collections
import contextlib
import operator
import os
from collections.abc import Callable
from typing import TypeVar

from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.training.compilation import source, stages, whole
from jaxboost.trees.kernels.portable import Portable

Result = TypeVar("Result")

_WAYS = ("auto", "stages", "whole")
_MAX_STAGED_SIZE = 1 << 19  # margins; stages keep more arrays alive than an uncut program does
# These are estimates and not timings, so that a script does the same on every run.
_SECONDS_PER_CALL = 45e-6
_SECONDS_PER_CALL_AND_MARGIN = 0.7e-9
_SECONDS_TO_LINK = 1.5
_SECONDS_TO_LINK_PER_EQUATION = 0.01  # of the loss and its derivatives
_MAX_ACCOUNTS = 1024

# For each kind of fit, down to the numbers in its loss: the seconds that stages have cost.
_spent_on_stages: collections.defaultdict[int, float] = collections.defaultdict(float)
_patches: list[object] = []  # under which the programs in memory were compiled


def forget_if_patched() -> None:
    """Drop the programs in memory if the package's code has changed since they were compiled."""
    patches = source.patches()
    if len(patches) != len(_patches) or not all(map(operator.is_, patches, _patches)):
        _patches[:] = patches
        for store in (stages.plans, whole.programs, whole.loss_programs, whole.jitted):
            store.clear()


def _requested_way() -> str:
    way = os.environ.get("JAXBOOST_COMPILE") or "auto"
    if way not in _WAYS:
        raise ValueError(f"JAXBOOST_COMPILE must be one of {_WAYS}, not {way!r}")
    return way


def _can_use_stages(loss: BoundLoss, size: int) -> bool:
    has_cpu_kernels = not isinstance(loss.kernels, Portable)
    return size <= _MAX_STAGED_SIZE and has_cpu_kernels and whole.compiles_ahead()


def _brief_runner(
    function: Callable[..., PyTree], loss: BoundLoss, others: PyTree, size: int
) -> stages.Runner | None:
    if not _can_use_stages(loss, size):
        return None
    return stages.runner_for(function, (loss, *others), size, is_brief=True)


def run_briefly(
    function: Callable[..., Result], loss: BoundLoss, *others: PyTree, size: int
) -> Result:
    """Compute `function(loss, *others)`, which is needed only a few times in a fit.

    The arguments are pytrees, whose structure must hold all else that compiled code depends on.
    `size` is the number of margins.
    """
    arguments = (loss, *others)
    runner = _brief_runner(function, loss, others, size)
    return whole.run(function, arguments, size) if runner is None else runner()


def of_arrays(
    function: Callable[..., Result], loss: BoundLoss, *examples: ArrayLike, size: int
) -> Callable[..., Result]:
    """Give `run_briefly` as a function of arrays like the examples, which is quicker to call."""
    runner = _brief_runner(function, loss, examples, size)
    return runner or (lambda *arrays: whole.run(function, (loss, *arrays), size))


def run_rounds(
    function: Callable[..., Result], first: PyTree, *others: PyTree, size: int
) -> Result:
    """Compute `function(first, *others)` in whichever way costs less. It may consume `first`."""
    way = _requested_way()
    arguments = (first, *others)
    loss = stages.losses_in(arguments)[0]
    if not _can_use_stages(loss, size):
        return whole.run(function, arguments, size, consumes_first=True)

    linked_arguments = (arguments, stages.Linked(function))
    linked = whole.signature_of(stages.run_linked, linked_arguments, size)
    frozen = stages.frozen_loss(loss)
    account = hash((linked, frozen.literal_bytes))
    price = _SECONDS_TO_LINK + _SECONDS_TO_LINK_PER_EQUATION * frozen.n_equations
    is_worth_linking = _spent_on_stages[account] > price or whole.is_compiled(linked)
    if way == "whole" or (way == "auto" and is_worth_linking):
        with contextlib.suppress(NotImplementedError):  # if it has no stages
            return whole.run(stages.run_linked, linked_arguments, size)

    runner = stages.runner_for(function, arguments, size, is_brief=False)
    if runner is None:
        return whole.run(function, arguments, size, consumes_first=True)
    result = runner()
    if len(_spent_on_stages) > _MAX_ACCOUNTS:
        _spent_on_stages.clear()
    seconds_per_call = _SECONDS_PER_CALL + _SECONDS_PER_CALL_AND_MARGIN * size
    _spent_on_stages[account] += runner.n_calls * seconds_per_call
    return result
