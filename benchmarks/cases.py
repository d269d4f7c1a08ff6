"""The data that is timed."""

import importlib
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

_TEST_ROWS = 50_000
_ENTRIES_PER_ROW = 20
_REGRESSIONS = ("california", "uci_protein", "uci_concrete")


class Case(NamedTuple):
    name: str  # "ROWSxFEATURES" or a real set, and after a comma perhaps its kind
    depth: int = 6
    rounds: int = 100
    job: str = ""  # or "sampling", "AUC" or "estimator"

    @property
    def is_real(self) -> bool:
        return not self.name[0].isdigit()

    @property
    def label(self) -> str:
        depth, rounds = f"depth {self.depth}", f"{self.rounds} rounds"
        parts = (self.name, depth * (self.depth != 6), rounds * (self.rounds != 100), self.job)
        return ", ".join(filter(None, parts))


class Split(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray

    @property
    def n_classes(self) -> int:
        """0 for regression."""
        return 0 if self.y.dtype == np.float64 else int(self.y.max()) + 1


def _labels(logit: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (logit + rng.logistic(size=len(logit)) > 0).astype(np.float32)


def synthetic(n_rows: int, n_features: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, up to eleven of which matter, and logistic noise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features), np.float32)
    logit = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + 0.4 * X[:, 3:10].sum(1)
    return X, _labels(logit + abs(X[:, min(10, n_features - 1)]) - 0.8, rng)


def _sparse(n_rows: int, n_columns: int, is_one_hot: bool, seed: int) -> tuple[Any, np.ndarray]:
    """Twenty variables with Zipf's frequencies; or as many entries, in columns that can clash."""
    rng, levels = np.random.default_rng(seed), n_columns // _ENTRIES_PER_ROW
    chances = 1 / np.arange(1, 1 + (levels if is_one_hot else n_columns))
    columns = rng.choice(len(chances), (n_rows, _ENTRIES_PER_ROW), p=chances / chances.sum())
    columns += is_one_hot * levels * np.arange(_ENTRIES_PER_ROW)
    starts = np.arange(0, columns.size + 1, _ENTRIES_PER_ROW)
    X = sparse.csr_matrix(
        (np.ones(columns.size, "f4"), columns.ravel(), starts), (n_rows, n_columns)
    )
    X.sum_duplicates()
    logit = X @ np.random.default_rng(9).normal(0, 0.5, n_columns)
    return X, _labels(logit - np.median(logit), rng)


def _with_categories(X: np.ndarray) -> Any:
    """Every other column becomes 10 or 100 categories, numbered in no useful order."""
    import pandas as pd
    from scipy.special import ndtr

    frame = pd.DataFrame(X).add_prefix("x")
    for index in range(0, X.shape[1], 2):
        count = 100 if index % 4 else 10
        ranks = np.minimum(ndtr(X[:, index]) * count, count - 1).astype(int)
        codes = np.random.default_rng(index).permutation(count)[ranks]
        frame[f"x{index}"] = pd.Categorical.from_codes(codes, [f"c{own}" for own in range(count)])
    return frame


def _made(n_rows: int, n_features: int, kind: str, seed: int) -> tuple[Any, np.ndarray]:
    if kind in ("one-hot", "scattered"):
        return _sparse(n_rows, n_features, kind == "one-hot", seed)
    X, y = synthetic(n_rows, n_features, seed)
    if kind == "missing":
        X[np.random.default_rng(seed + 2).random(X.shape) < 0.2] = np.nan
    if kind == "few values":
        X = np.round(X)
    return _with_categories(X) if kind == "categories" else X, y


def _frame(name: str, library: str) -> Split:
    import narwhals as nw

    from experiments import datasets

    read = importlib.import_module(library.lower()).read_csv
    frame = nw.from_native(read(datasets.path(f"{name}.csv.gz")))
    parts = [frame.filter(nw.col("split") == own) for own in ("train", "test")]
    pairs = [(own.drop("split", "target").to_native(), own["target"].to_numpy()) for own in parts]
    return Split(*pairs[0], *pairs[1])


def _real(name: str) -> Split:
    from experiments import datasets

    if name == "fremtpl2":
        X, table = datasets.fremtpl2()
        y = (table["ClaimNb"] > 0).to_numpy(np.float32)
    elif name in _REGRESSIONS:
        X, y = datasets.labelled(name)
        y = y / y.std()
    else:
        X, y = datasets.classes(name)
    is_test = np.random.default_rng(0).random(len(y)) < 0.2
    return Split(X[~is_test], y[~is_test], X[is_test], y[is_test])


def load(case: Case) -> Split:
    name, _, kind = case.name.partition(", ")
    if case.is_real:
        return _frame(name, kind) if kind else _real(name)
    n_rows, n_features = map(int, name.split("x"))
    n_test = _TEST_ROWS if n_features <= 200 else _TEST_ROWS // 5
    return Split(*_made(n_rows, n_features, kind, 0), *_made(n_test, n_features, kind, 1))


TRAINING = (
    Case("500x5"),
    Case("500x50"),
    Case("5000x20"),
    Case("5000x20", depth=12),
    Case("3000x2000", rounds=30),
    Case("20000x10"),
    Case("50000x200"),
    Case("100000x28", depth=1),
    Case("100000x28", depth=3),
    Case("100000x28"),
    Case("100000x28", depth=12, rounds=30),
    Case("1000000x5"),
    Case("1000000x28"),
    Case("10000000x28", rounds=20),
    Case("100000x28, missing"),
    Case("100000x50, few values"),
    Case("100000x20, categories"),
    Case("200000x5000, one-hot"),
    Case("200000x5000, scattered"),
    Case("100000x28", job="sampling"),
    Case("100000x28", job="AUC"),
    Case("5000x20", job="estimator"),
    Case("200000x28", job="estimator"),
    Case("uci_concrete"),
    Case("spambase"),
    Case("mammography"),
    Case("california"),
    Case("uci_protein"),
    Case("adult, pandas"),
    Case("adult, Polars"),
    Case("fremtpl2"),
    Case("optdigits"),
    Case("satimage"),
    Case("letter"),
)
