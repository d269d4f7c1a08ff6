"""scikit-learn estimators."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from jaxboost import objectives
from jaxboost.boosting.inputs import DATASET_OPTIONS, training_set
from jaxboost.boosting.params import Params
from jaxboost.boosting.train import train
from jaxboost.data import arrays
from jaxboost.data.dataset import Dataset
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, resolve_objective
from jaxboost.objectives.objective import Objective
from jaxboost.studies.folds import hold_out, strata_of

_TRAINING = (
    *(field.name for field in dataclasses.fields(Params)),
    *OBJECTIVE_OPTIONS,
    *("metrics", "callbacks", "verbose"),
)

# scikit-learn finds the parameters in the signature of `__init__`. None means `train`'s default.
_Parameters: Any = dataclasses.make_dataclass(
    "_Parameters",
    [
        ("objective", Any, dataclasses.field(default=None, kw_only=False)),
        *((name, Any, None) for name in (*_TRAINING, *DATASET_OPTIONS)),
        ("validation_fraction", float, 0.2),
    ],
    kw_only=True,
    eq=False,
    repr=False,
)


class _Booster(_Parameters, BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _checked(self, X: Any, reset: bool) -> Any:
        """A frame is left to the model, which matches its columns by name."""
        if hasattr(X, "columns") or isinstance(X, Mapping):
            return X
        if isinstance(X, list | tuple) and any(
            isinstance(own, str) for own in np.ravel(np.array(X, object))
        ):
            return np.array(X, object)
        X = check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, estimator=self)
        if not reset and not hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=False, skip_check_array=True)
        return X

    def _require_labels(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )

    def _fit(
        self, objective: Any, X: Any, y: Any, eval_set: Any, columns: Any, **options: Any
    ) -> None:
        own = {name: getattr(self, name) for name in (*_TRAINING, *DATASET_OPTIONS)} | options
        if isinstance(own["random_state"], np.random.RandomState):
            own["random_state"] = int(own["random_state"].randint(2**31))
        data = training_set(self._checked(X, True), y, own | columns)
        if eval_set is None and self.early_stopping_rounds is not None:
            data, eval_set = self._with_validation(data, own["random_state"] or 0)
        model = train(objective, data, eval_set=eval_set, **{name: own[name] for name in _TRAINING})
        if model.stop_reason == "interrupted":
            raise KeyboardInterrupt  # or a search would go on, and score a partial model
        self.model_, self.n_features_in_ = model, data.schema.n_features
        self.__dict__.pop("feature_names_in_", None)
        if data.schema.names and all(
            isinstance(own, str) for own in getattr(X, "column_names", getattr(X, "columns", ()))
        ):
            self.feature_names_in_ = np.array(data.schema.names, object)

    def _with_validation(self, data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
        rows, share = np.arange(len(data)), self.validation_fraction
        units = rows if data.group is None else data.group
        kept, held = hold_out(
            rows, units, strata_of(data, None), share, np.random.default_rng(seed)
        )
        if not (0 < share < 1 and len(kept) and len(held)):
            raise ValueError(f"validation_fraction={share} leaves no rows to train or to stop on")
        return data.subset(kept), data.subset(held)

    def _predict(self, X: Any, **options: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict(self._checked(X, False), **options)

    def apply(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        check_is_fitted(self)
        return self.model_.leaves(self._checked(X, False))

    @property
    def feature_importances_(self) -> np.ndarray:
        """The mean gain of each feature's splits, scaled to add up to 1."""
        check_is_fitted(self)
        gains = self.model_.importance()
        return gains / (gains.sum() or 1)


