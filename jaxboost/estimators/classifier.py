"""The classifier."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Self

import numpy as np
from jaxtyping import Float, Int64
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxboost import objectives
from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset
from jaxboost.estimators.base import Booster, EvalSetArgument, PerEvalSet
from jaxboost.estimators.labels import Classes, as_labels, classes_of, weights_by_code
from jaxboost.estimators.row_data import Extras, RowData, Table
from jaxboost.estimators.suitability import require_class_scores
from jaxboost.model.model import Model, Rounds
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, resolve_objective
from jaxboost.objectives.objective import Objective
from jaxboost.training.inputs import EvaluationRows
from jaxboost.training.reference import add_parameters_to_help

ByClass = Float[np.ndarray, "rows classes"]

_LINKS_OF_LOGITS = ("argmax", "is_positive", "sigmoid", "softmax")


def _gives_probabilities(classifier: "JaxBoostClassifier") -> bool:
    """Whether `predict_proba` is available, which it is not under the hinge loss."""
    link = classifier.model_.contents.link if hasattr(classifier, "model_") else None
    return not (link and link.name == "is_positive") and classifier.objective != "binary:hinge"


def _with_class_weights(
    sample_weight: ArrayLike | None,
    codes: Int64[np.ndarray, " rows"],
    class_weights: np.ndarray | None,
) -> ArrayLike | None:
    """Multiply each row's weight by that of its class."""
    if class_weights is None:
        return sample_weight
    row_weights = 1 if sample_weight is None else arrays.as_weights(sample_weight, len(codes))
    return row_weights * class_weights[codes]


def _encoded(
    rows: EvaluationRows | Dataset, classes: Classes, class_weights: np.ndarray | None
) -> EvaluationRows | Dataset:
    """Encode an evaluation set's labels and weigh its classes, as for the training set."""
    if isinstance(rows, EvaluationRows):
        codes = classes.encoded("eval_set's y", as_labels(rows.y))
        weight = _with_class_weights(rows.sample_weight, codes, class_weights)
        return rows._replace(y=codes, sample_weight=weight)
    if not classes.are_their_codes:
        raise ValueError("eval_set can be a Dataset only if the classes are 0, 1, 2 and so on")
    if class_weights is None:
        return rows
    codes = classes.encoded("eval_set's y", rows.y)
    weighted = copy.copy(rows)
    weighted.sample_weight = np.asarray(
        _with_class_weights(rows.sample_weight, codes, class_weights)
    )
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

    class_weight: Mapping[Hashable, float] | str | None = None

    def _objective(self, codes: np.ndarray, n_classes: int) -> Objective:
        """Resolve the objective, with as many outputs as the classes need."""
        objective = self.objective
        n_classes = max(n_classes, 2)
        options = {name: getattr(self, name) for name in OBJECTIVE_OPTIONS}
        is_sized_by_classes = callable(objective) or str(objective).startswith("multi:")
        if objective is None:
            objective = objectives.logistic() if n_classes == 2 else objectives.softmax(n_classes)
        elif is_sized_by_classes and options["n_outputs"] is None:
            options["n_outputs"] = 1 if n_classes == 2 and callable(objective) else n_classes
        return resolve_objective(objective, options, codes)

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        eval_set: EvalSetArgument | None = None,
        extras: Extras | None = None,
        group: ArrayLike | None = None,
        base_margin: ArrayLike | None = None,
        init_model: Booster | Model | None = None,
        verbose: bool | int | None = None,
        sample_weight_eval_set: PerEvalSet | None = None,
        base_margin_eval_set: PerEvalSet | None = None,
    ) -> Self:
        """Fit as `JaxBoostRegressor.fit` does. A continued classifier hands on its classes."""
        self._require_labels(y)
        labels = as_labels(y, warn=True)
        if isinstance(init_model, JaxBoostClassifier):
            check_is_fitted(init_model)
            classes = Classes(init_model.classes_, init_model.class_codes_)
        else:
            classes = classes_of(y, labels)
        codes = classes.encoded("y", labels)
        class_weights = None
        if self.class_weight is not None:
            class_weights = weights_by_code(self.class_weight, classes, labels)
        weight = _with_class_weights(sample_weight, codes, class_weights)
        data = self._training_set(RowData(X, extras, base_margin), codes, weight, group)
        unencoded = self._evaluation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set)
        eval_sets = {
            name: _encoded(rows, classes, class_weights) for name, rows in unencoded.items()
        }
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
        """Put columns that are in the order of the codes in that of `classes_`."""
        if by_code.ndim != 2 or by_code.shape[1] != max(len(self.classes_), 2):
            raise ValueError(
                f"there are {len(self.classes_)} classes, but the objective gives no score for each"
            )
        return by_code[:, self.class_codes_]

    def _probabilities(self, rows: RowData, iteration_range: Rounds) -> ByClass:
        if self._is_in_logits():
            logits = self._predict(rows, True, iteration_range)
            is_binary = logits.ndim == 1
            scores = special.expit([-logits, logits]).T if is_binary else special.softmax(logits, 1)
        else:
            # A link such as the identity can overshoot.
            scores = np.maximum(self._predict(rows, False, iteration_range), 0)
            if scores.ndim == 1:
                scores = np.c_[np.maximum(1 - scores, 0), scores]
        scores = self._by_class(scores)
        scores[~scores.any(axis=1)] = 1
        return scores / scores.sum(axis=1, keepdims=True)

    @available_if(_gives_probabilities)
    def predict_proba(
        self,
        X: Table,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
        iteration_range: Rounds = None,
    ) -> ByClass:
        """Predict the probability of each of `classes_`."""
        return self._probabilities(self._for_prediction(X, extras, base_margin), iteration_range)

    def decision_function(
        self,
        X: Table,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
        iteration_range: Rounds = None,
    ) -> Float[np.ndarray, "rows *classes"]:
        """Predict the margins; or, behind your own link, the log-odds or log-probabilities."""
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
        X: Table,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
        iteration_range: Rounds = None,
    ) -> np.ndarray:
        """Predict the likeliest of `classes_` for each row."""
        rows = self._for_prediction(X, extras, base_margin)
        return self.classes_[self._probabilities(rows, iteration_range).argmax(axis=1)]

    def score(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
    ) -> float:
        """Compute the accuracy of the predictions."""
        predictions = self.predict(X, extras=extras, base_margin=base_margin)
        return float(accuracy_score(as_labels(y), predictions, sample_weight=sample_weight))


add_parameters_to_help(JaxBoostClassifier)
