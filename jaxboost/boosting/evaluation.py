"""Scoring an evaluation set's margins with the metrics that run on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.boosting.metrics import Metric
from jaxboost.data.targets import Targets
from jaxboost.model.link import FrozenLink
from jaxboost.objectives.objective import GROUP, SAMPLE_WEIGHT, Objective
from jaxboost.objectives.parameters import with_params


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
        self, margins: Float[np.ndarray, "outputs rows"], params: Float[np.ndarray, " params"]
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
        }
