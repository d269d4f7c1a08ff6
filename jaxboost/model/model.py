"""A fitted model."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from jaxboost.data import arrays
from jaxboost.data.binning import host_columns
from jaxboost.data.bins import padded_size
from jaxboost.data.schema import Matrix, Schema
from jaxboost.data.tables import read_like
from jaxboost.model import describe, linear, storage
from jaxboost.model.contents import Contents, History
from jaxboost.model.export import as_xgboost
from jaxboost.model.in_jax import as_jax_function, margins_function
from jaxboost.model.link import FrozenLink, apply_in_numpy, needs_numpy, with_function
from jaxboost.native.host import require_memory
from jaxboost.native.xla import refuse_if_forked
from jaxboost.objectives.objective import Objective
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.trees import predict as routing
from jaxboost.trees.forest import Forest
from jaxboost.trees.shapley import add_contributions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rounds = tuple[int, int] | None
HostMargins = Float[np.ndarray, "outputs rows"]


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Boosted trees, as returned by `train` or `load`."""

    contents: Contents
    _link: FrozenLink | None = None
    _binned: tuple[int, routing.BinnedForest] | None = None  # for so many rounds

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
    def coefficients(self) -> Float[np.ndarray, "outputs features_and_bias"]:
        """The weights of `booster="gblinear"`. The bias, which is last, adds to the intercept."""
        if not self._is_linear:
            raise AttributeError("only booster='gblinear' has coefficients")
        return self.contents.weights[: self._rounds(None)[1]].sum(axis=0)

    @property
    def _is_linear(self) -> bool:
        return self.contents.n_parallel == 0

    @property
    def feature_names(self) -> list[str]:
        return list(map(self.contents.schema.name, range(self.contents.schema.n_features)))

    @property
    def loss_params(self) -> Any:
        """The loss's own parameters, as of the last round that `predict` uses by default."""
        return self.loss_params_after(self._rounds(None)[1])

    def loss_params_after(self, n_rounds: int) -> Any:
        """The loss's own parameters after so many rounds."""
        if not 0 <= n_rounds <= self.n_rounds:
            raise ValueError(f"n_rounds must be from 0 to {self.n_rounds}, not {n_rounds}")
        return unflatten(self.contents.params_template, self.contents.params[n_rounds].copy())

    def __repr__(self) -> str:
        schema, link, rounds = self.contents.schema, self.contents.link, self._rounds(None)[1]
        sets = [(name, own) for name, own in self.history.items() if "loss" in own and rounds]
        facts = {
            "n_rounds": self.n_rounds,
            "best_iteration": self.best_iteration,
            "n_features": schema.n_features,
            "n_categorical": len(schema.categories) or None,
            "n_outputs": self.n_outputs,
            "n_leaves": int((self.forest.left == 0).sum()),
            "link": link and (link.name or "own"),
            "loss": {name: float(f"{own['loss'][rounds - 1]:.4g}") for name, own in sets} or None,
        }
        shown = (f"{name}={value!r}" for name, value in facts.items() if value is not None)
        return f"Model({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.contents,)

    def predict(
        self,
        X: Any,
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
        features, (first, stop) = self._read(X), self._rounds(iteration_range)
        margins = self.margins(features, self._offset(base_margin, len(features)), first, stop)
        return self._shown(margins, output_margin, arrays.as_extras(extras, len(features)), stop)

    def staged_predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        extras: Mapping[str, ArrayLike] | None = None,
        base_margin: ArrayLike | None = None,
    ) -> Iterator[np.ndarray]:
        """The predictions after each round, including any after the best."""
        features, known = self._read(X), self.contents
        n_rows, per_round = len(features), known.trees_per_round
        given, offset = arrays.as_extras(extras, n_rows), self._offset(base_margin, n_rows)
        if self._is_linear or len(known.drops):
            for stop in range(1, self.n_rounds + 1):
                yield self._shown(
                    self.margins(features, offset, 0, stop), output_margin, given, stop
                )
            return
        margins, binned = self._start(offset, n_rows), routing.bin_forest(self.forest)
        columns, move = tuple(host_columns(features, binned.cuts, padded_size(n_rows))), 0 * margins
        for index, momentum in enumerate(known.momentum):
            move *= momentum
            starts = binned.starts[index * per_round : (index + 1) * per_round + 1]
            routing.add_leaves(starts, binned.splits, binned.values, 0, move, columns, 0, n_rows)
            margins = margins + move
            yield self._shown(margins.copy(), output_margin, given, index + 1)

    def leaves(self, X: Any, *, iteration_range: Rounds = None) -> Int32[np.ndarray, "rows trees"]:
        """The node that each row reaches in each tree, numbered as in `dump`."""
        features, (first, stop) = self._read(X), self._rounds(iteration_range)
        trees = self._trees(first, stop)
        require_memory(4 * len(features) * len(trees), "the array of leaves")
        return routing.find_leaves(self._binned_after(stop), features, trees).T

    def contributions(
        self, X: Any, *, iteration_range: Rounds = None, base_margin: ArrayLike | None = None
    ) -> Float[np.ndarray, "rows *outputs features_and_bias"]:
        """Exact TreeSHAP values, with the bias last. They add up to the margins."""
        features, (first, stop) = self._read(X), self._rounds(iteration_range)
        shape = (len(features), self.n_outputs, features.shape[1] + 1)
        require_memory(
            np.prod(shape, dtype=float) * self.intercept.itemsize, "the array of contributions"
        )
        found = np.zeros(shape, self.intercept.dtype)
        found[..., -1] = self._start(self._offset(base_margin, len(features)), len(features)).T
        if self._is_linear:
            linear.add_terms(self.contents.weights[first:stop].sum(axis=0), features, found)
        else:
            trees = self._trees(first, stop)
            add_contributions(
                self.contents.forest_after(stop).trees(trees.start, trees.stop), features, found
            )
        return found[:, 0] if self.n_outputs == 1 else found

    def importance(self, kind: str = "gain") -> Float[np.ndarray, " features"]:
        """By feature: "gain", "cover", "total_gain", "total_cover" or "weight" (its splits)."""
        if self._is_linear:
            return np.abs(self.coefficients[:, :-1]).sum(axis=0, dtype=float)
        return describe.importance(self._in_use(), self.contents.schema.n_features, kind)

    def dump(self) -> str:
        """The trees that `predict` uses, as text."""
        if self._is_linear:
            return linear.dump(self.coefficients, self.contents.schema)
        return describe.dump(self._in_use(), self.contents.schema)

    def nodes(self) -> Any:
        """The trees that `predict` uses, as a pandas DataFrame with a row per node."""
        return describe.node_table(self._in_use(), self.contents.schema)

    def plot_history(self) -> "Figure":
        """The learning curves."""
        from jaxboost.model import plots

        return plots.plot_history(self.history, self.best_iteration)

    def plot_importance(self, kind: str = "gain", top: int = 20) -> "Figure":
        from jaxboost.model import plots

        return plots.plot_importance(self.importance(kind), self.contents.schema, kind, top)

    def plot_tree(self, tree: int = 0, max_depth: int = 4) -> "Figure":
        from jaxboost.model import plots

        forest = self._in_use()
        if tree not in range(len(forest.sizes)):
            raise ValueError(f"there is no tree {tree} among the {len(forest.sizes)} in use")
        rows = describe.node_rows(forest.trees(tree, tree + 1), self.contents.schema)
        return plots.plot_tree(list(rows), max_depth)

    def encode(self, X: Any) -> Any:
        """Features as the trees see them: in order, with categories as codes and NaN missing."""
        features = self._read(X)
        return getattr(features, "matrix", features)

    def as_jax(self, *, output_margin: bool = False) -> Callable[..., Array]:
        """`predict(X, extras=None, base_margin=None)` for use inside `jit`; see `encode` for X."""
        refuse_if_forked()
        link = None if output_margin else self._frozen_link()
        return as_jax_function(self.contents, self._rounds(None)[1], link)

    def to_xgboost(
        self, *, output_margin: bool = False, by_code: bool = False, dense: bool = False
    ) -> Any:
        """An `xgboost.Booster` that predicts the same from the kind of table that was trained on.

        Where XGBoost would read such a table differently, this raises an error that says which of
        these to ask for.

        Args:
            output_margin: Whether to leave out the inverse link, which XGBoost may not have.
            by_code: Whether the booster is to take `encode(X)`, and not the table itself.
            dense: Whether the booster is to take dense rows, though training had a sparse matrix.
        """
        document = as_xgboost(self.contents, self._rounds(None)[1], output_margin, by_code, dense)
        import xgboost

        return xgboost.Booster(
            model_file=bytearray(json.dumps(document, ensure_ascii=False).encode())
        )

    def margins(
        self, features: Matrix, base_margin: np.ndarray | None, first: int, stop: int
    ) -> HostMargins:
        """The margins after rounds first..stop, for arrays that are already validated."""
        margins = self._start(base_margin, len(features))
        if self._is_linear:
            return margins + linear.shifts(self.contents.weights[first:stop].sum(axis=0), features)
        if isinstance(features, jax.Array) and first == 0 < stop and margins.dtype == np.float32:
            refuse_if_forked()
            # Only the margins leave the device. The features have been through `missing` already.
            plain = self.contents._replace(schema=Schema(features.shape[1]))
            return np.array(margins_function(plain, stop, features.dtype)(features, margins))
        if first < stop:
            routing.add_trees(self._binned_after(stop), features, margins, self._trees(first, stop))
        return margins

    def _read(self, X: Any) -> Matrix:
        return read_like(X, self.contents.schema)

    def _offset(self, base_margin: Any, n_rows: int) -> np.ndarray | None:
        return None if base_margin is None else arrays.as_base_margin(base_margin, n_rows)

    def _start(self, base_margin: np.ndarray | None, n_rows: int) -> HostMargins:
        if base_margin is None and self.contents.needs_base_margin:
            raise ValueError("the model was trained with a base_margin, so it needs one here too")
        margins = self.intercept[:, None].repeat(n_rows, axis=1)
        if base_margin is not None:
            margins += arrays.by_output(base_margin, self.n_outputs).astype(margins.dtype)
        return margins

    def _shown(
        self, margins: HostMargins, as_margins: bool, extras: Any, n_rounds: int
    ) -> np.ndarray:
        link, params = self.contents.link, self.contents.params[n_rounds]
        if as_margins or link is None:
            return margins[0] if self.n_outputs == 1 else np.ascontiguousarray(margins.T)
        if needs_numpy(link):
            return apply_in_numpy(link, margins, self.contents.params_template, params)
        frozen = self._frozen_link()
        assert frozen is not None
        with jax.enable_x64(margins.dtype == np.float64):
            return frozen(margins, extras, params)

    def _frozen_link(self) -> FrozenLink | None:
        known, dtype = self.contents, self.intercept.dtype
        if self._link is None and known.link is not None:
            with jax.enable_x64(dtype == np.float64):
                self._link = FrozenLink(known.link, known.params_template, self.n_outputs, dtype)
        return self._link

    def _binned_after(self, stop: int) -> routing.BinnedForest:
        """Without momentum or dart, all rounds serve for any."""
        n_rounds, binned = stop if self.contents.reweighs_rounds else self.n_rounds, self._binned
        if binned is None or binned[0] != n_rounds:
            binned = self._binned = (
                n_rounds,
                routing.bin_forest(self.contents.forest_after(n_rounds)),
            )
        return binned[1]

    def _in_use(self) -> Forest:
        return self.contents.forest_after(self._rounds(None)[1])

    def _trees(self, first: int, stop: int) -> range:
        return range(first * self.contents.trees_per_round, stop * self.contents.trees_per_round)

    def _rounds(self, iteration_range: Rounds) -> tuple[int, int]:
        if iteration_range is None:
            return 0, self.n_rounds if self.best_iteration is None else self.best_iteration + 1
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file. If this fails, whatever was at `path` is left as it was."""
        storage.write(self.contents, path)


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
        n_outputs, dtype = len(contents.intercept), contents.intercept.dtype
        with jax.enable_x64(dtype == np.float64):
            link = with_function(
                contents.link, objective.inverse_link, contents.params_template, n_outputs, dtype
            )
        contents = contents._replace(link=link)
    return Model(contents)
