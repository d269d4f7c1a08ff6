"""Training a loss's own parameters between rounds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.problem import Margins, Problem
from jaxboost.data.targets import Targets
from jaxboost.objectives.bound import Params, Rows, first_params
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import SAMPLE_WEIGHT, Objective, call_with, keywords_taken
from jaxboost.objectives.parameters import flatten, unflatten
from jaxboost.objectives.tracing import Traced

OptimiserState = tuple[Any, ...]

_DEFAULT_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class ParamsRule:
    """An optimiser, or, if `n_rows` is set, the user's function of that many rows."""

    function: Traced
    n_rows: int | None

    def __call__(
        self, problem: Problem, margins: Margins, state: OptimiserState
    ) -> tuple[Params, OptimiserState]:
        if self.n_rows is not None:
            return self.function(
                problem.params, *_whole_set(problem.rows, margins, self.n_rows)
            ), state
        gradient = problem.total(problem.weighted(problem.expand(margins).params_gradient))[0]
        return self.function(problem.params, gradient / problem.rows.loss_divisor, state)


def _whole_set(rows: Rows, margins: Any, n_rows: int) -> tuple[Any, ...]:
    columns = {SAMPLE_WEIGHT: rows.weight.astype(rows.dtype), **rows.extras}
    return (
        margins[:, :n_rows],
        rows.y[:n_rows],
        {**rows.hyper, **{name: own[:n_rows] for name, own in columns.items()}},
    )


def params_rule(
    objective: Objective, data: Targets, rows: Rows
) -> tuple[ParamsRule | None, OptimiserState]:
    """The frozen rule and its first state."""
    template, update, dtype = objective.params, objective.params_update, rows.dtype
    if template is None:
        return None, ()
    params = first_params(objective, dtype)
    if callable(update):
        if data.sample_weight is not None and not keywords_taken(update, [SAMPLE_WEIGHT], 3):
            raise ValueError("the rows are weighted, so params_update must take sample_weight")

        def replace(params: Params, margins: Margins, y: Any, keywords: Any) -> Params:
            found = call_with(
                update, (unflatten(template, params), as_prediction(margins), y), keywords
            )
            if jax.tree.map(np.shape, found) != jax.tree.map(np.shape, template):
                raise ValueError(
                    "params_update must return parameters shaped like the ones that it gets"
                )
            return jnp.asarray(flatten(found, jnp), dtype)

        margins = np.zeros((objective.n_outputs, len(data)), dtype)
        return ParamsRule(
            Traced(replace, params, *_whole_set(rows, margins, len(data))), len(data)
        ), ()

    import optax  # slow to import, and needed only here

    optimiser = optax.adam(_DEFAULT_RATE) if update is None else update
    leaves, structure = jax.tree.flatten(optimiser.init(unflatten(template, jnp.asarray(params))))
    first_state = tuple(np.array(leaf) for leaf in leaves)

    def descend(
        params: Params, gradient: Params, state: OptimiserState
    ) -> tuple[Params, OptimiserState]:
        current = unflatten(template, params)
        steps, after = optimiser.update(
            unflatten(template, gradient), jax.tree.unflatten(structure, state), current
        )
        after = (
            jnp.asarray(new, old.dtype)
            for new, old in zip(jax.tree.leaves(after), state, strict=True)
        )
        return params + jnp.asarray(flatten(steps, jnp), dtype), tuple(after)

    return ParamsRule(Traced(descend, params, params, first_state), None), first_state
