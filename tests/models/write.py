"""Write a model of each kind of table, with its predictions and explanations.

When a format is released, run `python -m tests.models.write` and keep the folder that it makes.
`test_model.py` checks that every later version reads those files alike.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import jaxboost as jb
from jaxboost.model.storage import FORMAT_VERSION
from tests.support import classification, sparse_table, table

N_ROWS = 200


def frame(seed):
    """Every kind of column. Tables of other seeds than 0 have missing values in new places."""
    X, y = table(N_ROWS, seed)
    level = np.random.default_rng(seed).integers(0, 4, (5, N_ROWS))
    X = X.assign(
        size=X["size"].cat.as_ordered(),
        zoned=(X["day"] + pd.to_timedelta(level[0], "h")).dt.tz_localize("Asia/Tokyo"),
        narrow=np.float32(level[1] / 10),
        mixed=pd.Categorical.from_codes(level[2], [1, 2.0, "a", b"b"]),
        band=pd.cut(level[3], [-1, 0, 1, 2, 3]),
        code=level[4] / 10,
    )
    if seed:
        X.loc[::5, ["day", "narrow", "size"]] = None
        X["zoned"] = X["zoned"].dt.tz_convert(None)
    return X, y + 2 * (level % 2).sum(axis=0)


def matrix(seed):
    X, y = sparse_table(N_ROWS, seed)
    return sparse.csr_array(X), y


def marked(seed):
    X, y = classification(N_ROWS, seed, n_classes=3, missing=0.1)
    return np.nan_to_num(X, nan=-999), y


KINDS = {
    "frame": (frame, "reg:squarederror", {"categorical": ["code"], "max_depth": 5}),
    "sparse": (matrix, "reg:absoluteerror", {"max_depth": 3}),
    "classes": (marked, "multi:softprob", {"missing": -999, "max_depth": 2}),
}


def results(model, make):
    """What must not change."""
    X, _ = make(1)
    return {"predictions": model.predict(X), "contributions": model.contributions(X[:5])}


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, (make, objective, params) in KINDS.items():
        model = jb.train(objective, *make(0), n_estimators=4, learning_rate=0.5, **params)
        model.save(folder / f"{name}.npz")
        np.savez_compressed(folder / f"{name}_results.npz", **results(model, make))
        if name == "frame":
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
