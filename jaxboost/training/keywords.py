"""The keyword arguments of `train`, for editors and type checkers.

`make keywords` writes this file from the table in `params.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from jax.typing import ArrayLike

from jaxboost.boosting.parts import Combiner, Learner, Sampler, UpdateRule
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Auto
from jaxboost.training.params import Column, Function, Schedule


class TrainParams(TypedDict, total=False):
    """The parameters of `train`. None stands for the default."""

    n_estimators: int | None
    """Rounds. Default: 100."""
    learning_rate: float | Schedule | None
    """Multiplies every leaf. It may be a JAX function of the round. Default: 0.1."""
    momentum: float | str | Schedule | None
    """The share of its last move that each round repeats, a schedule, or 'nesterov'. Default:
    0.0."""
    max_depth: int | None
    """The most splits on a path from the root. With max_leaves, 0 means 30. Default: 6."""
    reg_lambda: float | None
    """L2 penalty on leaf values. Default: 1.0."""
    reg_alpha: float | None
    """L1 penalty on leaf values. Default: 0.0."""
    gamma: float | None
    """The least gain of a split. Default: 0.0."""
    min_child_weight: float | None
    """The least curvature in a leaf. Default: 1.0."""
    min_child_samples: int | None
    """The fewest rows in a leaf. Above 1, it doubles the cost of histograms. Default: 0."""
    min_equivalent_samples: float | None
    """Replaces min_child_weight with so many rows of the round's mean curvature. Default:
    None."""
    max_delta_step: float | None
    """The largest leaf value before shrinkage; 0 for no limit. Default: 0.0."""
    subsample: float | None
    """Each row's chance of being used in a round. For sampling_method='uniform' or 'bootstrap'
    or 'gradient_based'. Default: 1.0."""
    colsample_bytree: float | None
    """The share of the features that a tree may use. Default: 1.0."""
    colsample_bylevel: float | None
    """The share of a tree's features that a level may use. Default: 1.0."""
    colsample_bynode: float | None
    """The share of a level's features that a node may use. Default: 1.0."""
    scale_pos_weight: float | None
    """Multiplies the loss of rows with y = 1. Default: 1.0."""
    random_state: int | None
    """The seed for sampling. Default: 0."""
    base_score: ArrayLike | Sequence[float] | None
    """The intercept, as a margin. By default it is fitted. Default: None."""
    update: str | Auto | UpdateRule | Function | None
    """How derivatives become a step: a name, an Auto, a rule, or a function of (g, h). Names:
    'auto', 'newton', 'hybrid', 'gradient', 'natural'. Default: 'auto'."""
    safeguard: str | Function | None
    """What becomes of a Hessian that is not positive: a name, or a function of (g, h). Names:
    'clip', 'abs', 'damp', 'none'. For update='newton' or 'hybrid'. Default: 'clip'."""
    line_search: str | None
    """Stretches a round's leaves, together or each alone, to minimise the loss. Names: 'tree',
    'leaf'. Default: None."""
    multi_strategy: str | None
    """Whether outputs share trees. By default they do only under a full curvature. Names:
    'one_output_per_tree', 'multi_output_tree'. Default: None."""
    row_sampler: Sampler | Function | None
    """A sampler, or a function of (key, g, h), that says how often each row counts. Default:
    None."""
    split_criterion: Function | None
    """A function of a split's two sides that gives its gain. Default: None."""
    leaf_solver: Function | None
    """A function of the leaves' sums that gives their values. Default: None."""
    learner: Callable[[Tree], Learner] | None
    """A function from the usual Tree to the learner to use instead. Default: None."""
    combiner: Callable[[Combiner], Combiner] | None
    """A function from the usual combiner to the one to use instead. Default: None."""
    hessian_floor: float | None
    """The least Hessian that the safeguard leaves. For update='newton' or 'hybrid'. Default:
    1e-06."""
    tree_method: str | None
    """Whether splits are sought between bins, at quantiles of the curvature, or everywhere.
    Names: 'auto', 'hist', 'approx', 'exact'. Default: 'hist'."""
    proposal: str | None
    """How often those quantiles are found. Names: 'tree', 'node'. For tree_method='approx'.
    Default: 'tree'."""
    sketch_eps: float | None
    """The share of the curvature between two of them. For tree_method='approx'. Default:
    0.03."""
    grow_policy: str | None
    """Whether a tree grows level by level, or by the split that gains most. Names: 'depthwise',
    'lossguide'. Default: 'depthwise'."""
    max_leaves: int | None
    """The most leaves in a tree. Default: None."""
    sampling_method: str | None
    """How rows are drawn. Names: 'uniform', 'bootstrap', 'goss', 'gradient_based'. Default:
    'uniform'."""
    top_rate: float | None
    """The share of the steepest rows that is kept. For sampling_method='goss'. Default: 0.2."""
    other_rate: float | None
    """The share of all rows that is drawn from the rest. For sampling_method='goss'. Default:
    0.1."""
    num_parallel_tree: int | None
    """Trees that are averaged in each round, as in a random forest. Default: 1."""
    booster: str | None
    """Trees, trees with dropout, or a linear model. Names: 'gbtree', 'dart', 'gblinear'.
    Default: 'gbtree'."""
    rate_drop: float | None
    """Each earlier round's chance of being dropped. For booster='dart'. Default: 0.1."""
    skip_drop: float | None
    """The chance that a round drops none. For booster='dart'. Default: 0.0."""
    one_drop: bool | None
    """Whether a round drops at least one. For booster='dart'. Default: False."""
    normalize_type: str | None
    """Whether a new round weighs as much as one dropped round, or as all of them. Names:
    'tree', 'forest'. For booster='dart'. Default: 'tree'."""
    monotone_constraints: Mapping[Any, int] | Sequence[int] | str | None
    """1 or -1 for the columns in which the margins may only rise or fall. Default: None."""
    interaction_constraints: Sequence[Sequence[Column]] | str | None
    """Groups of columns. A path from the root stays within one. Default: None."""
    early_stopping_rounds: int | None
    """Stop after so many rounds without a new best on the last evaluation set. Default:
    None."""
    early_stopping_metric: Any | None
    """The metric to watch; by default the loss. Default: None."""
    n_outputs: int | None
    """How many margins each row has. Default: 1."""
    inverse_link: Function | None
    """Maps a row's margins to its prediction. Default: None."""
    curvature: str | Function | None
    """Which second derivatives; see Objective. Default: 'diagonal'."""
    huber_slope: float | None
    """The δ of an objective that is given by XGBoost's name. Default: 1.0."""
    quantile_alpha: float | Sequence[float] | None
    """The levels of an objective that is given by XGBoost's name. Default: 0.5."""
    expectile_alpha: float | Sequence[float] | None
    """The levels of an objective that is given by XGBoost's name. Default: 0.5."""
    tweedie_variance_power: float | None
    """The power of an objective that is given by XGBoost's name. Default: 1.5."""
    aft_loss_distribution: str | None
    """The noise of an objective that is given by XGBoost's name. Default: 'normal'."""
    aft_loss_distribution_scale: float | None
    """The noise's scale of an objective that is given by XGBoost's name. Default: 1.0."""
    max_bin: int | None
    """The most bins that a feature is cut into. Default: 256."""
    missing: float | str | None
    """A number that stands for a missing value, as NaN does. Default: None."""
    categorical: Sequence[Column] | None
    """Columns of numbers that are categories. Default: None."""
    enable_categorical: bool | None
    """Accepted for XGBoost's scripts; it has no effect. Default: None."""
    verbosity: int | None
    """As in XGBoost, 0 hides the progress bar. Default: None."""
