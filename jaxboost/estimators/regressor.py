"""The regressor."""

from typing import Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_array

from jaxboost.data import arrays
from jaxboost.estimators.base import Booster, EvalSetArgument, PerEvalSet
from jaxboost.estimators.row_data import Extras, RowData, Table
from jaxboost.model.model import Model, Rounds
from jaxboost.training.reference import add_parameters_to_help


class JaxBoostRegressor(RegressorMixin, Booster):
    """Boosted trees for any objective, by default squared error. `model_` is the fitted `Model`.

    It takes the parameters of `train`, for which None stands for the default, and these:

    - `validation_fraction`: the share of rows to stop on, if there is `early_stopping_rounds` but
      no `eval_set`.
    - `extra_columns`, `base_margin_column`: columns of X that hold extras or the offset, and are
      not features.
    - `eval_metric`, `importance_type`: as in XGBoost.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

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
        """Fit the trees. The arguments are those of `train`, but for these.

        Args:
            extras: A dict of arrays, a frame or a structured array.
            init_model: A fitted estimator or a `Model`, to add rounds to.
            sample_weight_eval_set: A list of weights, or None, for each evaluation set.
            base_margin_eval_set: The same for offsets.
        """
        self._require_labels(y)
        if isinstance(y, np.ma.MaskedArray):
            y = arrays.as_numbers("y", y)  # masked labels become NaN, which means missing
        y = check_array(
            y, ensure_2d=False, allow_nd=True, ensure_all_finite=False, ensure_min_samples=0
        )
        data = self._training_set(RowData(X, extras, base_margin), y, sample_weight, group)
        eval_sets = self._evaluation_sets(eval_set, sample_weight_eval_set, base_margin_eval_set)
        objective = "reg:squarederror" if self.objective is None else self.objective
        self._fit(objective, X, data, eval_sets, init_model, verbose)
        return self

    def predict(
        self,
        X: Table,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
        output_margin: bool = False,
        iteration_range: Rounds = None,
    ) -> Float[np.ndarray, "rows *entry"]:
        """Predict for each row, as `Model.predict` does."""
        rows = self._for_prediction(X, extras, base_margin)
        return self._predict(rows, output_margin, iteration_range)

    def score(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        extras: Extras | None = None,
        base_margin: ArrayLike | None = None,
    ) -> float:
        """Compute the R² of the predictions."""
        predictions = self.predict(X, extras=extras, base_margin=base_margin)
        labels = arrays.as_numbers("y", y)
        return float(r2_score(labels, predictions, sample_weight=sample_weight))


add_parameters_to_help(JaxBoostRegressor)
