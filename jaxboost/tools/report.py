"""What `check` found."""

import dataclasses
import textwrap
from typing import Any, NamedTuple

import numpy as np

from jaxboost.tools.slices import Grid, Slices

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")


class Finding(NamedTuple):
    severity: str  # "error": it cannot train; "warning": it may train badly; or "note"
    kind: str
    message: str


class Curves(NamedTuple):
    labels: np.ndarray
    points: Grid
    slices: Slices


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it to read it.

    Attributes:
        findings: Each has a `severity`, a `kind` and a `message`.
        intercept: The best constant margins, if the check got that far.
    """

    findings: tuple[Finding, ...]
    intercept: np.ndarray | None = None
    curves: Curves | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no error and no warning."""
        return all(finding.severity == NOTE for finding in self.findings)

    def __repr__(self) -> str:
        severities = {finding.severity for finding in self.findings}
        verdict = (
            "cannot train"
            if ERROR in severities
            else "may train badly"
            if WARNING in severities
            else "should train"
        )
        lines = [f"This loss {verdict}."]
        if self.intercept is not None:
            lines.append(
                f"Best constant margin: {np.array2string(self.intercept.squeeze(), precision=4)}"
            )
        for finding in sorted(
            self.findings, key=lambda finding: SEVERITIES.index(finding.severity)
        ):
            text = f"- {finding.severity} ({finding.kind}): {finding.message}"
            lines.append(textwrap.fill(text, 100, subsequent_indent="  "))
        return "\n".join(lines)

    def plot(self, output: int = 0) -> Any:
        """A Matplotlib figure of the loss, g and h along one output, for a few labels."""
        import matplotlib.pyplot as plt

        if self.curves is None:
            raise ValueError(f"there is nothing to plot. {self}")
        labels, points, slices = self.curves
        distinct = np.unique(labels.reshape(len(labels), -1), axis=0, return_index=True)[1]
        shown = distinct[np.unique((np.array([0.15, 0.5, 0.85]) * len(distinct)).astype(int))]
        figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
        for panel, title, values in zip(
            panels, ("loss", "gradient g", "curvature h"), slices, strict=True
        ):
            panel.axhline(0, color="0.8", linewidth=0.8)
            for row in shown:
                panel.plot(
                    points[output, row],
                    values[output, row],
                    label="y = "
                    + np.array2string(np.asarray(labels[row]), precision=3, threshold=6),
                )
            panel.set(title=title, xlabel="margin" if len(points) == 1 else f"margin {output}")
        panels[0].legend(frameon=False)
        return figure
