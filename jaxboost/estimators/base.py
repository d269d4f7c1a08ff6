"""What the regressor and the classifier share: reading their input, and calling `train`."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Float, Int32
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxboost.data.dataset import Dataset
from jaxboost.estimators.parameters import EstimatorParams
from jaxboost.estimators.row_data import Extras, RowData, Table, row_columns, separated
from jaxboost.model.model import Model, Rounds
from jaxboost.native.thread_pool import limit_threads
from jaxboost.objectives.names import OBJECTIVE_OPTIONS, suggestion
from jaxboost.objectives.objective import Objective, RowFunction
from jaxboost.studies.folds import hold_out, strata_of
from jaxboost.training.inputs import (
    DATASET_OPTIONS,
    EvaluationRows,
    as_evaluation_rows,
    by_name,
    training_set,
)
from jaxboost.training.metrics.conventions import is_maximized
from jaxboost.training.metrics.metric import Metric, MetricLike
from jaxboost.training.params import Params
from jaxboost.training.train import train

EvaluationSets = dict[str, EvaluationRows | Dataset]
EvalSetEntry = tuple[Table, ArrayLike] | tuple[Table, ArrayLike, ArrayLike] | Dataset
EvalSetArgument = EvalSetEntry | Sequence[EvalSetEntry] | Mapping[str, EvalSetEntry]
PerEvalSet = Sequence[ArrayLike | None]

_FOR_TRAIN = (
    *(field.name for field in dataclasses.fields(Params)),
    *OBJECTIVE_OPTIONS,
    *("metrics", "callbacks", "verbose", "verbosity", "enable_categorical"),
)
_IMPORTANCE_TYPES = ("gain", "weight", "cover", "total_gain", "total_cover")


def _column_names(X: Table) -> list[Hashable] | None:
    """Give the names of a table's columns, or None if it is an array."""
    if isinstance(X, Mapping):
        return list(X)
    names = getattr(X, "column_names", getattr(X, "columns", None))
    return None if names is None else list(names)


def _has_feature_names(X: Table) -> bool:
    names = _column_names(X)
    return names is not None and all(isinstance(name, str) for name in names)


