"""The table of training parameters.

Validation, the traced `Hyperparams`, what a sweep's members can share, and the help for `train` all
come from it. After editing it, run `make keywords`.
"""

from __future__ import annotations  # so that the types can be shown as they are written

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jax.typing import ArrayLike

from jaxboost.boosting.parts import Combiner, Learner, Sampler, UpdateRule
from jaxboost.boosting.samplers import SAMPLERS
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Auto
from jaxboost.objectives.objective import keywords_taken
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.trees.structure import MAX_DEPTH

Function = Callable[..., Any]
Schedule = Callable[[Any], ArrayLike]
Column = int | str


@dataclasses.dataclass(frozen=True)
class Spec:
    """What the table says of one parameter.

    Attributes:
        doc: Its meaning.
        at_least: Its least value, if it is a number.
        above: Or a bound that it must exceed.
        at_most: Its greatest value.
        is_whole: Whether it must be an integer.
        choices: The names that it may be.
        takes: The types of objects that it may also be.
        needs: Another parameter, and the values of that without which this has no effect.
        is_for_linear: Whether it has an effect with `booster="gblinear"`.
        is_traced: Whether it is one of the `Hyperparams`, whose values never recompile.
        is_switched_on: For a traced parameter that needs code of its own, whether a value does.
    """

    doc: str
    at_least: float | None = None
    above: float | None = None
    at_most: float = math.inf
    is_whole: bool = False
    choices: Collection[object] = ()
    takes: tuple[Any, ...] = ()
    needs: tuple[str, tuple[str, ...]] | None = None
    is_for_linear: bool = False
    is_traced: bool = False
    is_switched_on: Callable[[Any], bool] | None = None


def _param(default: object, doc: str, **spec: Any) -> Any:
    return dataclasses.field(default=default, metadata={"spec": Spec(doc, **spec)})


def _traced(default: object, doc: str, **spec: Any) -> Any:
    return _param(default, doc, is_traced=True, **spec)


_DART = ("booster", ("dart",))
_APPROX = ("tree_method", ("approx",))
_GOSS = ("sampling_method", ("goss",))
_GUARDED = ("update", ("newton", "hybrid"))


