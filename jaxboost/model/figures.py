"""What every figure has in common. Importing this imports matplotlib."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import matplotlib.pyplot as plt

Panel: TypeAlias = Any  # matplotlib's `Axes`, whose stubs cannot tell that it is in a `Figure`
LineStyle: TypeAlias = dict[str, Any]  # keywords for `plot`

# Okabe and Ito's colours, which readers with any kind of colour blindness can tell apart. With
# the dashes, lines also differ in print, and one that lies on another leaves it visible.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
_DASHES = ("-", (0, (5, 3)), (0, (1, 2)), (0, (6, 2, 1, 2)))


def styles() -> Iterator[LineStyle]:
    """Yield matplotlib's keywords for one line after another, without end."""
    pairs = zip(itertools.cycle(_COLOURS), itertools.cycle(_DASHES))
    return ({"color": colour, "linestyle": dashes} for colour, dashes in pairs)


def as_text(name: object) -> str:
    """Escape a user's name for something, so that matplotlib does not read it as mathematics."""
    return str(name).replace("$", r"\$")


def panels(count: int, width: float = 3.2, height: float = 2.7, **options: object) -> list[Panel]:
    """Make a figure with a row of panels, each of that size in inches."""
    size = (width * count, height)
    _, axes = plt.subplots(1, count, figsize=size, layout="constrained", squeeze=False, **options)
    return list(axes[0])


def tidy(axis: Panel, x_label: str, y_label: str = "") -> None:
    """Label a panel's axes, and take away the top and right of its frame."""
    axis.set(xlabel=as_text(x_label), ylabel=as_text(y_label))
    axis.spines[["top", "right"]].set_visible(False)
