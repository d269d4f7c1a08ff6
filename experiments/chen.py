"""Chen and Guestrin 2016: exact search and proposals, column sampling, and sparse search.

With UCI's `HIGGS.csv.gz` in `JAXBOOST_DATA`, it trains on a million rows of that, as the paper did.
"""

import time

import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb
from experiments import datasets
from experiments.runs import Run

SEEDS = "split_seed=0 and random_state=0; the one-hot table is from default_rng(0)"
ARMS = {
    "exact": {"tree_method": "exact"},
    "exact, half the columns": {"tree_method": "exact", "colsample_bytree": 0.5},
    "global, ε = 0.05": {"tree_method": "approx", "sketch_eps": 0.05},
    "global, ε = 0.3": {"tree_method": "approx", "sketch_eps": 0.3},
    "local, ε = 0.3": {"tree_method": "approx", "sketch_eps": 0.3, "proposal": "node"},
}


def higgs() -> tuple[np.ndarray, np.ndarray, dict]:
    if not (datasets.available() and datasets.path("HIGGS.csv.gz").exists()):
        return *datasets.classes("higgs_sample"), {"cv": 5, "validation_fraction": 0.01}
    values = pd.read_csv(
        datasets.path("HIGGS.csv.gz"), header=None, dtype="f4", nrows=1_501_000
    ).to_numpy()
    parts = np.split(np.arange(len(values)), [1_000_000, 1_001_000])
    return values[:, 1:], values[:, 0], {"cv": [parts]}


def seconds_per_tree(n_rows: int, n_columns: int, is_sparse: bool) -> float:
    """On one-hot data of the size of the paper's Allstate sample."""
    rng, levels = np.random.default_rng(0), n_columns // 20
    columns = rng.integers(0, levels, (n_rows, 20)) + levels * np.arange(20)
    X = sparse.csr_array((np.ones(columns.size, "f4"), columns.ravel(), 20 * np.arange(n_rows + 1)))
    data, seconds = (
        jb.Dataset(X if is_sparse else X.toarray(), X @ rng.normal(size=X.shape[1]) > 0),
        [],
    )
    for rounds in (1, 1, 21):
        began = time.perf_counter()
        jb.train(
            "binary:logistic",
            data,
            n_estimators=rounds,
            max_depth=8,
            update="newton",
            verbose=False,
        )
        seconds.append(time.perf_counter() - began)
    return (seconds[2] - seconds[1]) / 20


def main(run: Run) -> None:
    X, y, splits = higgs()
    params = {
        "update": "newton",
        "max_depth": 8,
        "n_estimators": 3 if run.quick else 500,
        "early_stopping_rounds": None,
    }
    found = jb.ablate(
        "binary:logistic",
        X,
        y,
        arms=ARMS,
        tune={},
        metric="auc",
        results=run.results,
        **splits,
        **params,
    )
    header, *rows = (row[:5] for row in found.cells())
    run.save_table(pd.DataFrame(rows, columns=header))
    run.save_figure(found.plot())
    shape = (1000, 200) if run.quick else (10_000, 4200)
    dense, listed = (run.once(seconds_per_tree, *shape, is_sparse) for is_sparse in (False, True))
    row = {
        "Dense, ms a tree": f"{1e3 * dense:.1f}",
        "Sparse": f"{1e3 * listed:.1f}",
        "Ratio": f"{dense / listed:.0f}",
    }
    run.save_table(pd.DataFrame([row | {"In the paper": 50}]), "sparse")
