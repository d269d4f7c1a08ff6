"""Boosting as pure functions, for `jit`, `vmap` and `grad`. See `docs/functional.md`."""

from jaxboost.boosting.parts import Round
from jaxboost.boosting.task import State
from jaxboost.functional.ensemble import Binned, Ensemble, binned, predict, to_model
from jaxboost.functional.fitting import collect, constrain, fit, init, step
from jaxboost.functional.task import Task, prepare

__all__ = [
    "Binned",
    "Ensemble",
    "Round",
    "State",
    "Task",
    "binned",
    "collect",
    "constrain",
    "fit",
    "init",
    "predict",
    "prepare",
    "step",
    "to_model",
]
