"""What the regressor and the classifier share: their parameters, and calling `train`."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int32
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxboost.data.dataset import Dataset
from jaxboost.estimators.row_data import RowData, row_columns, separated
from jaxboost.model.model import Model, Rounds
from jaxboost.native.thread_pool import limit_threads
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, suggestion
from jaxboost.studies.folds import hold_out, strata_of
from jaxboost.training.inputs import (
    DATASET_OPTIONS,
    EvaluationRows,
    as_evaluation_rows,
    by_name,
    training_set,
)
from jaxboost.training.metrics.conventions import is_maximized
from jaxboost.training.metrics.metric import Metric
from jaxboost.training.params import Params
from jaxboost.training.train import train

EvaluationSets = dict[str, EvaluationRows | Dataset]

_FOR_TRAIN = (
    *(field.name for field in dataclasses.fields(Params)),
    *OBJECTIVE_OPTIONS,
    *("metrics", "callbacks", "verbose", "verbosity", "enable_categorical"),
)
_OTHERS = ("n_jobs", "eval_metric", "importance_type", "extra_columns", "base_margin_column")
_IMPORTANCE_TYPES = ("gain", "weight", "cover", "total_gain", "total_cover")

# scikit-learn finds the parameters in the signature of `__init__`. None means `train`'s default.
_Parameters: Any = dataclasses.make_dataclass(
    "_Parameters",
    [
        ("objective", Any, dataclasses.field(default=None, kw_only=False)),
        *((name, Any, None) for name in (*_FOR_TRAIN, *DATASET_OPTIONS, *_OTHERS)),
        ("validation_fraction", float, 0.2),
    ],
    kw_only=True,
    eq=False,
    repr=False,
)


def _column_names(X: Any) -> list[Any] | None:
    if isinstance(X, Mapping):
        return list(X)
    names = getattr(X, "column_names", getattr(X, "columns", None))
    return None if names is None else list(names)


def _has_feature_names(X: Any) -> bool:
    names = _column_names(X)
    return names is not None and all(isinstance(name, str) for name in names)


def _as_in_xgboost(metric: Any) -> Any:
    """An entry of `eval_metric`, where a function takes the labels first and is minimised."""
    if not callable(metric) or is_maximized(metric) is not None:
        return metric

    def score(pred: np.ndarray, y: np.ndarray, sample_weight: Any = None) -> Any:
        if sample_weight is None:
            return metric(y, pred)
        return metric(y, pred, sample_weight=sample_weight)

    return Metric(score, maximize=False, name=getattr(metric, "__name__", "metric"))


class Booster(_Parameters, BaseEstimator):
    """The base of both estimators."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _checked(self, X: Any) -> Any:
        """X with its values as they are. A frame is left to the model, which matches its names."""
        if _column_names(X) is not None:
            return X
        checked = check_array(
            X, accept_sparse=True, dtype=None, ensure_all_finite=False, estimator=self
        )
        # That drops a mask, and gives all of a list's cells one type, which can alter them.
        return X if isinstance(X, np.ma.MaskedArray | list | tuple) else checked

    def _separated(self, X: Any, extras: Any, base_margin: Any) -> RowData:
        columns = row_columns(self.extra_columns, self.base_margin_column)
        return separated(RowData(X, extras, base_margin), columns)

    def _for_prediction(self, X: Any, extras: Any = None, base_margin: Any = None) -> RowData:
        check_is_fitted(self)
        checked = self._checked(X)
        had_names, name = hasattr(self, "feature_names_in_"), type(self).__name__
        # These are scikit-learn's own words, which people filter on.
        if had_names and not _has_feature_names(X):
            message = f"X does not have valid feature names, but {name} was fitted with"
            warnings.warn(f"{message} feature names", stacklevel=2)
        elif not had_names and _has_feature_names(X):
            message = f"X has feature names, but {name} was fitted without feature names"
            warnings.warn(message, stacklevel=2)
        elif not had_names and _column_names(X) is None:
            validate_data(self, checked, reset=False, skip_check_array=True)
        return self._separated(checked, extras, base_margin)

    def _require_labels(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )

    def _evaluation_sets(self, eval_set: Any, weights: Any, base_margins: Any) -> EvaluationSets:
        """The sets by name, with XGBoost's lists of their weights and offsets put into them."""
        sets: EvaluationSets = {
            name: given if isinstance(given, Dataset) else as_evaluation_rows(given)
            for name, given in by_name(eval_set).items()
        }
        for field, listed in {"sample_weight": weights, "base_margin": base_margins}.items():
            if listed is None:
                continue
            if not isinstance(listed, list | tuple) or len(listed) != len(sets):
                raise ValueError(f"{field}_eval_set must be a list with an entry for each eval_set")
            for (name, rows), values in zip(sets.items(), listed, strict=True):
                if values is None:
                    continue
                if isinstance(rows, Dataset) or getattr(rows, field) is not None:
                    raise ValueError(f"eval_set {name!r} has a {field} of its own, or is a Dataset")
                sets[name] = rows._replace(**{field: values})
        for name, rows in sets.items():
            if isinstance(rows, EvaluationRows):
                row_data = self._separated(self._checked(rows.X), None, rows.base_margin)
                sets[name] = rows._replace(**row_data._asdict())
        return sets

    def _settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments of `train`."""
        settings = {name: getattr(self, name) for name in _FOR_TRAIN} | dict(overrides)
        if isinstance(settings["random_state"], np.random.RandomState):
            settings["random_state"] = int(settings["random_state"].randint(2**31))
        if self.importance_type not in (None, *_IMPORTANCE_TYPES):
            hint = suggestion(str(self.importance_type), _IMPORTANCE_TYPES)
            raise ValueError(f"unknown importance_type {self.importance_type!r}; {hint}")
        if self.eval_metric is not None:
            if self.metrics is not None:
                raise ValueError("eval_metric is XGBoost's form of metrics; give only one of them")
            is_list = isinstance(self.eval_metric, list | tuple)
            listed = self.eval_metric if is_list else [self.eval_metric]
            settings["metrics"] = [_as_in_xgboost(metric) for metric in listed]
            if self.early_stopping_rounds is not None and self.early_stopping_metric is None:
                settings["early_stopping_metric"] = settings["metrics"][-1]
        return settings

    def _training_set(self, given: RowData, y: Any, sample_weight: Any, group: Any) -> Dataset:
        rows = self._separated(self._checked(given.X), given.extras, given.base_margin)
        options = {name: getattr(self, name) for name in DATASET_OPTIONS}
        options |= {"sample_weight": sample_weight, "group": group}
        options |= {"extras": rows.extras, "base_margin": rows.base_margin}
        with limit_threads(self.n_jobs):
            return training_set(rows.X, y, options)

    def _fit(
        self,
        objective: Any,
        X: Any,
        data: Dataset,
        eval_sets: EvaluationSets,
        init_model: Any,
        verbose: bool | int | None,
        **overrides: Any,
    ) -> None:
        """Train on `data`, which was read from `X`."""
        settings = self._settings(overrides)
        if verbose is not None:
            settings["verbose"] = bool(verbose)
        if isinstance(init_model, Booster):
            check_is_fitted(init_model)
            init_model = init_model.model_
        with limit_threads(self.n_jobs):
            if not eval_sets and self.early_stopping_rounds is not None:
                data, held_out = self._with_validation(data, settings["random_state"] or 0)
                eval_sets = {"validation": held_out}
            self.model_: Model = train(
                objective, data, eval_set=eval_sets or None, init_model=init_model, **settings
            )
        columns = row_columns(self.extra_columns, self.base_margin_column)
        n_others = len({*columns.extras.values(), *columns.base_margin})
        self.n_features_in_ = data.schema.n_features + n_others
        self.__dict__.pop("feature_names_in_", None)
        if _has_feature_names(X):
            self.feature_names_in_ = np.array(_column_names(X), object)

    def _with_validation(self, data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
        rows, share = np.arange(len(data)), self.validation_fraction
        units = rows if data.group is None else data.group
        kept, held = hold_out(
            rows, units, strata_of(data, None), share, np.random.default_rng(seed)
        )
        if not (0 < share < 1 and len(kept) and len(held)):
            raise ValueError(f"validation_fraction={share} leaves no rows to train or to stop on")
        return data.subset(kept), data.subset(held)

    def _predict(
        self, rows: RowData, output_margin: bool, iteration_range: Rounds
    ) -> Float[np.ndarray, "rows *entry"]:
        with limit_threads(self.n_jobs):
            predictions = self.model_.predict(
                rows.X,
                output_margin=output_margin,
                iteration_range=iteration_range,
                extras=rows.extras,
                base_margin=rows.base_margin,
            )
        return predictions.astype(np.float64)

    def apply(self, X: Any) -> Int32[np.ndarray, "rows trees"]:
        """The leaf that each row reaches in each tree."""
        features = self._for_prediction(X).X
        with limit_threads(self.n_jobs):
            return self.model_.leaves(features)

    @property
    def feature_importances_(self) -> Float[np.ndarray, " columns"]:
        """Each column's `importance_type`, by default its mean gain, scaled to add up to 1."""
        check_is_fitted(self)
        importance = self.model_.importance(self.importance_type or "gain")
        names = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        columns = row_columns(self.extra_columns, self.base_margin_column)
        by_column = np.zeros(len(names))
        by_column[columns.places_of_features(names)] = importance / (importance.sum() or 1)
        return by_column
