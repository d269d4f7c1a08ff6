"""Parts that a user has written as classes: checking what they return, and telling them apart."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxboost.boosting.compiler_hints import round_before_use
from jaxboost.boosting.fitted import FittedTrees
from jaxboost.boosting.hyperparams import Hyperparams
from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.parts import Key, Quadratic, RowCounts, Sampler, Step, UpdateRule
from jaxboost.objectives.bound import Margins


@dataclasses.dataclass(frozen=True)
class UserPart:
    """A part that is known by what it computes, so that an edited one never gets stale code."""

    part: Any = dataclasses.field(compare=False)
    digest: str

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "part"), name)


def _require_shape(what: str, array: Any, *shapes: tuple[int, ...]) -> None:
    if getattr(array, "shape", None) not in shapes:
        raise ValueError(
            f"{what} must have shape {shapes[0]}, not {getattr(array, 'shape', array)}"
        )


def _require_pair(method: str, result: Any, kind: type, state: PyTree) -> tuple[Any, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], kind)):
        raise TypeError(f"{method} must return a {kind.__name__} and the state")
    before, after = (jax.tree.map(jnp.shape, each) for each in (state, result[1]))
    if before != after:
        raise ValueError(f"{method} changed the shapes of the state from {before} to {after}")

    def in_same_type(new: jax.Array, old: jax.Array) -> jax.Array:
        if new is not old and not np.can_cast(jnp.result_type(new), old.dtype, "same_kind"):
            raise TypeError(
                f"{method} turned part of the state from {old.dtype} into {jnp.result_type(new)}; "
                "let init give it that type, as with 0.0 for 0"
            )
        return jnp.asarray(new, old.dtype)

    return result[0], jax.tree.map(in_same_type, result[1], state)


class CheckedUpdate:
    """A user's update rule. Its steps are made to obey any monotone constraints."""

    def __init__(self, rule: UpdateRule) -> None:
        self.rule = rule

    def init(self, loss: BoundLoss, margins: Margins) -> PyTree:
        # A Python number would be weakly typed, and could change its type in the first round.
        state = self.rule.init(loss, margins)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def approximate(
        self, loss: BoundLoss, margins: Margins, state: PyTree, hyper: Hyperparams
    ) -> tuple[Quadratic, PyTree]:
        result = self.rule.approximate(loss, margins, state, hyper)
        quadratic, state = _require_pair("approximate", result, Quadratic, state)
        _require_shape("the gradient", quadratic.gradient, margins.shape)
        for curvature in jax.tree.leaves((quadratic.curvature, quadratic.leaf_curvature)):
            _require_shape(
                "the curvature", curvature, margins.shape, (len(margins), *margins.shape)
            )
        return jax.tree.map(lambda term: jnp.asarray(term, margins.dtype), quadratic), state

    def choose_step(
        self,
        loss: BoundLoss,
        margins: Margins,
        fitted: FittedTrees,
        state: PyTree,
        hyper: Hyperparams,
    ) -> tuple[Step, PyTree]:
        result = self.rule.choose_step(loss, margins, fitted, state, hyper)
        step, state = _require_pair("choose_step", result, Step, state)
        _require_shape("the step's values", step.values, fitted.values.shape)
        values = round_before_use(fitted.constrained(step.values.astype(margins.dtype)))
        return Step(values, jax.tree.map(jnp.asarray, dict(step.info))), state


class CheckedSampler:
    """A user's sampler."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def draw(
        self, key: Key, loss: BoundLoss, margins: Margins, quadratic: Quadratic, hyper: Hyperparams
    ) -> RowCounts:
        counts = self.sampler.draw(key, loss, margins, quadratic, hyper)
        _require_shape("a sampler's counts", counts, margins.shape[1:])
        if counts.dtype == bool:
            return counts
        # A negative count is to end the fit.
        return jnp.where(counts >= 0, counts.astype(margins.dtype), jnp.nan)