@dataclasses.dataclass(frozen=True)
class Params:
    """The parameters of `train`, validated."""

    n_estimators: int = _param(
        100, "Rounds.", at_least=0, at_most=2**31 - 1, is_whole=True, is_for_linear=True
    )
    learning_rate: float | Schedule = _traced(
        0.1,
        "Multiplies every leaf. It may be a JAX function of the round.",
        above=0,
        takes=(Callable,),
        is_for_linear=True,
    )
    momentum: float | str | Schedule = _traced(
        0.0,
        "The share of its last move that each round repeats, a schedule, or 'nesterov'.",
        at_least=0,
        at_most=1,
        choices=("nesterov",),
        takes=(Callable,),
        is_switched_on=lambda momentum: momentum != 0,
    )
    max_depth: int = _traced(
        6,
        "The most splits on a path from the root. With max_leaves, 0 means 30.",
        at_least=0,
        at_most=MAX_DEPTH,
        is_whole=True,
    )
    reg_lambda: float = _traced(1.0, "L2 penalty on leaf values.", at_least=0, is_for_linear=True)
    reg_alpha: float = _traced(0.0, "L1 penalty on leaf values.", at_least=0, is_for_linear=True)
    gamma: float = _traced(0.0, "The least gain of a split.", at_least=0)
    min_child_weight: float = _traced(1.0, "The least curvature in a leaf.", at_least=0)
    min_child_samples: int = _traced(
        0,
        "The fewest rows in a leaf. Above 1, it doubles the cost of histograms.",
        at_least=0,
        is_whole=True,
        is_switched_on=lambda count: count > 1,
    )
    min_equivalent_samples: float | None = _traced(
        None,
        "Replaces min_child_weight with so many rows of the round's mean curvature.",
        at_least=0,
        is_switched_on=lambda count: count is not None,
    )
    max_delta_step: float = _traced(
        0.0, "The largest leaf value before shrinkage; 0 for no limit.", at_least=0
    )
    subsample: float = _traced(
        1.0,
        "Each row's chance of being used in a round.",
        above=0,
        at_most=1,
        needs=("sampling_method", ("uniform", "bootstrap", "gradient_based")),
    )
    colsample_bytree: float = _traced(
        1.0, "The share of the features that a tree may use.", above=0, at_most=1
    )
    colsample_bylevel: float = _traced(
        1.0, "The share of a tree's features that a level may use.", above=0, at_most=1
    )
    colsample_bynode: float = _traced(
        1.0, "The share of a level's features that a node may use.", above=0, at_most=1
    )
    scale_pos_weight: float = _param(
        1.0, "Multiplies the loss of rows with y = 1.", above=0, is_for_linear=True
    )
    random_state: int = _traced(
        0,
        "The seed for sampling.",
        at_least=0,
        at_most=2**32 - 1,
        is_whole=True,
        is_for_linear=True,
    )
    base_score: ArrayLike | Sequence[float] | None = _param(
        None, "The intercept, as a margin. By default it is fitted.", is_for_linear=True
    )
    update: str | Auto | UpdateRule | Function = _param(
        "auto",
        "How derivatives become a step: a name, an Auto, a rule, or a function of (g, h).",
        choices=("auto", "newton", "hybrid", "gradient", "natural"),
        takes=(Auto, UpdateRule, Callable),
        is_for_linear=True,
    )
    safeguard: str | Function = _param(
        "clip",
        "What becomes of a Hessian that is not positive: a name, or a function of (g, h).",
        choices=tuple(SAFEGUARDS),
        takes=(Callable,),
        needs=_GUARDED,
        is_for_linear=True,
    )
    line_search: str | None = _param(
        None,
        "Stretches a round's leaves, together or each alone, to minimise the loss.",
        choices=("tree", "leaf"),
    )
    multi_strategy: str | None = _param(
        None,
        "Whether outputs share trees. By default they do only under a full curvature.",
        choices=("one_output_per_tree", "multi_output_tree"),
    )
    row_sampler: Sampler | Function | None = _param(
        None,
        "A sampler, or a function of (key, g, h), that says how often each row counts.",
        takes=(Sampler, Callable),
    )
    split_criterion: Function | None = _param(
        None, "A function of a split's two sides that gives its gain.", takes=(Callable,)
    )
    leaf_solver: Function | None = _param(
        None, "A function of the leaves' sums that gives their values.", takes=(Callable,)
    )
    learner: Callable[[Tree], Learner] | None = _param(
        None, "A function from the usual Tree to the learner to use instead.", takes=(Callable,)
    )
    combiner: Callable[[Combiner], Combiner] | None = _param(
        None, "A function from the usual combiner to the one to use instead.", takes=(Callable,)
    )
    hessian_floor: float = _traced(
        1e-6,
        "The least Hessian that the safeguard leaves.",
        at_least=0,
        needs=_GUARDED,
        is_for_linear=True,
    )
    tree_method: str = _param(
        "hist",
        "Whether splits are sought between bins, at quantiles of the curvature, or everywhere.",
        choices=("auto", "hist", "approx", "exact"),
    )
    proposal: str = _param(
        "tree", "How often those quantiles are found.", choices=("tree", "node"), needs=_APPROX
    )
    sketch_eps: float = _traced(
        0.03, "The share of the curvature between two of them.", above=0, at_most=1, needs=_APPROX
    )
    grow_policy: str = _param(
        "depthwise",
        "Whether a tree grows level by level, or by the split that gains most.",
        choices=("depthwise", "lossguide"),
    )
    max_leaves: int | None = _param(
        None, "The most leaves in a tree.", at_least=2, at_most=1 << 20, is_whole=True
    )
    sampling_method: str = _param("uniform", "How rows are drawn.", choices=tuple(SAMPLERS))
    top_rate: float = _traced(
        0.2, "The share of the steepest rows that is kept.", at_least=0, at_most=1, needs=_GOSS
    )
    other_rate: float = _traced(
        0.1, "The share of all rows that is drawn from the rest.", above=0, at_most=1, needs=_GOSS
    )
    num_parallel_tree: int = _param(
        1,
        "Trees that are averaged in each round, as in a random forest.",
        at_least=1,
        at_most=1 << 16,
        is_whole=True,
    )
    booster: str = _param(
        "gbtree",
        "Trees, trees with dropout, or a linear model.",
        choices=("gbtree", "dart", "gblinear"),
        is_for_linear=True,
    )
    rate_drop: float = _traced(
        0.1, "Each earlier round's chance of being dropped.", at_least=0, at_most=1, needs=_DART
    )
    skip_drop: float = _traced(
        0.0, "The chance that a round drops none.", at_least=0, at_most=1, needs=_DART
    )
    one_drop: bool = _traced(
        False, "Whether a round drops at least one.", choices=(False, True), needs=_DART
    )
    normalize_type: str = _param(
        "tree",
        "Whether a new round weighs as much as one dropped round, or as all of them.",
        choices=("tree", "forest"),
        needs=_DART,
    )
    monotone_constraints: Mapping[Any, int] | Sequence[int] | str | None = _param(
        None, "1 or -1 for the columns in which the margins may only rise or fall."
    )
    interaction_constraints: Sequence[Sequence[Column]] | str | None = _param(
        None, "Groups of columns. A path from the root stays within one."
    )
    early_stopping_rounds: int | None = _param(
        None,
        "Stop after so many rounds without a new best on the last evaluation set.",
        at_least=1,
        is_whole=True,
        is_for_linear=True,
    )
    early_stopping_metric: Any = _param(
        None, "The metric to watch; by default the loss.", is_for_linear=True
    )

    @property
    def auto(self) -> Auto | None:
        """The constants of the default update, or None under another."""
        if isinstance(self.update, Auto):
            return self.update
        return Auto() if self.update == "auto" else None

    @property
    def user_objects(self) -> list[str]:
        """The parameters that hold parts which the user has written as classes."""
        are_objects = {
            "update": isinstance(self.update, UpdateRule),
            "row_sampler": isinstance(self.row_sampler, Sampler),
            "learner": self.learner is not None,
            "combiner": self.combiner is not None,
        }
        return [name for name, is_object in are_objects.items() if is_object]

    @property
    def switches(self) -> tuple[bool, ...]:
        """Which of the traced parameters that need code of their own are in use."""
        return tuple(
            spec.is_switched_on(getattr(self, name))
            for name, spec in SPECS.items()
            if spec.is_switched_on
        )

    def names_taken(self, offered: Collection[str]) -> set[str]:
        """Find those of the offered keywords that one of the user's own parts takes."""
        if self.user_objects:
            return set(offered)  # they can read any of them from the loss's rows
        functions = [(self.update, 2), (self.row_sampler, 3), (self.leaf_solver, 1)]
        return {
            name
            for function, n_positional in functions
            for name in keywords_taken(function, offered, n_positional)
        }


SPECS: dict[str, Spec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(Params)
}
TRACED = tuple(name for name, spec in SPECS.items() if spec.is_traced)
