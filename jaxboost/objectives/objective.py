"""A loss, and what goes with it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

RowFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A loss to minimise, written for one row.

    Extras and `hyper` entries reach the loss, the link, the curvature and metrics as keyword
    arguments, wherever the signature names them.

    Attributes:
        loss: `loss(pred, y)`, a JAX function that returns one number. `pred` is a scalar, or has
            shape `(n_outputs,)` when there are several outputs.
        n_outputs: How many margins each row has.
        inverse_link: Maps one row's margin to its prediction, of any shape. With none,
            predictions are margins.
        curvature: `curvature(pred, y)`, shaped like `pred`, to use in place of the Hessian's
            diagonal.
        hyper: Named constants. Changing their values does not recompile.
        check_labels: Takes the labels as a NumPy array, and returns whether each row's is valid.
            Its docstring tells the user what was expected.
    """

    loss: RowFunction
    _: dataclasses.KW_ONLY
    n_outputs: int = 1
    inverse_link: RowFunction | None = None
    curvature: RowFunction | str | None = None
    hyper: Mapping[str, Any] | None = None
    check_labels: Callable[[np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"the loss must be a function of (pred, y), not {self.loss!r}")
        if not isinstance(self.n_outputs, int | np.integer) or self.n_outputs < 1:
            raise ValueError(f"n_outputs must be a positive integer, not {self.n_outputs!r}")
        if self.inverse_link is not None and not callable(self.inverse_link):
            raise TypeError(f"inverse_link must be a function, not {self.inverse_link!r}")
        if not callable(self.curvature) and self.curvature not in (None, "diagonal"):
            raise ValueError(f"curvature must be 'diagonal' or a function, not {self.curvature!r}")

    def names_taken(self, offered: Iterable[str]) -> set[str]:
        """Those of the offered keywords that the loss, the link or the curvature takes."""
        offered = list(offered)
        taken = keywords_taken(self.loss, offered, 2) | keywords_taken(
            self.inverse_link, offered, 1
        )
        return taken | keywords_taken(self.curvature, offered, 2)


def keywords_taken(function: object, offered: Iterable[str], n_positional: int) -> set[str]:
    """Those of the offered keywords that a function takes after its positional arguments."""
    offered = set(offered)
    if not offered or not callable(function):
        return set()
    parameters = list(inspect.signature(function).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    return offered & {parameter.name for parameter in parameters[n_positional:]}


def call_with(function: RowFunction, arguments: tuple[Any, ...], offered: Mapping[str, Any]) -> Any:
    """Call a user's function, adding the offered keywords that it takes."""
    taken = keywords_taken(function, offered, len(arguments))
    return function(*arguments, **{name: offered[name] for name in sorted(taken)})
