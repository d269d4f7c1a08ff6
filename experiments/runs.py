"""What an experiment is given: a folder for its output, and ways to resume and show progress."""

import json
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import pandas as pd
from tqdm.auto import tqdm


class Run:
    def __init__(self, name: str, quick: bool, root: Path) -> None:
        self.name, self.quick = name, quick
        self.folder = root / (f"{name}-quick" if quick else name)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.results = self.folder / "members.sqlite"  # for `jb.sweep` and `jb.ablate`
        self._began, self._log = time.perf_counter(), []
        self._is_resumed = any(self.folder.iterdir())

    def each(self, items: Sequence[Any]) -> Iterator[Any]:
        yield from tqdm(items, self.name, disable=None)

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, unless an earlier run has stored it under this key. It must be JSON."""
        path = self.folder / "steps" / f"{key}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            draft = path.with_suffix(".tmp")
            draft.write_text(json.dumps(compute(), default=lambda array: array.tolist()))
            draft.replace(path)
        return json.loads(path.read_text())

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
