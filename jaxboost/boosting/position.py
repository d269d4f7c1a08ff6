"""How a round moves the margins of any set of rows: by its trees, by momentum, and by dropout."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxboost.boosting.leaves import Leaves, Values, moved
from jaxboost.boosting.params import Settings
from jaxboost.boosting.problem import Margins, map_first_axis
from jaxboost.boosting.sampling import DROPOUT, SKIP, Key, fold_in, uniform_draws
from jaxboost.boosting.tangents import bounded_loop
from jaxboost.trees.kernels.layout import Kernels
from jaxboost.trees.missing import find_leaves

SplitTable = Int32[Array, "trees nodes columns"]


class Position(NamedTuple):
    """The margins of some rows, and with momentum how far the last round moved them."""

    margins: Margins
    velocity: Margins | None

    def ahead(self, momentum: Float[Array, ""]) -> Margins:
        """Where momentum alone would take them, and so where the next trees are fitted."""
        return self.margins if self.velocity is None else self.margins + momentum * self.velocity

    def coasted(self, momentum: Float[Array, ""]) -> "Position":
        velocity = None if self.velocity is None else momentum * self.velocity
        return Position(self.ahead(momentum), velocity)

    def stepped(self, values: Values, leaves: Leaves) -> "Position":
        return Position._make(None if own is None else moved(own, values, leaves) for own in self)

    def through(
        self, kernels: Kernels, columns: Any, routes: SplitTable, values: Values
    ) -> "Position":
        """After a round's trees, of which there may be several for each output."""
        find, n_sets = (
            functools.partial(find_leaves, kernels, columns),
            len(values) // len(self.margins),
        )

        def add(position: Position, own: Any) -> tuple[Position, None]:
            return position.stepped(own[1], map_first_axis(find, own[0])), None

        if n_sets == 1:
            return add(self, (routes, values))[0]
        return lax.scan(
            add, self, [own.reshape(n_sets, -1, *own.shape[1:]) for own in (routes, values)]
        )[0]


class Past(NamedTuple):
    """Under dart, the rounds so far. Their values are rescaled whenever they are dropped."""

    routes: Int32[Array, "rounds trees nodes columns"]
    values: Float[Array, "rounds outputs nodes"]
    n_rounds: Int32[Array, ""]


class Dropout(NamedTuple):
    is_dropped: Bool[Array, " rounds"]
    kept_share: Float[Array, ""]  # of the dropped rounds, afterwards
    new_share: Float[Array, ""]


def draw_dropout(past: Past, settings: Settings, key: Key, is_per_forest: bool) -> Dropout:
    rounds = jnp.arange(len(past.values), dtype=jnp.int32)
    draws = jnp.where(rounds < past.n_rounds, uniform_draws(fold_in(key, DROPOUT), rounds), 2)
    is_forced = (settings.one_drop > 0) & (rounds == draws.argmin()) & (past.n_rounds > 0)
    is_skipped = uniform_draws(fold_in(key, SKIP), rounds[:1]) < settings.skip_drop
    is_dropped, rate = (
        ((draws < settings.rate_drop) | is_forced) & ~is_skipped,
        settings.learning_rate,
    )
    count = is_dropped.sum().astype(rate.dtype)
    mass = jnp.ones_like(count) if is_per_forest else jnp.maximum(count, 1)
    return Dropout(is_dropped, *(jnp.where(count > 0, own / (mass + rate), 1) for own in (mass, 1)))


def dropped_margins(
    kernels: Kernels, columns: Any, past: Past, dropout: Dropout, like: Margins
) -> Margins:
    def add_next(context: Any, state: tuple[Array, Margins]) -> tuple[Array, Margins]:
        (columns, past), (is_left, total), index = context, state, state[0].argmax()
        own = Position(total, None).through(
            kernels, columns, past.routes[index], past.values[index]
        )
        return is_left.at[index].set(False), own.margins

    start = (dropout.is_dropped, jnp.zeros_like(like))
    return bounded_loop(
        lambda state: state[0].any(), add_next, (columns, past), start, len(past.values)
    )[1]


def with_round(past: Past, dropout: Dropout, routes: SplitTable, values: Values) -> Past:
    rescaled = past.values * jnp.where(dropout.is_dropped, dropout.kept_share, 1)[:, None, None]
    at = past.n_rounds
    return Past(past.routes.at[at].set(routes), rescaled.at[at].set(values), at + 1)
