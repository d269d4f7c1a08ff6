"""What `ablate` found, and the ways to show it."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxboost.studies import tables
from jaxboost.studies.folds import Split

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Ablation:
    """What `ablate` found.

    Attributes:
        table: A row per arm: its mean test `score` and `standard_error`; its paired `difference`
            from the baseline, with `low`, `high` and `p_value`; `n_rounds` and `seconds`; its
            most often `chosen` setting; and `notes` on edges of the grid and on divergence.
        runs: A row per arm, fold and seed, for the setting that the validation rows chose.
        curves: Those runs' test `score` after some `round`s and `seconds`.
        members: A row for every fit that took part in tuning.
        splits: Each fold's `train`, `validation` and `test` row numbers.
    """

    table: "DataFrame"
    runs: "DataFrame"
    curves: "DataFrame"
    members: "DataFrame"
    splits: Sequence[Split]
    metric: str
    baseline: str
    confidence: float

    def cells(self) -> list[list[str]]:
        """The table as text, with two digits of the smallest standard error."""
        table = self.table
        widths = np.array([*table["standard_error"], *(table["high"] - table["difference"])])
        known = widths[widths > 0]
        size = known.min() if len(known) else 1e-3 * np.fmax.reduce([1e-9, *table["score"].abs()])
        digits = int(np.clip(1 - np.floor(np.log10(size)), 0, 9))

        def row(arm: str, own: Any) -> list[str]:
            if np.isnan(own["score"]):
                return [arm, "diverged", "", "", "", "", own["notes"]]
            score, gap = f"{own['score']:.{digits}f}", f"{own['difference']:+z.{digits}f}"
            if np.isfinite(own["standard_error"]):
                score += f" ± {own['standard_error']:.{digits}f}"
                gap += f" [{own['low']:+z.{digits}f}, {own['high']:+z.{digits}f}]"
            if arm == self.baseline or np.isnan(own["difference"]):
                gap = ""
            chosen = ", ".join(f"{name}={value}" for name, value in own["chosen"].items())
            costs = [f"{own['n_rounds']:.0f}", f"{own['seconds']:.3g}"]
            return [arm, score, gap, *costs, chosen, own["notes"]]

        gap = f"Difference from {self.baseline} [{100 * self.confidence:g}%]"
        header = ["Arm", f"Test {self.metric}", gap, "Rounds", "Seconds", "Chosen", "Notes"]
        return [header, *(row(str(arm), own) for arm, own in table.iterrows())]

    def to_markdown(self) -> str:
        return tables.as_markdown(self.cells())

    def to_latex(self) -> str:
        """A `tabular` for the booktabs package."""
        return tables.as_latex(self.cells())

    def plot(self, axes: Any = None) -> "Figure":
        """The paired differences, and the test score against rounds and against seconds.

        Args:
            axes: Three matplotlib axes to draw on, in place of a new figure.
        """
        from jaxboost.studies.plots import plot_ablation

        return plot_ablation(self, axes)

    def __repr__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()
