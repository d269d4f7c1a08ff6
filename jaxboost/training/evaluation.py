"""Scoring an evaluation set's margins with metrics: on the device where that can be done."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxboost.boosting.loss import BoundLoss, Scalar
from jaxboost.data.arrays import for_device
from jaxboost.data.targets import Targets
from jaxboost.model.link import FrozenLink, Link, apply_link
from jaxboost.objectives.bound import Margins
from jaxboost.objectives.expansion import as_prediction
from jaxboost.objectives.objective import GROUP, SAMPLE_WEIGHT, Objective
from jaxboost.objectives.parameters import with_params
from jaxboost.objectives.tracing import Traced
from jaxboost.training.compilation import run_briefly
from jaxboost.training.metrics.metric import Metric, suited_to
from jaxboost.training.metrics.row_means import RowMean


class MetricColumns(NamedTuple):
    """What `DeviceMetrics` takes besides the labels."""

    weight: Float[Array, " rows"]  # without `scale_pos_weight`
    exposure: Float[Array, " rows"] | None
    link_extras: Mapping[str, Array]
    link_hyper: Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class DeviceMetrics:
    """The metrics that are means over rows, and the link that they need."""

    means: tuple[tuple[str, RowMean], ...]
    link: Traced | None

    def __call__(
        self, loss: BoundLoss, margins: Margins, columns: MetricColumns | None
    ) -> dict[str, Scalar]:
        if columns is None:
            return {}
        loss = loss.with_rows(loss.rows._replace(weight=columns.weight))
        pred = as_prediction(margins)
        if self.link is not None:
            keywords = (columns.link_extras, columns.link_hyper)
            pred = apply_link(self.link, margins.T, *keywords, loss.params)
        scores = {}
        for name, mean in self.means:
            terms = mean.terms(jnp, pred, loss.rows.y, columns.exposure)
            weighted = [loss.weighted(term.astype(margins.dtype)) for term in terms]
            scores[name] = mean.finished(*loss.sums(*weighted))
        return scores


def _for_scoring(link: FrozenLink | None) -> FrozenLink | None:
    """Let the metrics of a model that predicts the likeliest class see all probabilities."""
    if link is None or link.link.name != "argmax":
        return link
    softmax = Link(jax.nn.softmax, hyper={}, extras={})
    return FrozenLink(softmax, link.params_template, link.n_outputs, link.dtype)


def device_metrics(metrics: Mapping[str, Metric], link: FrozenLink | None) -> DeviceMetrics:
    """Pick out the metrics that can run on the device."""
    link = _for_scoring(link)
    means = tuple(
        (name, metric.fn) for name, metric in metrics.items() if isinstance(metric.fn, RowMean)
    )
    return DeviceMetrics(means, link.row if link and means else None)


def device_columns(
    data: Targets, metrics: DeviceMetrics, link: FrozenLink | None, dtype: np.dtype
) -> MetricColumns | None:
    """Pad what those metrics need, and put it on the device."""
    if not metrics.means:
        return None

    def padded(column: np.ndarray) -> Any:
        return for_device(column, data.n_padded, column.dtype)

    weight = np.ones(len(data), bool) if data.sample_weight is None else data.sample_weight
    exposure = data.extras.get("exposure")
    columns = MetricColumns(
        weight=padded(weight.astype(dtype)),
        exposure=None if exposure is None else padded(exposure.astype(dtype)),
        link_extras=jax.tree.map(padded, link.checked(data.extras)) if link else {},
        link_hyper=link.link.hyper if link else {},  # type: ignore[arg-type]
    )
    return jax.device_put(columns)


class Scorer:
    """Computes one set's metrics on the host. They see only the rows whose weight is not 0."""

    def __init__(
        self,
        name: str,
        data: Targets,
        objective: Objective,
        metrics: Mapping[str, Metric],
        link: FrozenLink | None,
    ) -> None:
        self.metrics = suited_to(objective, metrics)
        for key, metric in self.metrics.items():
            if data.sample_weight is not None and not metric.names_taken([SAMPLE_WEIGHT]):
                raise ValueError(
                    f"eval_set {name!r} is weighted, so the metric {key!r} must take sample_weight"
                )
        needs_link = any(metric.on == "prediction" for metric in self.metrics.values())
        self.link = _for_scoring(link) if needs_link else None
        self.params_template = objective.params
        self.counted = data.counted
        self.y = data.y[self.counted]
        self.keywords: dict[str, Any] = dict(objective.hyper or {})
        columns = {SAMPLE_WEIGHT: data.sample_weight, GROUP: data.group, **data.extras}
        for key, column in columns.items():
            self.keywords[key] = None if column is None else column[self.counted]

    def __call__(
        self,
        margins: Float[np.ndarray, "outputs rows"],
        params: Float[np.ndarray, " params"],
        names: Collection[str] | None = None,
    ) -> dict[str, float]:
        margins = margins[:, self.counted]
        keywords = with_params(self.keywords, self.params_template, params)
        by_row = margins[0] if len(margins) == 1 else margins.T
        prediction = by_row if self.link is None else self.link(margins, keywords, params)
        shown = {"margin": by_row, "prediction": prediction}
        return {
            key: metric.score(shown[metric.on], self.y, keywords)
            for key, metric in self.metrics.items()
            if names is None or key in names
        }


def _held_out_mean(loss: BoundLoss, margins: Margins) -> tuple[Scalar, Int32[Array, ""]]:
    return loss.held_out_mean(margins)


def held_out_loss(loss: BoundLoss, margins: Float[np.ndarray, "outputs rows"]) -> tuple[float, int]:
    """Compute the mean loss of padded margins, and count the rows outside its domain."""
    mean, n_outside = run_briefly(_held_out_mean, loss, margins, size=margins.size)
    return float(mean), int(n_outside)
