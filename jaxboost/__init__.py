"""Gradient-boosted trees for any loss written in JAX."""

import importlib
from typing import Any

from jaxboost import functional, objectives
from jaxboost.boosting.metrics import Metric
from jaxboost.boosting.monitor import Progress
from jaxboost.boosting.parts import Sums
from jaxboost.boosting.train import train
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model, load
from jaxboost.native.thread_pool import limit_threads
from jaxboost.objectives.derivatives import derivatives
from jaxboost.objectives.objective import Objective
from jaxboost.studies.ablate import ablate
from jaxboost.studies.ablation import Ablation
from jaxboost.studies.cart import Cart, cart
from jaxboost.studies.sweep import Sweep, sweep
from jaxboost.tools.adapter import Adapter
from jaxboost.tools.check import check
from jaxboost.tools.report import Report

__all__ = [
    "Ablation",
    "Adapter",
    "Cart",
    "Dataset",
    "Metric",
    "Model",
    "Objective",
    "Progress",
    "Report",
    "Sums",
    "Sweep",
    "ablate",
    "cart",
    "check",
    "derivatives",
    "functional",
    "limit_threads",
    "load",
    "objectives",
    "sweep",
    "train",
]

# These import scikit-learn, which is optional and slow to import.
ESTIMATORS = ("JaxBoostClassifier", "JaxBoostRegressor")


def __getattr__(name: str) -> Any:
    if name in ESTIMATORS:
        return getattr(importlib.import_module("jaxboost.estimators"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *ESTIMATORS]
