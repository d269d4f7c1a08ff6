"""Running a pure function of a loss: in stages that all losses share, or as one program.

Both ways compute the same. Stages spare a new loss nearly all compilation, and cost a little in
each round. One program is compiled once that has added up to about what its compilation costs.
"""

import collections
import os
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import PyTree

from jaxboost.boosting.loss import BoundLoss
from jaxboost.training.compilation import stages, whole
from jaxboost.trees.kernels.portable import Portable

Result = TypeVar("Result")

_WAYS = ("auto", "stages", "whole")
_MAX_STAGED_SIZE = 1 << 22  # margins; stages keep more arrays alive than one program does
# These are estimates and not timings, so that a script does the same on every run.
_SECONDS_PER_CALL = 20e-6
_SECONDS_PER_CALL_AND_MARGIN = 0.3e-9
_SECONDS_TO_COMPILE = 1.5
_SECONDS_TO_COMPILE_PER_EQUATION = 0.01  # of the loss and its derivatives
_MAX_ACCOUNTS = 1024

# For each fit, down to the numbers in its loss: the seconds that its stages have cost.
_spent_on_stages: collections.Counter[int] = collections.Counter()


def _requested_way() -> str:
    way = os.environ.get("JAXBOOST_COMPILE") or "auto"
    if way not in _WAYS:
        raise ValueError(f"JAXBOOST_COMPILE must be one of {_WAYS}, not {way!r}")
    return way


def _can_use_stages(losses: list[BoundLoss]) -> bool:
    is_debugged = jax.config.jax_disable_jit or jax.debug_nans.value or jax.debug_infs.value
    has_cpu_kernels = bool(losses) and not isinstance(losses[0].kernels, Portable)
    return has_cpu_kernels and whole.is_on_first_cpu() and not is_debugged


def run_briefly(function: Callable[..., Result], *arguments: PyTree, size: int) -> Result:
    """Compute `function(*arguments)`, which is needed only a few times in a fit.

    The arguments are pytrees, whose structure must hold all else that compiled code depends on.
    `size` is the number of margins.
    """
    if _requested_way() != "whole" and _can_use_stages(stages.losses_in(arguments)):
        staged = stages.run(function, arguments, size)
        if staged is not None:
            return staged.result
    return whole.run(function, arguments, size, is_brief=True)


def run_rounds(function: Callable[..., Result], *arguments: PyTree, size: int) -> Result:
    """Compute `function(*arguments)` as `run_briefly` does, but in whichever way costs less.

    The first argument may be consumed.
    """
    way = _requested_way()
    losses = stages.losses_in(arguments)
    if way == "whole" or not _can_use_stages(losses):
        return whole.run(function, arguments, size, consumes_first=True)

    signature = whole.signature_of(function, arguments, size)
    loss = stages.frozen_loss(losses[0])
    account = hash((signature, loss.literal_bytes))
    price = _SECONDS_TO_COMPILE + _SECONDS_TO_COMPILE_PER_EQUATION * loss.n_equations
    is_worth_it = size > _MAX_STAGED_SIZE or _spent_on_stages[account] > price
    staged = None
    if way == "stages" or not (is_worth_it or whole.is_compiled(signature)):
        staged = stages.run(function, arguments, size)
    if staged is None:
        return whole.run(function, arguments, size, consumes_first=True)

    if len(_spent_on_stages) > _MAX_ACCOUNTS:
        _spent_on_stages.clear()
    seconds_per_call = _SECONDS_PER_CALL + _SECONDS_PER_CALL_AND_MARGIN * size
    _spent_on_stages[account] += staged.n_calls * seconds_per_call  # type: ignore[assignment]
    return staged.result
