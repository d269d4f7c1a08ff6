"""The estimators' parameters, written out so that editors and scikit-learn can see them.

A test checks their names and types against the table in `training/params.py`.
"""

from __future__ import annotations  # so that `help` shows the types as they are written

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxboost.boosting.parts import Combiner, Learner, Sampler, UpdateRule
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Auto
from jaxboost.estimators.row_data import ExtraColumns
from jaxboost.objectives.objective import Objective
from jaxboost.training.metrics.metric import MetricLike, Metrics
from jaxboost.training.monitor import Callback
from jaxboost.training.params import Column, Function, Schedule


# scikit-learn compares estimators by identity, and has a `repr` of its own.
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class EstimatorParams:
    """The arguments of `__init__`. None stands for the default, which is that of `train`.

    As scikit-learn requires, they are stored unchanged, and not validated until `fit`.
    """

    objective: Objective | Function | str | None = dataclasses.field(default=None, kw_only=False)

    # The parameters of training.
    n_estimators: int | None = None
    learning_rate: float | Schedule | None = None
    momentum: float | str | Schedule | None = None
    max_depth: int | None = None
    reg_lambda: float | None = None
    reg_alpha: float | None = None
    gamma: float | None = None
    min_child_weight: float | None = None
    min_child_samples: int | None = None
    min_equivalent_samples: float | None = None
    max_delta_step: float | None = None
    subsample: float | None = None
    colsample_bytree: float | None = None
    colsample_bylevel: float | None = None
    colsample_bynode: float | None = None
    scale_pos_weight: float | None = None
    random_state: int | np.random.RandomState | None = None
    base_score: ArrayLike | Sequence[float] | None = None
    update: str | Auto | UpdateRule | Function | None = None
    safeguard: str | Function | None = None
    line_search: str | None = None
    multi_strategy: str | None = None
    row_sampler: Sampler | Function | None = None
    split_criterion: Function | None = None
    leaf_solver: Function | None = None
    learner: Callable[[Tree], Learner] | None = None
    combiner: Callable[[Combiner], Combiner] | None = None
    hessian_floor: float | None = None
    tree_method: str | None = None
    proposal: str | None = None
    sketch_eps: float | None = None
    grow_policy: str | None = None
    max_leaves: int | None = None
    sampling_method: str | None = None
    top_rate: float | None = None
    other_rate: float | None = None
    num_parallel_tree: int | None = None
    booster: str | None = None
    rate_drop: float | None = None
    skip_drop: float | None = None
    one_drop: bool | None = None
    normalize_type: str | None = None
    monotone_constraints: Mapping[Any, int] | Sequence[int] | str | None = None
    interaction_constraints: Sequence[Sequence[Column]] | str | None = None
    early_stopping_rounds: int | None = None
    early_stopping_metric: Any | None = None

    # Options of the objective.
    n_outputs: int | None = None
    inverse_link: Function | None = None
    curvature: str | Function | None = None
    huber_slope: float | None = None
    quantile_alpha: float | Sequence[float] | None = None
    expectile_alpha: float | Sequence[float] | None = None
    tweedie_variance_power: float | None = None
    aft_loss_distribution: str | None = None
    aft_loss_distribution_scale: float | None = None

    # How the features are read.
    max_bin: int | None = None
    missing: float | str | None = None
    categorical: Sequence[Column] | None = None
    enable_categorical: bool | None = None

    # What is reported while training.
    verbosity: int | None = None
    metrics: Metrics | None = None
    callbacks: Callback | Sequence[Callback] | None = None
    verbose: bool | None = None

    # Those that the estimators use themselves.
    n_jobs: int | None = None
    eval_metric: MetricLike | Sequence[MetricLike] | None = None
    importance_type: str | None = None
    extra_columns: ExtraColumns | None = None
    base_margin_column: Column | Sequence[Column] | None = None
    validation_fraction: float = 0.2
