"""A forest in words and numbers: importances, a table of nodes and a text dump."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Float

from jaxboost.data.categories import Category
from jaxboost.data.cuts import CATEGORIES_PER_SUBFEATURE
from jaxboost.data.schema import DURATIONS, Schema
from jaxboost.objectives.names import suggestion
from jaxboost.trees.forest import Forest, members_of

if TYPE_CHECKING:
    import pandas

# One node, by the names in `_COLUMNS`. Leaves and the kinds of split have different entries.
NodeRow: TypeAlias = dict[str, Any]

_CHILDREN = ("yes", "no", "missing")
_COLUMNS = (
    "tree",
    "node",
    "feature",
    "threshold",
    "categories",
    *_CHILDREN,
    "gain",
    "cover",
    "value",
)
_LAST_SECOND = 9e12  # that fits an int64 of microseconds
_IMPORTANCES = ("gain", "weight", "cover", "total_gain", "total_cover")


def importance(forest: Forest, n_features: int, kind: str) -> Float[np.ndarray, " features"]:
    """Count each feature's splits, or sum or average their gains or covers, as XGBoost does."""
    if kind not in _IMPORTANCES:
        raise ValueError(f"unknown importance {kind!r}; {suggestion(str(kind), _IMPORTANCES)}")
    is_split = forest.left > 0
    counts = np.bincount(forest.feature[is_split], minlength=n_features).astype(float)
    if kind == "weight":
        return counts
    terms = forest.gain if kind.endswith("gain") else forest.cover
    totals = np.bincount(forest.feature[is_split], terms[is_split], n_features).astype(float)
    return totals if kind.startswith("total") else totals / np.maximum(counts, 1)


def listed_codes(forest: Forest, node: int) -> tuple[list[int], int]:
    """Return a categorical split's codes that go the other way from missing values, and that way.

    The way is 0 for the left child and 1 for the right. `Forest` explains the bits.
    """
    goes_right = members_of(forest.categories[node])
    first_code = int(forest.threshold[node])
    missing_goes_right = goes_right[-1]
    is_listed = goes_right != missing_goes_right
    earlier_codes = range(first_code if is_listed[0] else 0)
    codes = first_code + np.flatnonzero(is_listed[1 : 1 + CATEGORIES_PER_SUBFEATURE])
    return [*earlier_codes, *codes.tolist()], int(not missing_goes_right)


def _categorical_split(forest: Forest, node: int, schema: Schema) -> NodeRow:
    """Describe a split on a set of categories."""
    categories = schema.categories[int(forest.feature[node])]
    codes, side = listed_codes(forest, node)
    left = int(forest.left[node])
    return {
        "categories": sorted(categories[code] for code in codes if code < len(categories)),
        "yes": left + side,
        "no": left + 1 - side,
        "missing": left + 1 - side,
    }


def _threshold_split(forest: Forest, node: int, schema: Schema) -> NodeRow:
    """Describe a split on numbers, times or ordered categories."""
    feature = int(forest.feature[node])
    threshold = forest.threshold[node]  # NaN sends all values left
    left = int(forest.left[node])
    row: NodeRow = {"yes": left, "no": left + 1, "missing": left + (not forest.missing_left[node])}
    if feature in schema.levels:
        levels = enumerate(schema.levels[feature])
        row["categories"] = [level for rank, level in levels if not rank >= threshold]
    else:
        row["threshold"] = np.inf if np.isnan(threshold) else threshold
        row["time"] = schema.times.get(feature)
    return row


def node_rows(forest: Forest, schema: Schema) -> Iterator[NodeRow]:
    """Describe each node. Data goes to `yes` if it is below `threshold`, or among `categories`."""
    starts = forest.starts
    is_categorical = forest.is_categorical
    for node, tree in enumerate(forest.owners.tolist()):
        row: NodeRow = {"tree": tree, "node": int(node - starts[tree]), "cover": forest.cover[node]}
        if forest.left[node]:
            row["feature"] = schema.name(int(forest.feature[node]))
            row["gain"] = forest.gain[node]
            describe_split = _categorical_split if is_categorical[node] else _threshold_split
            row |= describe_split(forest, node, schema)
        else:
            values = forest.value[node]
            row["value"] = values[0] if len(values) == 1 else values
        yield row


def node_table(forest: Forest, schema: Schema) -> "pandas.DataFrame":
    """Return `node_rows` as a frame."""
    import pandas

    table = pandas.DataFrame(list(node_rows(forest, schema)), columns=list(_COLUMNS))
    return table.astype(dict.fromkeys(_CHILDREN, "Int64"))  # integers, which leaves lack


def quoted(name: Category) -> str:
    """Quote a name unless it is a plain word, so that none can pass for a part of the dump."""
    if not isinstance(name, str) or re.fullmatch(r"[\w.-]+", name):
        return str(name)
    return json.dumps(name, ensure_ascii=not name.isprintable())


def question(row: NodeRow, max_categories: int | None = None) -> str:
    """Word a split's test, such as `age < 30` or `colour in {red, blue}`."""
    name = quoted(row["feature"])
    if "categories" in row:
        listed = ", ".join(map(quoted, row["categories"][:max_categories]))
        n_hidden = 0 if max_categories is None else len(row["categories"]) - max_categories
        if n_hidden > 0:
            listed += f", {n_hidden} more"
        return f"{name} in {{{listed}}}"
    threshold = row["threshold"]
    if row["time"] is None or not abs(threshold) < _LAST_SECOND:
        return f"{name} < {threshold!s}"
    if row["time"] == DURATIONS:
        return f"{name} < {threshold!s} s"
    moment = np.datetime64(round(1e6 * float(threshold)), "us")
    return f"{name} < {np.datetime_as_string(moment, 'auto')}"


def dump(forest: Forest, schema: Schema) -> str:
    """Write each tree depth first, with a line per node that is indented by its depth."""
    rows = list(node_rows(forest, schema))
    lines = []
    for tree, start in enumerate(forest.starts[:-1]):
        lines.append(f"tree {tree}")
        waiting = [(0, 1)]
        while waiting:
            node, depth = waiting.pop()
            row = rows[start + node]
            if "value" in row:
                text = f"leaf={row['value']!s}".replace("\n", "")
            else:
                children = " ".join(f"{key}={row[key]}" for key in _CHILDREN)
                text = f"[{question(row)}] {children} gain={row['gain']:.6g}"
                waiting += [(row["no"], depth + 1), (row["yes"], depth + 1)]
            lines.append(f"{'  ' * depth}{node}: {text} cover={row['cover']:.6g}")
    return "\n".join(lines)


def dump_coefficients(
    coefficients: Float[np.ndarray, "outputs features_and_bias"], schema: Schema
) -> str:
    """Write a linear model with a line for each feature, and one for the bias."""
    names = [f"[{quoted(schema.name(index))}]" for index in range(schema.n_features)]
    lines = [
        f"{name} {' '.join(map(str, by_output))}"
        for name, by_output in zip([*names, "bias"], coefficients.T, strict=True)
    ]
    return "\n".join(lines)
