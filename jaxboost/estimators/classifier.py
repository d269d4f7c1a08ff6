"""The classifier."""

import copy
import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int64
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxboost import objectives
from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset
from jaxboost.estimators.base import Booster
from jaxboost.estimators.labels import Classes, as_labels, classes_of, weights_by_code
from jaxboost.estimators.row_data import RowData
from jaxboost.estimators.suitability import require_class_scores
from jaxboost.model.model import Rounds
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, resolve_objective
from jaxboost.objectives.objective import Objective
from jaxboost.training.inputs import EvaluationRows

ByClass = Float[np.ndarray, "rows classes"]

_LINKS_OF_LOGITS = ("argmax", "is_positive", "sigmoid", "softmax")


def _gives_probabilities(classifier: Any) -> bool:
    link = classifier.model_.contents.link if hasattr(classifier, "model_") else None
    return not (link and link.name == "is_positive") and classifier.objective != "binary:hinge"


def _with_class_weights(
    sample_weight: Any, codes: Int64[np.ndarray, " rows"], class_weights: np.ndarray | None
) -> Any:
    if class_weights is None:
        return sample_weight
    given = 1 if sample_weight is None else arrays.as_weights(sample_weight, len(codes))
    return given * class_weights[codes]


def _encoded(
    rows: EvaluationRows | Dataset, classes: Classes, class_weights: np.ndarray | None
) -> EvaluationRows | Dataset:
    """An evaluation set with its labels and weights treated as those of training are."""
    if isinstance(rows, EvaluationRows):
        codes = classes.encoded("eval_set's y", as_labels(rows.y))
        weight = _with_class_weights(rows.sample_weight, codes, class_weights)
        return rows._replace(y=codes, sample_weight=weight)
    if not classes.are_their_codes:
        raise ValueError("eval_set can be a Dataset only if the classes are 0, 1, 2 and so on")
    if class_weights is None:
        return rows
    weighted, codes = copy.copy(rows), classes.encoded("eval_set's y", rows.y)
    weighted.sample_weight = _with_class_weights(rows.sample_weight, codes, class_weights)
    return weighted


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostClassifier(ClassifierMixin, Booster):
    """Boosted trees for any class labels. `model_` is the fitted `Model`.

    The objective is log loss by default. It sees each label as its place in `classes_`, which is
    sorted, or for an ordered categorical as its place in that order; `class_codes_` says which. A
    bare function gets one margin for two classes, and else one per class. Without an inverse link,
    margins are taken for logits. The parameters are `JaxBoostRegressor`'s, and `class_weight`,
    which weighs evaluation sets too.
    """

    class_weight: Any = None

    def _objective(self, codes: np.ndarray, n_classes: int) -> Objective:
        objective, n_classes = self.objective, max(n_classes, 2)
        options = {name: getattr(self, name) for name in OBJECTIVE_OPTIONS}
        is_sized_by_classes = callable(objective) or str(objective).startswith("multi:")
        if objective is None:
            objective = objectives.logistic() if n_classes == 2 else objectives.softmax(n_classes)
        elif is_sized_by_classes and options["n_outputs"] is None:
            options["n_outputs"] = 1 if n_classes == 2 and callable(objective) else n_classes
        return resolve_objective(objective, options, codes)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Any = None,
        extras: Any = None,
        group: Any = None,
        base_margin: Any = None,
        init_model: Any = None,
        verbose: bool | int | None = None,
        sample_weight_eval_set: Any = None,
        base_margin_eval_set: Any = None,
    ) -> Self:
        """As `JaxBoostRegressor.fit`. A classifier that is continued hands on its classes."""
        self._require_labels(y)
        labels = as_labels(y, warn=True)
        if isinstance(init_model, JaxBoostClassifier):
            check_is_fitted(init_model)
            classes = Classes(init_model.classes_, init_model.class_codes_)
        else:
            classes = classes_of(y, labels)
        codes, class_weights = classes.encoded("y", labels), None
        if self.class_weight is not None:
            class_weights = weights_by_code(self.class_weight, classes, labels)
        weight = _with_class_weights(sample_weight, codes, class_weights)
        data = self._training_set(RowData(X, extras, base_margin), codes, weight, group)
        given = self._evaluation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set)
        eval_sets = {name: _encoded(rows, classes, class_weights) for name, rows in given.items()}
        objective = self._objective(codes, len(classes.labels))
        require_class_scores(objective, data)
        # The objective has these already. `curvature` is passed on since updates depend on it.
        applied = dict.fromkeys(OBJECTIVE_OPTIONS) | {"curvature": self.curvature}
        self._fit(objective, X, data, eval_sets, init_model, verbose, **applied)
        self.classes_: np.ndarray = classes.labels
        self._codes = classes.codes
        return self

    @property
    def class_codes_(self) -> Int64[np.ndarray, " classes"]:
        """The number by which the objective, the metrics and `model_` know each of `classes_`."""
        check_is_fitted(self)
        return getattr(self, "_codes", np.arange(len(self.classes_)))

    def _is_in_logits(self) -> bool:
        link = self.model_.contents.link
        return link is None or link.name in _LINKS_OF_LOGITS

    def _by_class(self, by_code: np.ndarray) -> ByClass:
        """Columns in the order of `classes_`."""
        if by_code.ndim != 2 or by_code.shape[1] != max(len(self.classes_), 2):
            raise ValueError(
                f"there are {len(self.classes_)} classes, but the objective gives no score for each"
            )
        return by_code[:, self.class_codes_]

    def _probabilities(self, rows: RowData, iteration_range: Rounds) -> ByClass:
        if self._is_in_logits():
            logits = self._predict(rows, True, iteration_range)
            is_binary = logits.ndim == 1
            found = special.expit([-logits, logits]).T if is_binary else special.softmax(logits, 1)
        else:
            # A link such as the identity can overshoot.
            found = np.maximum(self._predict(rows, False, iteration_range), 0)
            if found.ndim == 1:
                found = np.c_[np.maximum(1 - found, 0), found]
        found = self._by_class(found)
        found[~found.any(axis=1)] = 1
        return found / found.sum(axis=1, keepdims=True)

    @available_if(_gives_probabilities)
    def predict_proba(
        self,
        X: Any,
        *,
        extras: Any = None,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> ByClass:
        """The probability of each of `classes_`."""
        return self._probabilities(self._for_prediction(X, extras, base_margin), iteration_range)

    def decision_function(
        self,
        X: Any,
        *,
        extras: Any = None,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> Float[np.ndarray, "rows *classes"]:
        """The margins; or, behind a link of your own, the log-odds or log-probabilities."""
        rows = self._for_prediction(X, extras, base_margin)
        if len(self.classes_) == 1:
            margins = self._predict(rows, True, iteration_range)
            return margins[:, 1] - margins[:, 0] if margins.ndim == 2 else margins
        if self._is_in_logits():
            margins = self._predict(rows, True, iteration_range)
            scores = self._by_class(np.c_[0 * margins, margins] if margins.ndim == 1 else margins)
        else:
            probabilities = self._probabilities(rows, iteration_range)
            scores = np.log(np.maximum(probabilities, np.finfo(float).tiny))
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(
        self,
        X: Any,
        *,
        extras: Any = None,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        rows = self._for_prediction(X, extras, base_margin)
        return self.classes_[self._probabilities(rows, iteration_range).argmax(axis=1)]

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        extras: Any = None,
        base_margin: Any = None,
    ) -> float:
        """The accuracy of the predictions."""
        predictions = self.predict(X, extras=extras, base_margin=base_margin)
        return float(accuracy_score(as_labels(y), predictions, sample_weight=sample_weight))
