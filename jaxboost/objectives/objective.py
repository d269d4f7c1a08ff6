"""A loss, and what goes with it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
from jax.typing import ArrayLike

from jaxboost.objectives.links import NAMED_LINKS, name_of

# A user's function of one row, whose keywords and result are the user's to choose.
RowFunction: TypeAlias = Callable[..., Any]
# A loss's own parameters as the user holds them: any pytree of arrays and numbers, or None.
ParamsTree: TypeAlias = Any
# What such a function is offered by name: extras, `hyper` entries, `params` and so on.
Keywords: TypeAlias = Mapping[str, Any]
# A function, or an optax optimiser. optax is slow to import, so its type is not named here.
ParamsUpdate: TypeAlias = Any
# Whatever `train` takes as `metrics`. Their types belong to a package above this one.
Metrics: TypeAlias = Any

CURVATURES = ("diagonal", "full", "fisher", "differences")
MAX_MATRIX_OUTPUTS = 100  # a matrix per row, and a solve per candidate split

# The keywords that jaxboost itself offers to a user's functions.
PARAMS = "params"
MASK = "mask"
SAMPLE_WEIGHT = "sample_weight"
GROUP = "group"
RESERVED_KEYWORDS = (PARAMS, MASK, SAMPLE_WEIGHT, GROUP)


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A loss to minimise.

    Extras, `hyper` entries and `params` reach all of these functions, and metrics, as keyword
    arguments wherever the signature names them.

    Attributes:
        loss: `loss(pred, y)`, a JAX function that returns one number. `pred` is a scalar, or has
            shape `(n_outputs,)` when there are several outputs.
        n_outputs: How many margins each row has.
        inverse_link: Maps one row's margin to its prediction, of any shape. With none,
            predictions are margins.
        curvature: `"diagonal"` (the default) or `"full"` for the true Hessian, `"fisher"` for the
            Fisher information, `"differences"` for the diagonal from differences of gradients, or
            `curvature(pred, y)`, which gives a diagonal or a matrix.
        sample: `sample(key, pred)` draws one label from the distribution whose negative
            log-likelihood the loss is. The Fisher information is derived from it.
        hyper: Named constants. Changing their values does not recompile.
        params: A pytree of the loss's own parameters, trained between rounds.
        params_update: An optax optimiser, by default `optax.adam(0.05)`; or
            `params_update(params, pred, y)`, which takes all rows and returns new parameters.
        coupling: With `"group"` or `"all"`, the loss takes the arrays of a group or of all rows.
            It must then take `mask` if groups differ in size, and `sample_weight` if there is one.
        metrics: The metrics that evaluation sets get when `train` is given none.
        check_labels: Takes the labels as a NumPy array, and returns whether each row's is valid.
            Its docstring tells the user what was expected.
    """

    loss: RowFunction
    _: dataclasses.KW_ONLY
    n_outputs: int = 1
    inverse_link: RowFunction | None = None
    curvature: RowFunction | str | None = None
    sample: RowFunction | None = None
    hyper: Mapping[str, ArrayLike | Sequence[float]] | None = None
    params: ParamsTree = None
    params_update: ParamsUpdate = None
    coupling: str = "row"
    metrics: Metrics = None
    check_labels: Callable[[np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise TypeError(f"the loss must be a function of (pred, y), not {self.loss!r}")
        if getattr(self.loss, "__annotations__", {}).get("return") is Objective:
            raise TypeError(
                f"{self.loss.__name__} makes an objective; call it: {self.loss.__name__}()"
            )
        if not isinstance(self.n_outputs, int | np.integer) or self.n_outputs < 1:
            raise ValueError(f"n_outputs must be a positive integer, not {self.n_outputs!r}")
        for name in ("inverse_link", "sample", "check_labels"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}")
        if self.coupling not in ("row", "group", "all"):
            raise ValueError(f"coupling must be 'row', 'group' or 'all', not {self.coupling!r}")
        self._check_curvature()
        if self.params is None and self.params_update is not None:
            raise ValueError("params_update has no effect without params")

    def __getstate__(self) -> tuple[str | None, bytes]:
        # Losses are mostly closures, which `pickle` refuses. A link must stay the known function.
        link_name = name_of(self.inverse_link)
        fields = dict(vars(self))
        if link_name:
            fields["inverse_link"] = None
        return link_name, cloudpickle.dumps(fields)

    def __setstate__(self, state: tuple[str | None, bytes]) -> None:
        link_name, pickled_fields = state
        fields = cloudpickle.loads(pickled_fields)
        if link_name:
            fields["inverse_link"] = NAMED_LINKS[link_name]
        vars(self).update(fields)

    def __deepcopy__(self, memo: dict[int, object]) -> "Objective":
        return self

    def _check_curvature(self) -> None:
        """Refuse a curvature that is unknown, or that the other fields rule out."""
        if not callable(self.curvature) and self.curvature not in (None, *CURVATURES):
            raise ValueError(
                f"curvature must be a function or one of {CURVATURES}, not {self.curvature!r}"
            )
        if self.curvature in ("full", "fisher") and self.coupling != "row":
            raise ValueError(f"curvature={self.curvature!r} needs coupling='row'")
        if self.curvature in ("full", "fisher") and self.n_outputs > MAX_MATRIX_OUTPUTS:
            raise ValueError(
                f"curvature={self.curvature!r} takes at most {MAX_MATRIX_OUTPUTS} outputs"
            )
        if self.curvature == "fisher" and self.sample is None:
            raise ValueError("the Fisher information needs Objective(sample=...), to draw labels")

    def names_taken(self, offered: Iterable[str]) -> set[str]:
        """Return those of the offered keywords that one of the objective's functions takes."""
        offered = list(offered)
        # Each function, with the number of its positional arguments.
        functions = [
            (self.loss, 2),
            (self.inverse_link, 1),
            (self.curvature, 2),
            (self.sample, 2),
            (self.params_update, 3),
        ]
        return {
            name
            for function, n_positional in functions
            for name in keywords_taken(function, offered, n_positional)
        }


def keywords_taken(function: object, offered: Iterable[str], n_positional: int) -> set[str]:
    """Return those of the offered keywords that a function takes after its positional arguments."""
    offered = set(offered)
    if not offered or not callable(function):
        return set()
    parameters = list(inspect.signature(function).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    return offered & {parameter.name for parameter in parameters[n_positional:]}


def call_with(function: RowFunction, arguments: tuple[object, ...], offered: Keywords) -> Any:
    """Call a user's function, adding the offered keywords that it takes."""
    taken = keywords_taken(function, offered, len(arguments))
    return function(*arguments, **{name: offered[name] for name in sorted(taken)})
