"""A fitted model."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxboost.data import arrays
from jaxboost.model import storage
from jaxboost.model.contents import Contents, History
from jaxboost.model.link import FrozenLink
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.trees.forest import Forest
from jaxboost.trees.predict import BinnedForest, add_trees, bin_forest


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Boosted trees, as returned by `train` or `load`."""

    contents: Contents
    _link: FrozenLink | None = None
    _runs: tuple[int, list[BinnedForest]] | None = None  # for so many rounds

    @property
    def history(self) -> History:
        """`history[data_set][metric]` holds one value per round."""
        return self.contents.history

    @property
    def best_iteration(self) -> int | None:
        """The best round, counted from 0, if early stopping was on."""
        return self.contents.best_iteration

    @property
    def stop_reason(self) -> str:
        """One of "completed", "early_stopping", "callback" and "interrupted"."""
        return self.contents.stop_reason

    @property
    def intercept(self) -> Float[np.ndarray, " outputs"]:
        return self.contents.intercept

    @property
    def forest(self) -> Forest:
        return self.contents.forest

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_rounds(self) -> int:
        return self.contents.n_rounds

    @property
    def loss_params(self) -> Any:
        """The loss's own parameters, as of the last round that `predict` uses by default."""
        return self.loss_params_after(self._rounds(None)[1])

    def loss_params_after(self, n_rounds: int) -> Any:
        return unflatten(
            self.contents.params_template,
            self.contents.params[self._rounds((0, n_rounds))[1]].copy(),
        )

    def __repr__(self) -> str:
        best = "" if self.best_iteration is None else f", best_iteration={self.best_iteration}"
        sizes = f"n_features={self.contents.n_features}, n_outputs={self.n_outputs}"
        return f"Model(n_rounds={self.n_rounds}, {sizes}{best})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.contents,)

    def predict(
        self,
        X: ArrayLike,
        *,
        output_margin: bool = False,
        iteration_range: tuple[int, int] | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
        base_margin: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict one entry per row.

        Args:
            X: Features, as in training.
            output_margin: Whether to skip the inverse link.
            iteration_range: The rounds `(first, stop)` to add to the intercept. The default is all
                of them, or after early stopping those up to the best.
            extras: The arrays that the inverse link takes.
            base_margin: An offset; required if the model was trained with one.
        """
        known = self.contents
        features = arrays.as_features(X, known.missing)
        features = arrays.in_order(
            features, arrays.column_names(X), known.n_features, known.feature_names
        )
        columns = arrays.as_extras(extras, len(features))
        offset = None if base_margin is None else arrays.as_base_margin(base_margin, len(features))
        first, stop = self._rounds(iteration_range)
        margins = self.margins(features, offset, first, stop)
        if output_margin or known.link is None:
            return margins[0] if self.n_outputs == 1 else np.ascontiguousarray(margins.T)
        with jax.enable_x64(margins.dtype == np.float64):
            self._link = self._link or FrozenLink(
                known.link, known.params_template, self.n_outputs, margins.dtype
            )
            return self._link(margins, columns, known.params[stop])

    def margins(
        self, features: np.ndarray, base_margin: np.ndarray | None, first: int, stop: int
    ) -> Float[np.ndarray, "outputs rows"]:
        """The margins after rounds first..stop, for arrays that are already validated."""
        if base_margin is None and self.contents.needs_base_margin:
            raise ValueError("the model was trained with a base_margin, so it needs one here too")
        margins = np.empty((self.n_outputs, len(features)), self.intercept.dtype)
        margins[:] = self.intercept[:, None]
        if base_margin is not None:
            margins += arrays.by_output(base_margin, self.n_outputs).astype(margins.dtype)
        n_rounds, runs = stop if self.contents.momentum.any() else self.n_rounds, self._runs
        if runs is None or runs[0] != n_rounds:
            runs = self._runs = n_rounds, bin_forest(self.contents.forest_after(n_rounds))
        per_round = self.contents.trees_per_round
        add_trees(runs[1], features, margins, first * per_round, stop * per_round)
        return margins

    def _rounds(self, iteration_range: tuple[int, int] | None) -> tuple[int, int]:
        if iteration_range is None:
            return 0, self.n_rounds if self.best_iteration is None else self.best_iteration + 1
        first, stop = iteration_range
        if not 0 <= first <= stop <= self.n_rounds:
            raise ValueError(
                f"iteration_range must lie within (0, {self.n_rounds}), not {iteration_range}"
            )
        return first, stop

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file. If this fails, whatever was at `path` is left as it was."""
        storage.write(self.contents, path)


def load(path: str | os.PathLike[str], objective: Objective | None = None) -> Model:
    """Read a model that `Model.save` wrote. No code from the file is run.

    Args:
        path: The file.
        objective: Supplies the inverse link, if that is your own function, and the classes of
            the containers in `params`.
    """
    contents = storage.read(path)
    if not isinstance(objective, Objective):
        return Model(contents)
    if objective.params is not None:
        if flatten(objective.params).size != contents.params.shape[1]:
            raise ValueError("the objective's params are not those that the model was trained with")
        contents = contents._replace(params_template=objective.params)
    if objective.inverse_link is not None:
        if contents.link is None:
            raise ValueError(
                "the objective has an inverse_link, but the model was trained without one"
            )
        contents = contents._replace(link=contents.link._replace(function=objective.inverse_link))
    return Model(contents)
