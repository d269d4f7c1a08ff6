"""Scoring an evaluation set's margins with metrics: on the device where that can be done."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxboost.boosting.metrics import Metric, suited_to
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.row_means import RowMean
from jaxboost.data.arrays import for_device
from jaxboost.data.targets import Targets
from jaxboost.model.link import FrozenLink, Link, apply_link
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import GROUP, SAMPLE_WEIGHT, Objective
from jaxboost.objectives.parameters import with_params
from jaxboost.objectives.tracing import Traced


@dataclasses.dataclass(frozen=True)
class DeviceMetrics:
    """The means over rows, and the link that they need."""

    means: tuple[tuple[str, RowMean], ...]
    link: Traced | None

    def __call__(self, problem: Problem, margins: Array, columns: Any) -> dict[str, Array]:
        if not self.means:
            return {}
        weight, exposure, extras, hyper = columns
        rows, scores = problem.rows._replace(weight=weight), {}
        pred = as_prediction(margins)
        if self.link is not None:
            pred = apply_link(self.link, margins.T, extras, hyper, problem.params)
        for name, mean in self.means:
            weighted = problem._replace(rows=rows).weighted
            terms = (own.astype(margins.dtype) for own in mean.terms(jnp, pred, rows.y, exposure))
            scores[name] = mean.finished(*problem.total(*map(weighted, terms)))
        return scores


def _for_scoring(link: FrozenLink | None) -> FrozenLink | None:
    """Where a model predicts the likeliest class, its metrics see the probabilities of all."""
    if link is None or link.link.name != "argmax":
        return link
    softmax = Link(jax.nn.softmax, hyper={}, extras={})
    return FrozenLink(softmax, link.params_template, link.n_outputs, link.dtype)


def device_metrics(metrics: Mapping[str, Metric], link: FrozenLink | None) -> DeviceMetrics:
    link = _for_scoring(link)
    means = tuple((name, own.fn) for name, own in metrics.items() if isinstance(own.fn, RowMean))
    return DeviceMetrics(means, link.row if link and means else None)


def device_columns(
    data: Targets, metrics: DeviceMetrics, link: FrozenLink | None, dtype: np.dtype
) -> Any:
    """What `DeviceMetrics` takes besides the labels. `scale_pos_weight` is not in these weights."""
    if not metrics.means:
        return ()
    weight = np.ones(len(data), bool) if data.sample_weight is None else data.sample_weight
    exposure = data.extras.get("exposure")
    columns = (weight.astype(dtype), None if exposure is None else exposure.astype(dtype))
    given = (*columns, link.checked(data.extras) if link else {})
    padded = jax.tree.map(lambda own: for_device(own, data.n_padded, own.dtype), given)
    return jax.device_put((*padded, link.link.hyper if link else {}))


class Scorer:
    """Metrics see only the rows whose weight is not 0."""

    def __init__(
        self,
        name: str,
        data: Targets,
        objective: Objective,
        metrics: Mapping[str, Metric],
        link: FrozenLink | None,
    ) -> None:
        metrics, link = suited_to(objective, metrics), _for_scoring(link)
        for key, metric in metrics.items():
            if data.sample_weight is not None and not metric.names_taken([SAMPLE_WEIGHT]):
                raise ValueError(
                    f"eval_set {name!r} is weighted, so the metric {key!r} must take sample_weight"
                )
        self.metrics, self.template, self.counted = metrics, objective.params, data.counted
        self.link = link if any(metric.on == "prediction" for metric in metrics.values()) else None
        self.y = data.y[self.counted]
        columns = {SAMPLE_WEIGHT: data.sample_weight, GROUP: data.group, **data.extras}
        self.keywords: dict[str, Any] = dict(objective.hyper or {})
        self.keywords |= {
            key: None if own is None else own[self.counted] for key, own in columns.items()
        }

    def __call__(
        self,
        margins: Float[np.ndarray, "outputs rows"],
        params: Float[np.ndarray, " params"],
        names: Collection[str] | None = None,
    ) -> dict[str, float]:
        margins, keywords = (
            margins[:, self.counted],
            with_params(self.keywords, self.template, params),
        )
        shown = dict.fromkeys(
            ("margin", "prediction"), margins[0] if len(margins) == 1 else margins.T
        )
        if self.link is not None:
            shown["prediction"] = self.link(margins, keywords, params)
        return {
            key: metric.score(shown[metric.on], self.y, keywords)
            for key, metric in self.metrics.items()
            if names is None or key in names
        }
