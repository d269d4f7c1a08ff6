"""How a round's step joins the model: by plain addition, with momentum, or with dropout."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.autodiff import bounded_loop
from jaxboost.boosting.draws import DROPOUT, SKIP, fold_in, uniform_draws
from jaxboost.boosting.fitted import add_trees
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.parts import (
    AddRound,
    Combined,
    Dropout,
    FeatureColumns,
    Features,
    Fitted,
    HeldOut,
    Key,
    Rescaling,
    Start,
    Step,
)
from jaxboost.objectives.bound import Margins
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.structure import split_table_width


@dataclasses.dataclass(frozen=True)
class Additive:
    """F <- F + step."""

    moves_margins = False

    def init(self, features: Features, margins: Margins, velocity: Margins | None) -> None:
        return None

    def start(
        self,
        key: Key,
        kernels: Kernels,
        columns: FeatureColumns,
        margins: Margins,
        state: None,
        hyper: Hyperparams,
    ) -> Start:
        return Start(margins, margins, Rescaling(jnp.zeros_like(hyper.momentum)))

    def add(self, start: Start, fitted: Fitted, step: Step, state: None) -> Combined:
        return Combined(fitted.add_to(start.margins, step.values), None, step)

    def follow(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        held_out: HeldOut,
        add_round: AddRound,
        rescaling: Rescaling,
        state: None,
    ) -> HeldOut:
        return add_round(held_out)


def apply_momentum(margins: Margins, velocity: Margins, momentum: Float[Array, ""]) -> HeldOut:
    """Repeat a share of the last round's move."""
    return HeldOut(margins + momentum * velocity, momentum * velocity)


@dataclasses.dataclass(frozen=True)
class Momentum:
    """Nesterov's accelerated boosting (Biau, Cadre and Rouvière 2019).

    The state is the velocity v, the last round's move. A round is fitted at F + μv, and then
    v <- μv + step and F <- F + v.
    """

    moves_margins = True

    def init(self, features: Features, margins: Margins, velocity: Margins | None) -> Margins:
        return jnp.zeros_like(margins) if velocity is None else velocity

    def start(
        self,
        key: Key,
        kernels: Kernels,
        columns: FeatureColumns,
        margins: Margins,
        state: Margins,
        hyper: Hyperparams,
    ) -> Start:
        ahead = apply_momentum(margins, state, hyper.momentum)
        return Start(ahead.margins, ahead.margins, Rescaling(hyper.momentum), kept=ahead.velocity)

    def add(self, start: Start, fitted: Fitted, step: Step, state: Margins) -> Combined:
        margins, velocity = fitted.add_to((start.margins, start.kept), step.values)
        return Combined(margins, velocity, step)

    def follow(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        held_out: HeldOut,
        add_round: AddRound,
        rescaling: Rescaling,
        state: Margins,
    ) -> HeldOut:
        assert held_out.velocity is not None
        return add_round(apply_momentum(held_out.margins, held_out.velocity, rescaling.momentum))


class PastRounds(NamedTuple):
    """Dart's state: the trees so far. Their values are rescaled whenever they are dropped."""

    splits: Int32[Array, "rounds trees nodes columns"]
    values: Float[Array, "rounds values nodes"]
    n_rounds: Int32[Array, ""]


