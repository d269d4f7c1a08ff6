"""scikit-learn estimators."""

from jaxboost.estimators.classifier import JaxBoostClassifier
from jaxboost.estimators.regressor import JaxBoostRegressor

__all__ = ["JaxBoostClassifier", "JaxBoostRegressor"]