def _as_in_xgboost(metric: MetricLike) -> MetricLike:
    """Convert an entry of `eval_metric`, whose functions take labels first and are minimised."""
    if not callable(metric) or is_maximized(metric) is not None:
        return metric

    def score(pred: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> float:
        if sample_weight is None:
            return metric(y, pred)
        return metric(y, pred, sample_weight=sample_weight)

    return Metric(score, maximize=False, name=getattr(metric, "__name__", "metric"))


class Booster(EstimatorParams, BaseEstimator):
    """The base of both estimators."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _checked(self, X: Table) -> Table:
        """Validate X without changing its values. A frame is left to the model to match by name."""
        if _column_names(X) is not None:
            return X
        checked = check_array(
            X, accept_sparse=True, dtype=None, ensure_all_finite=False, estimator=self
        )
        # That drops a mask, and gives all of a list's cells one type, which can alter them.
        return X if isinstance(X, np.ma.MaskedArray | list | tuple) else checked

    def _separated(self, X: Table, extras: Extras | None, base_margin: ArrayLike | None) -> RowData:
        """Take the columns that hold extras or the offset out of X."""
        columns = row_columns(self.extra_columns, self.base_margin_column)
        return separated(RowData(X, extras, base_margin), columns)

    def _for_prediction(
        self, X: Table, extras: Extras | None = None, base_margin: ArrayLike | None = None
    ) -> RowData:
        """Validate new rows, and warn as scikit-learn does if their names come or go."""
        check_is_fitted(self)
        checked = self._checked(X)
        had_names = hasattr(self, "feature_names_in_")
        name = type(self).__name__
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

    def _require_labels(self, y: ArrayLike | None) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )

    def _evaluation_sets(
        self,
        eval_set: EvalSetArgument | None,
        weights: PerEvalSet | None,
        base_margins: PerEvalSet | None,
    ) -> EvaluationSets:
        """Name the evaluation sets, and put XGBoost's lists of weights and offsets into them."""
        sets: EvaluationSets = {
            name: entry if isinstance(entry, Dataset) else as_evaluation_rows(entry)
            for name, entry in by_name(eval_set).items()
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

    def _train_keywords(self, overrides: Mapping[str, object]) -> dict[str, Any]:
        """Gather the keyword arguments of `train`."""
        keywords = {name: getattr(self, name) for name in _FOR_TRAIN}
        keywords.update(overrides)
        if isinstance(keywords["random_state"], np.random.RandomState):
            keywords["random_state"] = int(keywords["random_state"].randint(2**31))
        if self.importance_type not in (None, *_IMPORTANCE_TYPES):
            hint = suggestion(str(self.importance_type), _IMPORTANCE_TYPES)
            raise ValueError(f"unknown importance_type {self.importance_type!r}; {hint}")
        if self.eval_metric is not None:
            if self.metrics is not None:
                raise ValueError("eval_metric is XGBoost's form of metrics; give only one of them")
            listed: Any = self.eval_metric
            if not isinstance(listed, list | tuple):
                listed = [listed]
            keywords["metrics"] = [_as_in_xgboost(metric) for metric in listed]
            if self.early_stopping_rounds is not None and self.early_stopping_metric is None:
                keywords["early_stopping_metric"] = keywords["metrics"][-1]
        return keywords

    def _training_set(
        self, rows: RowData, y: ArrayLike, sample_weight: ArrayLike | None, group: ArrayLike | None
    ) -> Dataset:
        """Read the training rows into a `Dataset`."""
        rows = self._separated(self._checked(rows.X), rows.extras, rows.base_margin)
        options = {name: getattr(self, name) for name in DATASET_OPTIONS}
        options |= {"sample_weight": sample_weight, "group": group}
        options |= {"extras": rows.extras, "base_margin": rows.base_margin}
        with limit_threads(self.n_jobs):
            return training_set(rows.X, y, options)

    def _fit(
        self,
        objective: Objective | RowFunction | str,
        X: Table,
        data: Dataset,
        eval_sets: EvaluationSets,
        init_model: "Booster | Model | None",
        verbose: bool | int | None,
        **overrides: object,
    ) -> None:
        """Train on `data`, which was read from `X`."""
        keywords = self._train_keywords(overrides)
        if verbose is not None:
            keywords["verbose"] = bool(verbose)
        if isinstance(init_model, Booster):
            check_is_fitted(init_model)
            init_model = init_model.model_
        with limit_threads(self.n_jobs):
            if not eval_sets and self.early_stopping_rounds is not None:
                data, held_out = self._with_validation(data, keywords["random_state"] or 0)
                eval_sets = {"validation": held_out}
            self.model_: Model = train(
                objective, data, eval_set=eval_sets or None, init_model=init_model, **keywords
            )
        columns = row_columns(self.extra_columns, self.base_margin_column)
        n_others = len({*columns.extras.values(), *columns.base_margin})
        self.n_features_in_ = data.schema.n_features + n_others
        self.__dict__.pop("feature_names_in_", None)
        if _has_feature_names(X):
            self.feature_names_in_ = np.array(_column_names(X), object)

    def _with_validation(self, data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
        """Split off `validation_fraction` of the rows, or of the groups, to stop early on."""
        rows = np.arange(len(data))
        share = self.validation_fraction
        units = rows if data.group is None else data.group
        rng = np.random.default_rng(seed)
        kept, held_out = hold_out(rows, units, strata_of(data, None), share, rng)
        if not (0 < share < 1 and len(kept) and len(held_out)):
            raise ValueError(f"validation_fraction={share} leaves no rows to train or to stop on")
        return data.subset(kept), data.subset(held_out)

    def _predict(
        self, rows: RowData, output_margin: bool, iteration_range: Rounds
    ) -> Float[np.ndarray, "rows *entry"]:
        with limit_threads(self.n_jobs):
            predictions = self.model_.predict(
                rows.X,
                output_margin=output_margin,
                iteration_range=iteration_range,
                extras=rows.extras,
                base_margin=cast(np.ndarray | None, rows.base_margin),
            )
        return predictions.astype(np.float64)

    def apply(self, X: Table) -> Int32[np.ndarray, "rows trees"]:
        """Find the leaf that each row reaches in each tree."""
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
