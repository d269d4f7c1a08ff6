"""Gradient-boosted trees for any loss written in JAX."""

from jaxboost import objectives
from jaxboost.boosting.metrics import Metric
from jaxboost.boosting.monitor import Progress
from jaxboost.boosting.train import train
from jaxboost.data.dataset import Dataset
from jaxboost.model.model import Model, load
from jaxboost.objectives.derivatives import derivatives
from jaxboost.objectives.objective import Objective

__all__ = [
    "Dataset",
    "Metric",
    "Model",
    "Objective",
    "Progress",
    "derivatives",
    "load",
    "objectives",
    "train",
]
