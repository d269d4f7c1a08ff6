"""A forest in words and numbers: importances, a table of nodes and a text dump."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxboost.data.categories import Category
from jaxboost.data.cuts import CATEGORIES_PER_PAGE
from jaxboost.data.schema import DURATIONS, Schema
from jaxboost.objectives.names import suggestion
from jaxboost.trees.forest import Forest, members_of

_LAST_SECOND = 9e12  # that fits an int64 of microseconds
_IMPORTANCES = ("gain", "weight", "cover", "total_gain", "total_cover")


def importance(forest: Forest, n_features: int, kind: str) -> Float[np.ndarray, " features"]:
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
    """A categorical split's codes that go the other way from missing values, and that way."""
    members, first = members_of(forest.categories[node]), int(forest.threshold[node])
    differs = members != members[-1]
    on_page = first + np.flatnonzero(differs[1 : 1 + CATEGORIES_PER_PAGE])
    return [*range(first if differs[0] else 0), *on_page.tolist()], int(not members[-1])


def node_rows(forest: Forest, schema: Schema, first_tree: int = 0) -> Iterator[dict[str, Any]]:
    """A row goes to `yes` if its feature is below `threshold`, or is among `categories`."""
    owners, starts, is_categorical = forest.owners, forest.starts, forest.is_categorical
    for index, (tree, left) in enumerate(zip(owners.tolist(), forest.left.tolist(), strict=True)):
        row: dict[str, Any] = {"tree": first_tree + tree, "node": int(index - starts[tree])}
        row["cover"], feature = forest.cover[index], int(forest.feature[index])
        if not left:
            values = forest.value[index]
            yield row | {"value": values[0] if len(values) == 1 else values}
            continue
        row |= {"feature": schema.name(feature), "gain": forest.gain[index]}
        if is_categorical[index]:
            (codes, side), known = listed_codes(forest, index), schema.categories[feature]
            row["categories"] = sorted(known[code] for code in codes if code < len(known))
            yield row | {"yes": left + side, "no": left + 1 - side, "missing": left + 1 - side}
            continue
        threshold = forest.threshold[index]
        if feature in schema.levels:
            levels = enumerate(schema.levels[feature])
            row["categories"] = [level for rank, level in levels if not rank >= threshold]
        else:
            row["threshold"] = np.inf if np.isnan(threshold) else threshold
            row["time"] = schema.times.get(feature)
        yield row | {
            "yes": left,
            "no": left + 1,
            "missing": left + (not forest.missing_left[index]),
        }


def node_table(forest: Forest, schema: Schema) -> Any:
    import pandas as pd

    links = ["yes", "no", "missing"]
    columns = [
        "tree",
        "node",
        "feature",
        "threshold",
        "categories",
        *links,
        "gain",
        "cover",
        "value",
    ]
    table = pd.DataFrame(list(node_rows(forest, schema)), columns=columns)
    return table.astype(dict.fromkeys(links, "Int64"))


def quoted(name: Category) -> str:
    """So that no name can pass for a part of the dump."""
    if not isinstance(name, str) or re.fullmatch(r"[\w.-]+", name):
        return str(name)
    return json.dumps(name, ensure_ascii=not name.isprintable())


def question(row: dict[str, Any], most_categories: int | None = None) -> str:
    name = quoted(row["feature"])
    if "categories" in row:
        shown = list(map(quoted, row["categories"][:most_categories]))
        hidden = len(row["categories"]) - len(shown)
        return f"{name} in {{{', '.join(shown)}{f', {hidden} more' if hidden else ''}}}"
    threshold = row["threshold"]
    if row["time"] is None or not abs(threshold) < _LAST_SECOND:
        return f"{name} < {threshold!s}"
    if row["time"] == DURATIONS:
        return f"{name} < {threshold!s} s"
    moment = np.datetime64(round(1e6 * float(threshold)), "us")
    return f"{name} < {np.datetime_as_string(moment, 'auto')}"


def dump(forest: Forest, schema: Schema) -> str:
    rows, lines = list(node_rows(forest, schema)), []
    for tree, start in enumerate(forest.starts[:-1]):
        lines.append(f"tree {tree}")
        waiting = [(0, 1)]
        while waiting:
            node, depth = waiting.pop()
            row = rows[start + node]
            if "value" in row:
                text = f"leaf={row['value']!s}".replace("\n", "")
            else:
                links = " ".join(f"{key}={row[key]}" for key in ("yes", "no", "missing"))
                text = f"[{question(row)}] {links} gain={row['gain']:.6g}"
                waiting += [(row["no"], depth + 1), (row["yes"], depth + 1)]
            lines.append(f"{'  ' * depth}{node}: {text} cover={row['cover']:.6g}")
    return "\n".join(lines)
