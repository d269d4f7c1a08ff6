"""Training on a table that is larger than the memory that the process may allocate."""

import resource
from collections.abc import Iterator

import numpy as np

from benchmarks import cases, libraries
from benchmarks.cases import Case
from benchmarks.measure import Figures, timed

_BATCH_ROWS = 50_000


def _batches(n_rows: int, n_features: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return (cases.synthetic(_BATCH_ROWS, n_features, 2 + at) for at in range(n_rows // _BATCH_ROWS))


def fit(case: Case, is_capped: bool) -> Figures:
    """The cap, a quarter of the table, counts all but files that are mapped. Linux only."""
    n_rows, n_features = map(int, case.name.split("x"))
    size = 4 * n_rows * n_features
    if is_capped:
        resource.setrlimit(resource.RLIMIT_DATA, (size // 4, size // 4))
    import jaxboost as jb

    def read() -> jb.Dataset:
        if is_capped:
            return jb.Dataset.from_batches(_batches(n_rows, n_features))
        return jb.Dataset(*map(np.concatenate, zip(*_batches(n_rows, n_features), strict=True)))

    reading, data = timed(lambda: read().with_max_bin(256))
    seconds, model = timed(lambda: jb.train("binary:logistic", data, n_estimators=case.rounds))
    X, y = cases.synthetic(_BATCH_ROWS, n_features, 1)
    return {
        "size": size,
        "read": reading,
        "fit": seconds,
        "loss": libraries.log_loss(model.predict(X), y),
    }