class JaxBoostRegressor(RegressorMixin, _Booster):
    """Boosted trees for any objective, by default squared error. `model_` is the fitted `Model`.

    It takes the parameters of `train`. With `early_stopping_rounds` and no `eval_set`, it stops on
    `validation_fraction` of the rows.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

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
    ) -> Self:
        self._require_labels(y)
        y = check_array(
            y, ensure_2d=False, allow_nd=True, ensure_all_finite=False, ensure_min_samples=0
        )
        columns = {"sample_weight": sample_weight, "extras": extras, "group": group}
        objective = "reg:squarederror" if self.objective is None else self.objective
        self._fit(objective, X, y, eval_set, columns | {"base_margin": base_margin})
        return self

    def predict(self, X: Any, *, extras: Any = None, base_margin: Any = None) -> np.ndarray:
        return self._predict(X, extras=extras, base_margin=base_margin).astype(np.float64)


def _gives_probabilities(classifier: Any) -> bool:
    link = classifier.model_.contents.link if hasattr(classifier, "model_") else None
    return not (link and link.name == "is_positive") and classifier.objective != "binary:hinge"


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostClassifier(ClassifierMixin, _Booster):
    """Boosted trees for any class labels. `model_` is the fitted `Model`.

    The objective sees each label as its place in `classes_`, and is log loss by default. A bare
    function gets one margin for two classes, and else one per class. Without an inverse link,
    margins are taken for logits. The parameters are `JaxBoostRegressor`'s, and `class_weight`.
    """

    class_weight: Any = None

    def _objective(self, codes: np.ndarray, n_classes: int) -> Objective:
        objective, n_classes = self.objective, max(n_classes, 2)
        options = {name: getattr(self, name) for name in OBJECTIVE_OPTIONS}
        if objective is None:
            objective = objectives.logistic() if n_classes == 2 else objectives.softmax(n_classes)
        elif callable(objective) and options["n_outputs"] is None:
            options["n_outputs"] = 1 if n_classes == 2 else n_classes
        return resolve_objective(objective, options, codes)

    def _encoded(self, eval_set: Any, classes: np.ndarray) -> Any:
        if isinstance(eval_set, Mapping):
            return {name: self._encoded(own, classes) for name, own in eval_set.items()}
        if isinstance(eval_set, list) and all(isinstance(own, tuple | Dataset) for own in eval_set):
            return [self._encoded(own, classes) for own in eval_set]
        if isinstance(eval_set, Dataset) and not np.array_equal(classes, range(len(classes))):
            raise ValueError("eval_set can be a Dataset only if the classes are 0, 1, 2 and so on")
        if eval_set is None or isinstance(eval_set, Dataset):
            return eval_set
        X, labels = eval_set[0], column_or_1d(eval_set[1])
        arrays.refuse_rows(
            "eval_set's y", labels, ~np.isin(labels, classes), "training had no such class"
        )
        return X, np.searchsorted(classes, labels)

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
    ) -> Self:
        self._require_labels(y)
        y = column_or_1d(y, warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, ensure_min_samples=0, input_name="y")
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if self.class_weight is not None:
            given = 1 if sample_weight is None else arrays.as_weights(sample_weight, len(y))
            sample_weight = given * compute_sample_weight(self.class_weight, y)
        columns = {"sample_weight": sample_weight, "extras": extras, "group": group}
        objective, settled = self._objective(codes, len(classes)), dict.fromkeys(OBJECTIVE_OPTIONS)
        settled["curvature"] = self.curvature
        watched = self._encoded(eval_set, classes)
        self._fit(objective, X, codes, watched, columns | {"base_margin": base_margin}, **settled)
        self.classes_ = classes
        return self

    def _is_in_logits(self) -> bool:
        check_is_fitted(self)
        link = self.model_.contents.link
        return link is None or link.name in ("argmax", "is_positive", "sigmoid", "softmax")

    def _by_class(self, values: np.ndarray) -> np.ndarray:
        if values.ndim != 2 or values.shape[1] != max(len(self.classes_), 2):
            raise ValueError(
                f"there are {len(self.classes_)} classes, but the objective gives no score for each"
            )
        return values[:, : len(self.classes_)]

    def _probabilities(self, X: Any, **options: Any) -> np.ndarray:
        is_in_logits = self._is_in_logits()
        found = self._predict(X, output_margin=is_in_logits, **options).astype(np.float64)
        if found.ndim == 1:
            found = special.expit([-found, found]).T if is_in_logits else np.c_[1 - found, found]
        elif is_in_logits:
            found = special.softmax(found, axis=1)
        found = self._by_class(found)
        return found / found.sum(axis=1, keepdims=True)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any, *, extras: Any = None, base_margin: Any = None) -> np.ndarray:
        return self._probabilities(X, extras=extras, base_margin=base_margin)

    def decision_function(
        self, X: Any, *, extras: Any = None, base_margin: Any = None
    ) -> np.ndarray:
        """The margins; or, behind a link of your own, the log-odds or log-probabilities."""
        if self._is_in_logits() or len(self.classes_) == 1:
            found = self._predict(X, output_margin=True, base_margin=base_margin)
        else:
            found = self._probabilities(X, extras=extras, base_margin=base_margin)
            found = np.log(np.maximum(found, np.finfo(float).tiny))
        return found[:, 1] - found[:, 0] if found.shape[1:] == (2,) else found

    def predict(self, X: Any, *, extras: Any = None, base_margin: Any = None) -> np.ndarray:
        found = self._probabilities(X, extras=extras, base_margin=base_margin)
        return self.classes_[found.argmax(axis=1)]
