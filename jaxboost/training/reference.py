"""Showing the table of parameters to `help`, and to editors.

An editor reads source and runs nothing, so `make keywords` writes the table
out as `keywords.py`. A test checks that the two agree.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxboost.training.params import SPECS, Params


class Entry(NamedTuple):
    """One keyword argument of `train`."""

    name: str
    type: str
    default: object
    meaning: str


_FOR_OBJECTIVE = "of an objective that is given by XGBoost's name."
# The objective or the `Dataset` validates these.
_OTHER_ENTRIES = (
    Entry("n_outputs", "int", 1, "How many margins each row has."),
    Entry("inverse_link", "Function", None, "Maps a row's margins to its prediction."),
    Entry("curvature", "str | Function", "diagonal", "Which second derivatives; see Objective."),
    Entry("huber_slope", "float", 1.0, f"The δ {_FOR_OBJECTIVE}"),
    Entry("quantile_alpha", "float | Sequence[float]", 0.5, f"The levels {_FOR_OBJECTIVE}"),
    Entry("expectile_alpha", "float | Sequence[float]", 0.5, f"The levels {_FOR_OBJECTIVE}"),
    Entry("tweedie_variance_power", "float", 1.5, f"The power {_FOR_OBJECTIVE}"),
    Entry("aft_loss_distribution", "str", "normal", f"The noise {_FOR_OBJECTIVE}"),
    Entry("aft_loss_distribution_scale", "float", 1.0, f"The noise's scale {_FOR_OBJECTIVE}"),
    Entry("max_bin", "int", 256, "The most bins that a feature is cut into."),
    Entry("missing", "float | str", None, "A number that stands for a missing value, as NaN does."),
    Entry("categorical", "Sequence[Column]", None, "Columns of numbers that are categories."),
    Entry("enable_categorical", "bool", None, "Accepted for XGBoost's scripts; it has no effect."),
    Entry("verbosity", "int", None, "As in XGBoost, 0 hides the progress bar."),
)

_KEYWORDS_HEADER = '''"""The keyword arguments of `train`, for editors and type checkers.

`make keywords` writes this file from the table in `params.py`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from jax.typing import ArrayLike

from jaxboost.boosting.parts import Combiner, Learner, Sampler, UpdateRule
from jaxboost.boosting.tree_learner import Tree
from jaxboost.boosting.trust_state import Auto
from jaxboost.training.params import Column, Function, Schedule


class TrainParams(TypedDict, total=False):
    """The parameters of `train`. None stands for the default."""
'''


def entries() -> Iterator[Entry]:
    """List every keyword that `train` takes through `**params`."""
    for field in dataclasses.fields(Params):
        spec = SPECS[field.name]
        meaning = spec.doc
        if names := [repr(choice) for choice in spec.choices if isinstance(choice, str)][1:]:
            meaning += f" Names: {next(iter(spec.choices))!r}, {', '.join(names)}."
        if spec.needs:
            other, values = spec.needs
            meaning += f" For {other}={' or '.join(map(repr, values))}."
        type_ = re.sub(r" \| None$", "", str(field.type))
        yield Entry(field.name, type_, field.default, meaning)
    yield from _OTHER_ENTRIES


def _wrapped(text: str, indent: int, hanging: int = 0) -> str:
    margin = " " * indent
    return textwrap.fill(text, 96, initial_indent=margin, subsequent_indent=margin + " " * hanging)


def add_parameters_to_help(function: Callable[..., Any]) -> None:
    """End a function's docstring with every parameter's type, default and meaning."""
    lines = [
        _wrapped(f"{entry.name} ({entry.type}): {entry.meaning} Default: {entry.default!r}.", 4, 4)
        for entry in entries()
    ]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keyword Args:", *lines])


def keywords_source() -> str:
    """Write the text of `keywords.py`."""
    lines = [_KEYWORDS_HEADER]
    for entry in entries():
        lines.append(f"    {entry.name}: {entry.type} | None")
        lines.append(_wrapped(f'"""{entry.meaning} Default: {entry.default!r}."""', 4))
    return "\n".join(lines) + "\n"


def write_keywords() -> None:
    Path(__file__).with_name("keywords.py").write_text(keywords_source(), encoding="utf-8")
