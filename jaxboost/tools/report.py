"""What `check` found."""

import dataclasses
import textwrap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxboost.tools.slices import Grid, Slices

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ERROR = "error"  # the loss cannot train
WARNING = "warning"  # it may train badly
NOTE = "note"
SEVERITIES = (ERROR, WARNING, NOTE)


class Finding(NamedTuple):
    """One thing that is wrong with a loss, or worth knowing about it."""

    severity: str  # "error", "warning" or "note"
    kind: str
    message: str


class Curves(NamedTuple):
    """A few rows' losses near the intercept, for plotting."""

    labels: Real[np.ndarray, "rows *label"]
    points: Grid
    slices: Slices


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. Print it to read it.

    Attributes:
        findings: Each has a `severity`, a `kind` and a `message`.
        intercept: The best constant margins, if the check got that far.
        curves: What `plot` draws.
    """

    findings: tuple[Finding, ...]
    intercept: Float[np.ndarray, " outputs"] | None = None
    curves: Curves | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no error and no warning."""
        return all(finding.severity == NOTE for finding in self.findings)

    def __repr__(self) -> str:
        severities = {finding.severity for finding in self.findings}
        if ERROR in severities:
            verdict = "cannot train"
        elif WARNING in severities:
            verdict = "may train badly"
        else:
            verdict = "should train"
        lines = [f"This loss {verdict}."]
        if self.intercept is not None:
            margins = np.array2string(self.intercept.squeeze(), precision=4)
            lines.append(f"Best constant margin: {margins}")
        worst_first = sorted(self.findings, key=lambda finding: SEVERITIES.index(finding.severity))
        for finding in worst_first:
            text = f"- {finding.severity} ({finding.kind}): {finding.message}"
            lines.append(textwrap.fill(text, 100, subsequent_indent="  "))
        return "\n".join(lines)

    def plot(self, output: int = 0) -> "Figure":
        """Draw the loss, g and h along one output, for a few labels."""
        import matplotlib.pyplot as plt

        if self.curves is None:
            raise ValueError(f"there is nothing to plot. {self}")
        labels = self.curves.labels
        points = self.curves.points
        slices = self.curves.slices
        # One row each for a low, a middling and a high label.
        _, distinct = np.unique(labels.reshape(len(labels), -1), axis=0, return_index=True)
        shown = distinct[np.unique((np.array([0.15, 0.5, 0.85]) * len(distinct)).astype(int))]
        terms = {
            "loss": slices.value,
            "gradient g": slices.gradient,
            "curvature h": slices.curvature,
        }
        figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
        for panel, (title, values) in zip(panels, terms.items(), strict=True):
            panel.axhline(0, color="0.8", linewidth=0.8)
            for row in shown:
                label = np.array2string(np.asarray(labels[row]), precision=3, threshold=6)
                panel.plot(points[output, row], values[output, row], label=f"y = {label}")
            panel.set(title=title, xlabel="margin" if len(points) == 1 else f"margin {output}")
        panels[0].legend(frameon=False)
        return figure
