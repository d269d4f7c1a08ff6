"""A fitted model."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, Float, Int32
from numpy.typing import ArrayLike

from jaxboost.data import arrays
from jaxboost.data.arrays import Table
from jaxboost.data.schema import Matrix
from jaxboost.data.sparse import SciPyMatrix, SparseTable
from jaxboost.data.tables import read_like
from jaxboost.model import describe, storage
from jaxboost.model.contents import Contents, History
from jaxboost.model.in_jax import as_jax_function
from jaxboost.model.learners import HostMargins, Learner, LinearLearner, TreeLearner
from jaxboost.model.link import FrozenLink, apply_in_numpy, needs_numpy, with_function
from jaxboost.native.host import require_memory
from jaxboost.native.xla import refuse_if_forked
from jaxboost.objectives.objective import Objective, ParamsTree
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.trees.forest import Forest

if TYPE_CHECKING:
    import pandas
    import xgboost
    from matplotlib.figure import Figure

Rounds = tuple[int, int] | None


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Boosted trees, as returned by `train` or `load`."""

    contents: Contents
    # These two are made on first use, and kept since they make later predictions faster.
    _link: FrozenLink | None = None
    _tree_learner: TreeLearner | None = None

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
        """One of "completed", "early_stopping", "callback", "stalled" and "interrupted"."""
        return self.contents.stop_reason

    @property
    def intercept(self) -> Float[np.ndarray, " outputs"]:
        """The margins before the first round."""
        return self.contents.intercept

    @property
    def forest(self) -> Forest:
        """The trees of all rounds, before any rescaling by momentum or dart."""
        return self.contents.forest

    @property
    def n_outputs(self) -> int:
        """The number of margins that each row has."""
        return self.contents.n_outputs

    @property
    def n_rounds(self) -> int:
        """The number of rounds that were trained, including any after the best."""
        return self.contents.n_rounds

    @property
    def n_rounds_in_use(self) -> int:
        """How many rounds `predict` uses by default: all, or with early stopping up to the best."""
        return self.contents.n_rounds_in_use

    @property
    def coefficients(self) -> Float[np.ndarray, "outputs features_and_bias"]:
        """The weights of `booster="gblinear"`. The bias, which is last, adds to the intercept."""
        if not self.contents.is_linear:
            raise AttributeError("only booster='gblinear' has coefficients")
        return self.contents.coefficients(0, self.n_rounds_in_use)

    @property
    def feature_names(self) -> list[str]:
        """The names of the training table's columns, or f0, f1 and so on if it had none."""
        schema = self.contents.schema
        return [schema.name(index) for index in range(schema.n_features)]

    @property
    def loss_params(self) -> ParamsTree:
        """The loss's own parameters, as of the last round that `predict` uses by default."""
        return self.loss_params_after(self.n_rounds_in_use)

    def loss_params_after(self, n_rounds: int) -> ParamsTree:
        """Return the loss's own parameters after so many rounds."""
        if not 0 <= n_rounds <= self.n_rounds:
            raise ValueError(f"n_rounds must be from 0 to {self.n_rounds}, not {n_rounds}")
        return unflatten(self.contents.params_template, self.contents.params[n_rounds].copy())

    def __repr__(self) -> str:
        schema = self.contents.schema
        link = self.contents.link
        last_round = self.n_rounds_in_use - 1
        losses = {
            name: float(f"{curves['loss'][last_round]:.4g}")
            for name, curves in self.history.items()
            if "loss" in curves and last_round >= 0
        }
        facts = {
            "n_rounds": self.n_rounds,
            "best_iteration": self.best_iteration,
            "n_features": schema.n_features,
            "n_categorical": len(schema.categories) or None,
            "n_outputs": self.n_outputs,
            "n_leaves": int((self.forest.left == 0).sum()),
            "link": link and (link.name or "own"),
            "loss": losses or None,
        }
        shown = (f"{name}={value!r}" for name, value in facts.items() if value is not None)
        return f"Model({', '.join(shown)})"

    def __reduce__(self) -> tuple[type["Model"], tuple[Contents]]:
        return Model, (self.contents,)

    def predict(
        self,
        X: Table,
        *,
        output_margin: bool = False,
        iteration_range: Rounds = None,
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
        features = self._read(X)
        first, stop = self._rounds(iteration_range)
        offset = self._read_offset(base_margin, len(features))
        margins = self.margins(features, offset, first, stop)
        extra_arrays = arrays.as_extras(extras, len(features))
        return self._predictions(margins, output_margin, extra_arrays, stop)

    def staged_predict(
        self,
        X: Table,
        *,
        output_margin: bool = False,
        extras: Mapping[str, ArrayLike] | None = None,
        base_margin: ArrayLike | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield the predictions after each round, including any after the best."""
        features = self._read(X)
        extra_arrays = arrays.as_extras(extras, len(features))
        offset = self._read_offset(base_margin, len(features))
        stages = self._learner.staged_margins(features, self._first_margins(offset, len(features)))
        for n_rounds, margins in enumerate(stages, start=1):
            yield self._predictions(margins, output_margin, extra_arrays, n_rounds)

    def leaves(
        self, X: Table, *, iteration_range: Rounds = None
    ) -> Int32[np.ndarray, "rows trees"]:
        """Return the node that each row reaches in each tree, numbered as in `dump`."""
        features = self._read(X)
        first, stop = self._rounds(iteration_range)
        return self._trees.leaves(features, first, stop)

    def contributions(
        self, X: Table, *, iteration_range: Rounds = None, base_margin: ArrayLike | None = None
    ) -> Float[np.ndarray, "rows *outputs features_and_bias"]:
        """Return exact TreeSHAP values (Lundberg et al. 2020), with the bias last.

        They add up to the margins. For gblinear they are the terms of its sum.
        """
        features = self._read(X)
        first, stop = self._rounds(iteration_range)
        shape = (len(features), self.n_outputs, features.shape[1] + 1)
        n_bytes = np.prod(shape, dtype=float) * self.intercept.itemsize
        require_memory(n_bytes, "the array of contributions")
        terms = np.zeros(shape, self.intercept.dtype)
        offset = self._read_offset(base_margin, len(features))
        terms[..., -1] = self._first_margins(offset, len(features)).T
        self._learner.add_contributions(features, terms, first, stop)
        return terms[:, 0] if self.n_outputs == 1 else terms

    def importance(self, kind: str = "gain") -> Float[np.ndarray, " features"]:
        """Return how much each feature matters.

        Args:
            kind: "weight" for the number of a feature's splits, "gain" or "cover" for a mean over
                them, or "total_gain" or "total_cover" for a sum. For gblinear, every kind is the
                size of the feature's weights.
        """
        return self._learner.importance(kind, self.n_rounds_in_use)

    def dump(self) -> str:
        """Return the trees that `predict` uses, as text."""
        return self._learner.dump(self.n_rounds_in_use)

    def nodes(self) -> "pandas.DataFrame":
        """Return the trees that `predict` uses, as a pandas DataFrame with a row per node."""
        forest = self.contents.forest_after(self.n_rounds_in_use)
        return describe.node_table(forest, self.contents.schema)

    def plot_history(self) -> "Figure":
        """Draw the learning curves."""
        from jaxboost.model import plots

        return plots.plot_history(self.history, self.best_iteration)

    def plot_importance(self, kind: str = "gain", top: int = 20) -> "Figure":
        """Draw the `top` features by that kind of `importance`."""
        from jaxboost.model import plots

        return plots.plot_importance(self.importance(kind), self.contents.schema, kind, top)

    def plot_tree(self, tree: int = 0, max_depth: int = 4) -> "Figure":
        """Draw one of the trees that `predict` uses, down to some depth."""
        from jaxboost.model import plots

        forest = self.contents.forest_after(self.n_rounds_in_use)
        if tree not in range(len(forest.sizes)):
            raise ValueError(f"there is no tree {tree} among the {len(forest.sizes)} in use")
        rows = describe.node_rows(forest.trees(tree, tree + 1), self.contents.schema)
        return plots.plot_tree(list(rows), max_depth)

    def encode(self, X: Table) -> np.ndarray | SciPyMatrix:
        """Return features as the trees see them: in order, categories as codes, NaN for missing."""
        features = self._read(X)
        return features.matrix if isinstance(features, SparseTable) else features

    def as_jax(self, *, output_margin: bool = False) -> Callable[..., Array]:
        """Return `predict(X, extras=None, base_margin=None)`, for use inside `jit`.

        X must be as `encode` gives it.
        """
        refuse_if_forked()
        link = None if output_margin else self._frozen_link()
        add_rounds = self._learner.add_rounds_in_jax(self.n_rounds_in_use)
        return as_jax_function(self.contents, add_rounds, link)

    def to_xgboost(
        self, *, output_margin: bool = False, by_code: bool = False, dense: bool = False
    ) -> "xgboost.Booster":
        """Return an `xgboost.Booster` that predicts the same from tables like that of training.

        Where XGBoost would read such a table differently, this raises an error that says which of
        these to ask for.

        Args:
            output_margin: Whether to leave out the inverse link, which XGBoost may not have.
            by_code: Whether the booster is to take `encode(X)`, and not the table itself.
            dense: Whether the booster is to take dense rows, though training had a sparse matrix.
        """
        from jaxboost.model.export import as_xgboost

        document = as_xgboost(self.contents, self.n_rounds_in_use, output_margin, by_code, dense)
        import xgboost

        text = json.dumps(document, ensure_ascii=False)
        return xgboost.Booster(model_file=bytearray(text.encode()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file. If this fails, whatever was at `path` is left as it was."""
        storage.write(self.contents, path)

    def margins(
        self, features: Matrix, base_margin: np.ndarray | None, first: int, stop: int
    ) -> HostMargins:
        """Return the margins of rounds `first` up to `stop`, for arrays that are validated."""
        start = self._first_margins(base_margin, len(features))
        return self._learner.add_rounds(features, start, first, stop)

    @property
    def _learner(self) -> Learner:
        return LinearLearner(self.contents) if self.contents.is_linear else self._trees

    @property
    def _trees(self) -> TreeLearner:
        """The model's trees, of which a linear model has none."""
        if self._tree_learner is None or self._tree_learner.contents is not self.contents:
            self._tree_learner = TreeLearner(self.contents)
        return self._tree_learner

    def _read(self, X: Table) -> Matrix:
        return read_like(X, self.contents.schema)

    def _read_offset(self, base_margin: ArrayLike | None, n_rows: int) -> np.ndarray | None:
        return None if base_margin is None else arrays.as_base_margin(base_margin, n_rows)

    def _first_margins(self, offset: np.ndarray | None, n_rows: int) -> HostMargins:
        """Return the margins before any round: the intercept, plus any offset."""
        arrays.require_base_margin(offset, self.contents.needs_base_margin)
        margins = self.intercept[:, None].repeat(n_rows, axis=1)
        if offset is not None:
            margins += arrays.by_output(offset, self.n_outputs).astype(margins.dtype)
        return margins

    def _predictions(
        self,
        margins: HostMargins,
        output_margin: bool,
        extras: Mapping[str, np.ndarray],
        n_rounds: int,
    ) -> np.ndarray:
        """Turn the margins after so many rounds into what a user gets, with an entry per row."""
        link = self.contents.link
        if output_margin or link is None:
            return margins[0] if self.n_outputs == 1 else np.ascontiguousarray(margins.T)
        params = self.contents.params[n_rounds]
        if needs_numpy(link):
            return apply_in_numpy(link, margins, self.contents.params_template, params)
        frozen = self._frozen_link()
        assert frozen is not None
        with jax.enable_x64(margins.dtype == np.float64):
            return frozen(margins, extras, params)

    def _frozen_link(self) -> FrozenLink | None:
        """Return the inverse link, traced for this model's margins, if it has one."""
        link = self.contents.link
        if self._link is None and link is not None:
            dtype = self.intercept.dtype
            with jax.enable_x64(dtype == np.float64):
                self._link = FrozenLink(link, self.contents.params_template, self.n_outputs, dtype)
        return self._link

    def _rounds(self, iteration_range: Rounds) -> tuple[int, int]:
        """Return the first round that is asked for, and the one after the last."""
        if iteration_range is None:
            return 0, self.n_rounds_in_use
        first, stop = iteration_range
        if stop == 0 < self.n_rounds:
            raise ValueError(
                f"iteration_range={iteration_range} is ambiguous: it holds no rounds, but XGBoost "
                "takes an end of 0 for the last. Leave it out, or give the end; with no rounds, "
                "the margin is model.intercept"
            )
        if not 0 <= first <= stop <= self.n_rounds:
            raise ValueError(
                f"iteration_range must lie within (0, {self.n_rounds}), not {iteration_range}"
            )
        return first, stop


def load(path: str | os.PathLike[str], objective: Objective | None = None) -> Model:
    """Read a model that `Model.save` wrote. No code from the file is run.

    Args:
        path: The file.
        objective: Supplies the inverse link, if that is your own function, and the classes of
            the containers in `params`.

    Raises:
        ValueError: If the objective's inverse link is not the one that the model was trained with.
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
        n_outputs = contents.n_outputs
        dtype = contents.intercept.dtype
        with jax.enable_x64(dtype == np.float64):
            link = with_function(
                contents.link, objective.inverse_link, contents.params_template, n_outputs, dtype
            )
        contents = contents._replace(link=link)
    return Model(contents)
