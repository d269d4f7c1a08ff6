"""Gradient-boosted trees for any loss written in JAX."""

from jaxboost import objectives
from jaxboost.boosting.metrics import Metric
from jaxboost.boosting.monitor import Progress
from jaxboost.boosting.train import train
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model, load
from jaxboost.objectives.derivatives import derivatives
from jaxboost.objectives.objective import Objective
from jaxboost.tools.adapter import Adapter
from jaxboost.tools.check import check
from jaxboost.tools.report import Report

__all__ = [
    "Adapter",
    "Dataset",
    "Metric",
    "Model",
    "Objective",
    "Progress",
    "Report",
    "check",
    "derivatives",
    "load",
    "objectives",
    "train",
]
