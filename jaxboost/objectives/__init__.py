"""The library of losses. Each function returns an ordinary `Objective`."""

from jaxboost.objectives.library import logistic, softmax, squared_error

__all__ = ["logistic", "softmax", "squared_error"]
