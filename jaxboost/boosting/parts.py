"""The replaceable parts of a round, and the records that pass between them.

`step.py` calls them in turn. The built-in parts implement these protocols as a user's would. A part
holds only what compiled code depends on; whatever changes from round to round is in its state,
which can be any pytree of arrays.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from jaxtyping import Array, Bool, Float, Int32, PyTree, Shaped, UInt32

from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss, Curvature, Scalar
from jaxboost.objectives.bound import Margins
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.penalties import Penalties
from jaxboost.trees.structure import Structure

Key = UInt32[Array, ""]  # a seed, for `draws.fold_in` or `jax.random.key`
RowCounts = Shaped[Array, " rows"]  # whether each row is in a round's sample, or how many times
Values = Float[Array, "values nodes"]  # of each output's leaves, or a linear model's coefficients
Info = Mapping[str, Array]  # for `model.history["update"]`: scalars, or an entry for each output
Features: TypeAlias = PyTree  # bins, sorted values or numbers; prediction needs only its `columns`
FeatureColumns: TypeAlias = PyTree
ManyMargins = TypeVar("ManyMargins")  # margins, or a pytree of them

NO_INFO: Info = MappingProxyType({})


class Quadratic(NamedTuple):
    """A quadratic model of each row's loss, g·w + ½h·w², to which a learner is fitted.

    Attributes:
        gradient: g, not yet weighted, of shape `(outputs, rows)`.
        curvature: h, of the same shape, or a matrix for each row.
        leaf_curvature: Another h for the leaves' values, if the first is only to choose splits.
        penalties: What holds a tree back. By default they are the parameters of `train`.
    """

    gradient: Margins
    curvature: Curvature
    leaf_curvature: Curvature | None = None
    penalties: Penalties | None = None


class Trees(NamedTuple):
    """A round's trees, without their leaf values. Each array has a leading axis of trees."""

    structure: Structure
    covers: Float[Array, "trees nodes"]  # the curvature in each node


class Fitted(Protocol):
    """A learner that has been fitted to a quadratic, before its step is chosen.

    This is all that `step` and combiners use. The update rules for trees need a `FittedTrees`.
    """

    @property
    def trees(self) -> Trees | None:
        """The trees, or None for a linear model."""

    @property
    def values(self) -> Values:
        """The values that minimise the quadratic: w = -G / (H + λ) in each leaf."""

    @property
    def is_finite(self) -> Bool[Array, ""]:
        """Whether all sums were. If not, the values are 0, and the fit is to end in an error."""

    def add_to(self, margins: ManyMargins, values: Values) -> ManyMargins:
        """Move the training rows by these values."""


class Step(NamedTuple):
    """The values that an update rule has chosen for a fitted learner.

    Attributes:
        values: What is added to the model, with shrinkage applied.
        info: What to record in the history.
        total_loss: The loss after the step, if the rule happens to know it.
    """

    values: Values
    info: Info = NO_INFO
    total_loss: Scalar | None = None


@runtime_checkable
class UpdateRule(Protocol):
    """How a loss's derivatives become a step."""

    def init(self, loss: BoundLoss, margins: Margins) -> PyTree:
        """Make the rule's state before the first round."""

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: PyTree, hyper: Hyperparams
    ) -> tuple[Quadratic, PyTree]:
        """Model the loss around the margins. Returns the quadratic and the next state."""

    def choose_step(
        self, loss: BoundLoss, margins: Margins, fitted: PyTree, state: PyTree, hyper: Hyperparams
    ) -> tuple[Step, PyTree]:
        """Turn `fitted.values` into the round's step. Returns that and the next state."""


@runtime_checkable
class Sampler(Protocol):
    """Which rows a learner is fitted to."""

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        """Choose how many times each row counts: a mask, or weights of 0 or more."""


@runtime_checkable
class Learner(Protocol):
    """The kind of function that each round adds."""

    def init(self, features: Features, margins: Margins) -> PyTree:
        """Make the learner's state before the first round."""

    def fit(
        self,
        key: Key,
        features: Features,
        loss: BoundLoss,
        margins: Margins,
        quadratic: Quadratic,
        row_counts: RowCounts,
        state: PyTree,
        hyper: Hyperparams,
    ) -> Fitted:
        """Minimise the quadratic on the sampled rows."""

    def record(self, state: PyTree, values: Values) -> PyTree:
        """Bring the state up to date with the values that were added."""

    def add_to(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        trees: Trees | None,
        margins: ManyMargins,
        values: Values,
    ) -> ManyMargins:
        """Move any rows by a round's values."""


class Dropout(NamedTuple):
    """Which earlier rounds dart left out of a round, and how it then rescaled them."""

    is_dropped: Bool[Array, " rounds"]
    kept_share: Scalar  # of the dropped rounds
    new_share: Scalar  # of the new round


class Rescaling(NamedTuple):
    """What a round did to the rounds before it. A model stores this, to do the same."""

    momentum: Scalar  # the share of the last round's move that was repeated
    dropout: Dropout | None = None


class Start(NamedTuple):
    """Where a round begins."""

    whole_margins: Margins  # those of the whole model, at which the loss's parameters are trained
    margins: Margins  # those at which the learner is fitted
    rescaling: Rescaling
    kept: PyTree = None  # anything that the combiner will need again in `add`


class Combined(NamedTuple):
    """The model after a round."""

    margins: Margins
    state: PyTree
    step: Step  # as it was added; its `total_loss` must be None if that no longer holds


class HeldOut(NamedTuple):
    """The margins of an evaluation set, and under momentum how far the last round moved them."""

    margins: Margins
    velocity: Margins | None


class Round(NamedTuple):
    """What one round added to the model.

    Attributes:
        trees: The trees, or None for a linear model.
        values: Their leaf values after shrinkage, or the changes of the coefficients.
        rescaling: What became of earlier rounds.
        params: The loss's own parameters.
        loss: The mean loss afterwards; NaN if a loss, derivative or leaf value was not finite.
        info: What the update rule recorded.
    """

    trees: Trees | None
    values: Values
    rescaling: Rescaling
    params: Float[Array, " params"]
    loss: Scalar
    info: Info


SplitTable = Int32[Array, "trees nodes columns"]
AddRound = Callable[[PyTree], PyTree]  # moves some rows' margins, or a pytree of them, by a round


@runtime_checkable
class Combiner(Protocol):
    """How a round's step joins the model so far."""

    @property
    def moves_margins(self) -> bool:
        """Whether a round can begin elsewhere than where the last one's step ended."""

    def init(self, features: Features, margins: Margins, velocity: Margins | None) -> PyTree:
        """Make the state before the first round. Under momentum there is a last move to repeat."""

    def start(
        self,
        key: Key,
        kernels: Kernels,
        columns: FeatureColumns,
        margins: Margins,
        state: PyTree,
        hyper: Hyperparams,
    ) -> Start:
        """Choose the margins at which this round is fitted."""

    def add(self, start: Start, fitted: Fitted, step: Step, state: PyTree) -> Combined:
        """Add the step to the training rows."""

    def follow(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        held_out: HeldOut,
        add_round: AddRound,
        rescaling: Rescaling,
        state: PyTree,
    ) -> HeldOut:
        """Do the same to an evaluation set. The state is as `add` left it."""
