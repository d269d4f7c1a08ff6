"""What an experiment is given: a folder for its output, and ways to resume and show progress."""

import collections
import contextlib
import json
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats
from tqdm.auto import tqdm


def mean_and_spread(values: np.ndarray, digits: int) -> str:
    return f"{np.mean(values):.{digits}f} ({np.std(values, ddof=1):.{digits}f})"


def mean_and_error(values: np.ndarray, digits: int) -> str:
    return f"{np.mean(values):.{digits}f} ± {stats.sem(values):.{digits}f}"


def plot_points(groups: dict[str, dict[str, np.ndarray]], label: str) -> plt.Figure:
    """A row per group, with each of its series' mean and two standard errors."""
    figure, axis = plt.subplots(figsize=(6.5, 1.4 + 0.42 * len(groups)), layout="constrained")
    names = list(dict.fromkeys(name for own in groups.values() for name in own))
    lines = {}
    for row, series in enumerate(groups.values()):
        for place, (name, values) in enumerate(series.items()):
            height, at = row + 0.7 * ((place + 0.5) / len(series) - 0.5), names.index(name)
            style = {"color": f"C{at}", "marker": "os^Dv<"[at % 6], "markersize": 4}
            lines[name] = axis.errorbar(
                np.mean(values), height, xerr=2 * stats.sem(values), **style
            )
    if np.abs(axis.get_xlim()).max() > 100:
        axis.set_xscale("symlog", linthresh=10)
        axis.xaxis.set_major_formatter("{x:g}")
    axis.axvline(0, color="0.5", linewidth=0.8, zorder=0)
    axis.set(yticks=range(len(groups)), yticklabels=list(groups), ylim=(len(groups) - 0.5, -0.5))
    axis.set_xlabel(f"{label} (± 2 standard errors)")
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(
        lines.values(), lines, loc="outside upper center", ncols=min(len(names), 4), frameon=False
    )
    return figure


class Run:
    def __init__(self, name: str, quick: bool, root: Path, share: float) -> None:
        self.name, self.quick, self._share, self._parts = name, quick, share, collections.Counter()
        self.folder = root / (f"{name}-quick" if quick else name)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.results = self.folder / "members.sqlite"  # for `jb.sweep` and `jb.ablate`
        self._began, self._log = time.perf_counter(), []
        self._is_resumed = any(self.folder.iterdir())

    def repetitions(self, in_paper: int) -> int:
        return max(2, round(self._share * in_paper))

    def each(self, items: Sequence[Any], label: str = "") -> Iterator[Any]:
        yield from tqdm(items, label or self.name, disable=None, leave=False)

    def once(self, function: Callable[..., Any], *arguments: Any, label: str = "") -> Any:
        """`function(*arguments)`, or its stored result for the same label and plain arguments."""
        plain = [str(own) for own in arguments if isinstance(own, str | int | None)]
        path = self.folder / "steps" / f"{' '.join([function.__name__, label, *plain])}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            draft = path.with_suffix(".tmp")
            draft.write_text(json.dumps(function(*arguments), default=lambda array: array.tolist()))
            draft.replace(path)
        return json.loads(path.read_text())

    def map(self, function: Callable[..., Any], jobs: Sequence[tuple], label: str) -> list[Any]:
        """`once` for each job, one per core."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = pool.map(lambda job: self.once(function, *job, label=label), jobs)
            return list(tqdm(results, label, len(jobs), disable=None, leave=False))

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._parts[name] += round(time.perf_counter() - began)

    def log(self, text: str) -> None:
        self._log.append(text)
        (self.folder / "details.md").write_text("\n\n".join(self._log) + "\n", encoding="utf-8")

    def save_table(self, table: pd.DataFrame, name: str = "table") -> None:
        rows = [list(table), ["---"] * table.shape[1], *table.astype(str).to_numpy()]
        text = "\n".join("| " + " | ".join(row) + " |" for row in rows) + "\n"
        (self.folder / f"{name}.md").write_text(text, encoding="utf-8")
        print(text)

    def save_figure(self, figure: plt.Figure, name: str = "figure") -> None:
        for suffix in ("png", "pdf"):
            figure.savefig(self.folder / f"{name}.{suffix}", dpi=110)
        plt.close(figure)

    def finish(self, seeds: str) -> None:
        record = {
            "seconds": round(time.perf_counter() - self._began, 1),
            "seconds of parts": self._parts,
            "share of repetitions": self._share,
            "resumed": self._is_resumed,
            "seeds": seeds,
            "versions": {name: version(name) for name in ("jax", "numba", "numpy", "scikit-learn")},
            "python": platform.python_version(),
            "hardware": [
                jax.devices()[0].device_kind,
                platform.machine(),
                f"{os.cpu_count()} cores",
            ],
        }
        (self.folder / "run.json").write_text(json.dumps(record, indent=2) + "\n")
        print(f"{self.name} took {record['seconds']} s; its output is in {self.folder}")
