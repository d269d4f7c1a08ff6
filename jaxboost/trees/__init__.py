"""Growing, storing and predicting with single trees.

The names here are what a splitter or a frontier of your own is written with.
"""

from jaxboost.trees.frontiers import DepthFirstTiles, Frontier, PriorityQueue, make_plan
from jaxboost.trees.kernels.layout import BestCandidate, Capacity
from jaxboost.trees.splitters import Exact, FusedHistogram, Histogram, Splitter

__all__ = [
    "BestCandidate",
    "Capacity",
    "DepthFirstTiles",
    "Exact",
    "Frontier",
    "FusedHistogram",
    "Histogram",
    "PriorityQueue",
    "Splitter",
    "make_plan",
]
