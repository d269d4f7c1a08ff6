"""What `ablate` found, and the ways to show it."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxboost.studies import tables
from jaxboost.studies.folds import Split

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame, Series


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
        """Write the table as text, beginning with a row of headings."""
        difference = f"Difference from {self.baseline} [{100 * self.confidence:g}%]"
        header = ["Arm", f"Test {self.metric}", difference, "Rounds", "Seconds", "Chosen", "Notes"]
        digits = self._decimal_places()
        rows = [self._cells_of(str(arm), row, digits) for arm, row in self.table.iterrows()]
        return [header, *rows]

    def _decimal_places(self) -> int:
        """Choose enough places for two digits of the smallest standard error."""
        table = self.table
        widths = np.array([*table["standard_error"], *(table["high"] - table["difference"])])
        positive_widths = widths[widths > 0]
        if len(positive_widths):
            resolution = positive_widths.min()
        else:  # as with a single split
            resolution = 1e-3 * np.fmax.reduce([1e-9, *table["score"].abs()])
        return int(np.clip(1 - np.floor(np.log10(resolution)), 0, 9))

    def _cells_of(self, arm: str, row: "Series", digits: int) -> list[str]:
        if np.isnan(row["score"]):
            return [arm, "diverged", "", "", "", "", row["notes"]]
        score = f"{row['score']:.{digits}f}"
        difference = f"{row['difference']:+z.{digits}f}"
        if np.isfinite(row["standard_error"]):
            score += f" ± {row['standard_error']:.{digits}f}"
            difference += f" [{row['low']:+z.{digits}f}, {row['high']:+z.{digits}f}]"
        if arm == self.baseline or np.isnan(row["difference"]):
            difference = ""
        rounds = f"{row['n_rounds']:.0f}"
        seconds = f"{row['seconds']:.3g}"
        chosen = ", ".join(f"{name}={value}" for name, value in row["chosen"].items())
        return [arm, score, difference, rounds, seconds, chosen, row["notes"]]

    def to_markdown(self) -> str:
        """Write the table in Markdown."""
        return tables.as_markdown(self.cells())

    def to_latex(self) -> str:
        """Write the table as a `tabular` for the booktabs package."""
        return tables.as_latex(self.cells())

    def plot(self, axes: "Sequence[Axes] | None" = None) -> "Figure":
        """Draw the paired differences, and the test score against rounds and against seconds.

        Args:
            axes: Three matplotlib axes to draw on, in place of a new figure.
        """
        from jaxboost.studies.plots import plot_ablation

        return plot_ablation(self, axes)

    def __repr__(self) -> str:
        return self.to_markdown()

    def _repr_markdown_(self) -> str:
        return self.to_markdown()
