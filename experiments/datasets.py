"""Real data, from the folder that `JAXBOOST_DATA` names, or else from its public home."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from experiments.downloads import download


def available() -> bool:
    return bool(os.environ.get("JAXBOOST_DATA"))


def path(name: str) -> Path:
    if not available():
        raise FileNotFoundError(f"set JAXBOOST_DATA to a folder that holds {name}")
    return Path(os.environ["JAXBOOST_DATA"]) / name


def frame(name: str) -> pd.DataFrame:
    return pd.read_csv(path(f"{name}.csv.gz")) if available() else download(name)


def as_codes(column: pd.Series) -> np.ndarray:
    """Numbers as they are, and strings as their rank in alphabetical order."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64)
    codes = pd.factorize(column, sort=True)[0]
    return np.where(codes < 0, np.nan, codes)


def features(table: pd.DataFrame, *others: str) -> np.ndarray:
    names = [
        name for name in table if name not in (*others, "split") and not name.startswith("test_")
    ]
    return np.column_stack([as_codes(table[name]) for name in names]).astype(np.float32)


def labelled(name: str) -> tuple[np.ndarray, np.ndarray]:
    table = frame(name)
    return features(table, "target"), as_codes(table["target"])


def classes(name: str) -> tuple[np.ndarray, np.ndarray]:
    X, y = labelled(name)
    return X, np.unique(y, return_inverse=True)[1]


def fremtpl2() -> tuple[np.ndarray, pd.DataFrame]:
    """The nine features, and the table with ClaimNb, ClaimAmount and Exposure."""
    table = frame("fremtpl2")
    return features(table, "IDpol", "ClaimNb", "ClaimAmount", "Exposure"), table


def ranking() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Features, relevance and query ids of the training and test files together."""
    parts = [
        load_svmlight_file(
            str(path(f"rank.{part}.libsvm.gz")), n_features=300, query_id=True, zero_based=False
        )
        for part in ("train", "test")
    ]
    X = np.vstack([part[0].toarray() for part in parts]).astype(np.float32)
    queries = np.concatenate([parts[0][2], parts[1][2] + parts[0][2].max() + 1])
    return X, np.concatenate([part[1] for part in parts]), queries
