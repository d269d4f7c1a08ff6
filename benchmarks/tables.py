"""Frames and sparse matrices, and what is done with a fitted model."""

import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks import cases, libraries
from benchmarks.cases import Case, Split
from benchmarks.measure import Figures, resident_bytes, timed

CASES = (
    Case("adult, pandas", repeats=9),
    Case("adult, Polars", repeats=9),
    Case("200000x5000, one-hot", repeats=3),
    Case("200000x5000, scattered", repeats=3),
)

_ENTRIES_PER_ROW = 20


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
    return X, (logit - np.median(logit) + rng.logistic(size=n_rows) > 0).astype(np.float32)


def load(case: Case) -> Split:
    name, _, kind = case.name.partition(", ")
    if not kind:
        return cases.load(case)
    if name != "adult":
        n_rows, n_columns = map(int, name.split("x"))
        is_one_hot = kind == "one-hot"
        return Split(
            *_sparse(n_rows, n_columns, is_one_hot, 0), *_sparse(50_000, n_columns, is_one_hot, 1)
        )
    import narwhals as nw

    from experiments import datasets

    frame = nw.from_native(
        importlib.import_module(kind.lower()).read_csv(datasets.path("adult.csv.gz"))
    )
    parts = [frame.filter(nw.col("split") == own) for own in ("train", "test")]
    return Split(
        *(
            a
            for own in parts
            for a in (own.drop("split", "target").to_native(), own["target"].to_numpy())
        )
    )


def _typed(X: Any, like: Any = None) -> Any:
    """The peers need text to be declared categorical, and LightGBM a pandas frame."""
    if not hasattr(X, "columns"):
        return X
    if not hasattr(X, "astype"):
        import polars as pl

        return X.with_columns(pl.col(pl.String).cast(pl.Categorical)).to_pandas()
    texts = X.select_dtypes(exclude="number")
    return X.astype({name: "category" if like is None else like[name].dtype for name in texts})


def _fit(case: Case, data: Split, library: str) -> Callable[[Any], np.ndarray]:
    if library == "jaxboost":
        return libraries.jaxboost(case, data)
    X = _typed(data.X)
    predict = getattr(libraries, library)(case, data._replace(X=X))
    return lambda new: predict(_typed(new.to_pandas() if hasattr(new, "to_pandas") else new, X))


def fit(case: Case, library: str) -> Figures:
    """From the table as it was read to a model. The peak is that of a warm fit."""
    from sklearn.metrics import roc_auc_score

    data = load(case)
    predict = _fit(case, data, library)
    seconds = median(timed(lambda: _fit(case, data, library))[0] for _ in range(case.repeats))
    importlib.import_module("ctypes").CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    _fit(case, data, library)
    extra = resident_bytes("VmHWM") - before
    return {"fit": seconds, "extra": extra, "auc": roc_auc_score(data.y_test, predict(data.X_test))}


def _seconds(job: Callable[[], Any]) -> float:
    job()
    return median(timed(job)[0] for _ in range(int(np.clip(0.5 / timed(job)[0], 3, 2000))))


def serve(case: Case, library: str) -> Figures:
    data, is_ours = load(case), library == "jaxboost"
    X = data.X if is_ours else _typed(data.X)
    predict = getattr(libraries, library)(case, data._replace(X=X))
    model, one, some = predict.__self__, X[:1], X[:2000]
    module = importlib.import_module(library)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.ubj")
        (model.save if is_ours else model.save_model)(path)

        def explain() -> np.ndarray:
            if is_ours:
                return model.contributions(some)
            return model.predict(module.DMatrix(some, enable_categorical=True), pred_contribs=True)

        jobs = {
            "predict all rows": lambda: predict(X),
            "predict one row": lambda: predict(one),
            "contributions of 2,000 rows": explain,
            "load": lambda: module.load(path) if is_ours else module.Booster(model_file=path),
        }
        return {name: _seconds(job) for name, job in jobs.items()}