@dataclasses.dataclass(frozen=True)
class Dart:
    """Dropout (Rashmi and Gilad-Bachrach 2015), normalised as in XGBoost.

    A round is fitted without k of the earlier ones. With learning rate η, they are then scaled by
    k / (k + η), and the new round by 1 / (k + η). If `is_per_forest`, k counts as 1.

    Attributes:
        is_per_forest: Whether `normalize_type` is "forest".
        max_rounds: The rounds that there is room for.
        n_trees: The trees in a round.
        n_parallel: How many of them each output has.
        n_nodes: The nodes that each has room for.
    """

    is_per_forest: bool
    max_rounds: int
    n_trees: int
    n_parallel: int
    n_nodes: int

    moves_margins = True

    def init(self, features: Features, margins: Margins, velocity: Margins | None) -> PastRounds:
        routes_shape = (self.max_rounds, self.n_trees, self.n_nodes, split_table_width(features))
        values_shape = (self.max_rounds, self.n_parallel * len(margins), self.n_nodes)
        return PastRounds(
            splits=jnp.zeros(routes_shape, jnp.int32),
            values=jnp.zeros(values_shape, margins.dtype),
            n_rounds=jnp.int32(0),
        )

    def start(
        self,
        key: Key,
        kernels: Kernels,
        columns: FeatureColumns,
        margins: Margins,
        state: PastRounds,
        hyper: Hyperparams,
    ) -> Start:
        dropout = self._draw(key, state, hyper)
        dropped = _sum_of_dropped(kernels, columns, state, dropout, margins)
        rescaled = margins - (1 - dropout.kept_share) * dropped
        rescaling = Rescaling(jnp.zeros_like(hyper.momentum), dropout)
        return Start(margins, margins - dropped, rescaling, kept=rescaled)

    def _draw(self, key: Key, past: PastRounds, hyper: Hyperparams) -> Dropout:
        rounds = jnp.arange(self.max_rounds, dtype=jnp.int32)
        draws = jnp.where(rounds < past.n_rounds, uniform_draws(fold_in(key, DROPOUT), rounds), 2)
        is_forced = (hyper.one_drop > 0) & (rounds == draws.argmin()) & (past.n_rounds > 0)
        is_skipped = uniform_draws(fold_in(key, SKIP), rounds[:1]) < hyper.skip_drop
        is_dropped = ((draws < hyper.rate_drop) | is_forced) & ~is_skipped

        rate = hyper.learning_rate
        n_dropped = is_dropped.sum().astype(rate.dtype)
        k = jnp.ones_like(n_dropped) if self.is_per_forest else jnp.maximum(n_dropped, 1)
        return Dropout(
            is_dropped=is_dropped,
            kept_share=jnp.where(n_dropped > 0, k / (k + rate), 1),
            new_share=jnp.where(n_dropped > 0, 1 / (k + rate), 1),
        )

    def add(self, start: Start, fitted: Fitted, step: Step, state: PastRounds) -> Combined:
        dropout = start.rescaling.dropout
        assert dropout is not None and fitted.trees is not None
        values = step.values * dropout.new_share
        shares = jnp.where(dropout.is_dropped, dropout.kept_share, 1)
        rescaled = state.values * shares[:, None, None]
        past = PastRounds(
            splits=state.splits.at[state.n_rounds].set(fitted.trees.structure.splits),
            values=rescaled.at[state.n_rounds].set(values),
            n_rounds=state.n_rounds + 1,
        )
        return Combined(fitted.add_to(start.kept, values), past, Step(values, step.info))

    def follow(
        self,
        kernels: Kernels,
        columns: FeatureColumns,
        held_out: HeldOut,
        add_round: AddRound,
        rescaling: Rescaling,
        state: PastRounds,
    ) -> HeldOut:
        dropout = rescaling.dropout
        assert dropout is not None
        # The state's values are already rescaled, so this is what is left of the dropped rounds.
        kept = _sum_of_dropped(kernels, columns, state, dropout, held_out.margins)
        margins = held_out.margins - (1 / dropout.kept_share - 1) * kept
        return add_round(HeldOut(margins, None))


class _Summing(NamedTuple):
    is_left: Bool[Array, " rounds"]
    total: Margins


def _sum_of_dropped(
    kernels: Kernels, columns: FeatureColumns, past: PastRounds, dropout: Dropout, like: Margins
) -> Margins:
    """Add up what the dropped rounds predict for some rows."""

    def add_next(context: tuple[FeatureColumns, PastRounds], summing: _Summing) -> _Summing:
        columns, past = context
        index = summing.is_left.argmax()
        total = add_trees(kernels, columns, past.splits[index], summing.total, past.values[index])
        return _Summing(summing.is_left.at[index].set(False), total)

    def goes_on(summing: _Summing) -> Bool[Array, ""]:
        return summing.is_left.any()

    start = _Summing(dropout.is_dropped, jnp.zeros_like(like))
    return bounded_loop(goes_on, add_next, (columns, past), start, len(past.values)).total
