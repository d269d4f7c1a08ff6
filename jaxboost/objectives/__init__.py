"""The library of losses. Each function returns an ordinary `Objective`."""

from jaxboost.objectives.library.classification import (
    exponential,
    focal,
    hinge,
    logistic,
    multilabel,
    ordinal,
    softmax,
)
from jaxboost.objectives.library.likelihoods import (
    gamma,
    lognormal,
    negative_binomial,
    normal,
    poisson,
    student_t,
    tweedie,
)
from jaxboost.objectives.library.ranking import ndcg, pairwise
from jaxboost.objectives.library.regression import (
    absolute_error,
    cauchy,
    expectile,
    huber,
    log_cosh,
    pseudo_huber,
    quantile,
    squared_error,
    squared_log_error,
    tukey,
)
from jaxboost.objectives.library.survival import aft, cox

__all__ = [
    "absolute_error",
    "aft",
    "cauchy",
    "cox",
    "expectile",
    "exponential",
    "focal",
    "gamma",
    "hinge",
    "huber",
    "log_cosh",
    "logistic",
    "lognormal",
    "multilabel",
    "ndcg",
    "negative_binomial",
    "normal",
    "ordinal",
    "pairwise",
    "poisson",
    "pseudo_huber",
    "quantile",
    "softmax",
    "squared_error",
    "squared_log_error",
    "student_t",
    "tukey",
    "tweedie",
]
