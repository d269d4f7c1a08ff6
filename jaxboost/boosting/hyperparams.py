"""The parameters of `train` that are traced, so that changing one never recompiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32, UInt32

from jaxboost.boosting.loss import Scalar


class Hyperparams(NamedTuple):
    """The numbers that `train` was given, under the same names. One that was left out is 0.

    The parts of a round get them for that round alone, so all are scalars.
    """

    round: Int32[Array, ""]  # at which the next two start, if they have an entry for each round
    learning_rate: Float[Array, "*rounds"]
    momentum: Float[Array, "*rounds"]
    max_depth: Int32[Array, ""]
    random_state: UInt32[Array, ""]
    colsample_bytree: Float32[Array, ""]
    colsample_bylevel: Float32[Array, ""]
    colsample_bynode: Float32[Array, ""]
    reg_lambda: Scalar
    reg_alpha: Scalar
    gamma: Scalar
    min_child_weight: Scalar
    min_child_samples: Scalar
    min_equivalent_samples: Scalar
    max_delta_step: Scalar
    hessian_floor: Scalar
    subsample: Scalar
    sketch_eps: Scalar
    top_rate: Scalar
    other_rate: Scalar
    rate_drop: Scalar
    skip_drop: Scalar
    one_drop: Scalar

    def at(self, round_: Int32[Array, ""]) -> "Hyperparams":
        """Look up one round's rate and momentum. Past its end, a schedule keeps its last value."""

        def look_up(schedule: Float[Array, "*rounds"]) -> Scalar:
            return jnp.atleast_1d(schedule).at[round_ - self.round].get(mode="clip")

        return self._replace(
            round=round_, learning_rate=look_up(self.learning_rate), momentum=look_up(self.momentum)
        )
