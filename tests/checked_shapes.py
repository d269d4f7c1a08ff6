"""Traces a round of every variant with each annotation checked. `test_shapes.py` runs this.

The checks are installed as the package is imported, so this needs a process of its own.
"""

import jaxtyping

import tests.function_checker  # noqa: F401  # jaxtyping finds it by name

PACKAGES = ["jaxboost.boosting", "jaxboost.objectives.bound"]
PACKAGES += [f"jaxboost.trees.{name}" for name in ("grow", "frontiers", "splitters", "gain")]


with jaxtyping.install_import_hook(PACKAGES, "tests.function_checker.check"):
    import jaxboost as jb

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.fitted import add_leaf_values
from jaxboost.training.chunks import run_chunk
from jaxboost.training.fit import Fit
from jaxboost.training.job import checked_params, make_job, objective_for
from jaxboost.training.prepare import prepare
from tests.support import classification, regression

X, Y = regression()
CLASSES = classification(n_classes=3)[1]
COUNTS = np.random.default_rng(0).poisson(np.exp(Y / 2))
LIBRARY = jb.objectives
VARIANTS = [
    (LIBRARY.pseudo_huber(), Y, {"momentum": 0.5, "sampling_method": "goss"}),
    (LIBRARY.quantile([0.2, 0.8]), Y, {"monotone_constraints": [1, 0, 0, 0], "max_leaves": 5}),
    (lambda pred, y: pred - y * jnp.log(pred), COUNTS, {"sampling_method": "gradient_based"}),
    (LIBRARY.softmax(3), CLASSES, {"curvature": "full", "booster": "dart"}),
    (
        LIBRARY.softmax(3),
        CLASSES,
        {"update": "hybrid", "num_parallel_tree": 2, "line_search": "leaf"},
    ),
    (LIBRARY.normal(), Y, {"update": "natural", "sampling_method": "bootstrap"}),
    (LIBRARY.negative_binomial(), COUNTS, {"booster": "gblinear"}),
    (jb.Objective(lambda pred, y: jnp.var(pred - y) + jnp.mean(pred) ** 2, coupling="all"), Y, {}),
    (LIBRARY.squared_error(), Y, {"tree_method": "exact", "update": lambda g, h: (g, h)}),
    (
        LIBRARY.squared_error(),
        Y,
        {"update": "gradient", "leaf_solver": lambda sums: -sums.gradient},
    ),
]


def trace_a_chunk(objective, y, keywords):
    data, params = jb.Dataset(X, y), checked_params(keywords)
    prepared = prepare(make_job(objective_for(objective, keywords, data), params, data, data, []))
    fit = Fit(prepared, params)
    arguments = (fit.carry, fit.request(), prepared.task, prepared.eval_sets, prepared.scoring)
    jax.eval_shape(run_chunk, *arguments)


def main():
    for variant in VARIANTS:
        trace_a_chunk(*variant)
    try:
        add_leaf_values(jnp.zeros((1, 8)), jnp.zeros((1, 4)), jnp.zeros((1, 1), jnp.int32))
    except jaxtyping.TypeCheckError:
        print(len(VARIANTS), "variants are right, and a wrong shape is caught")
