"""Gradient-boosted trees for any loss written in JAX."""

import importlib
from typing import Any

from jaxboost import functional, objectives, trees
from jaxboost.boosting.parts import Combiner, Learner, Quadratic, Sampler, Step, UpdateRule
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Auto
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
from jaxboost.training.compilation import source
from jaxboost.training.freezing import Sums
from jaxboost.training.metrics.metric import Metric
from jaxboost.training.monitor import Progress
from jaxboost.training.train import train

__all__ = [
    "Ablation",
    "Adapter",
    "Auto",
    "Cart",
    "Combiner",
    "Dataset",
    "Learner",
    "Metric",
    "Model",
    "Objective",
    "Progress",
    "Quadratic",
    "Report",
    "Sampler",
    "Step",
    "Sums",
    "Sweep",
    "Tree",
    "UpdateRule",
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
    "trees",
]

source.remember_definitions()

# These import scikit-learn, which is optional and slow to import.
ESTIMATORS = ("JaxBoostClassifier", "JaxBoostRegressor")


def __getattr__(name: str) -> Any:
    if name in ESTIMATORS:
        return getattr(importlib.import_module("jaxboost.estimators"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *ESTIMATORS]
