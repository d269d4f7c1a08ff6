"""The data that is timed."""

from typing import NamedTuple

import numpy as np

_TEST_ROWS = 50_000


class Case(NamedTuple):
    name: str  # "ROWSxFEATURES", or a real set
    depth: int = 6
    rounds: int = 100
    repeats: int = 1  # timed fits in each process

    @property
    def is_real(self) -> bool:
        return not self.name[0].isdigit()


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    @property
    def n_classes(self) -> int:
        return int(self.y.max()) + 1


def synthetic(n_rows: int, n_features: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Normal features, eleven of which matter, and logistic noise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features), np.float32)
    logit = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + 0.4 * X[:, 3:10].sum(1) + abs(X[:, 10]) - 0.8
    return X, (logit + rng.logistic(size=n_rows) > 0).astype(np.float32)


def load(case: Case) -> Split:
    if not case.is_real:
        n_rows, n_features = map(int, case.name.split("x"))
        return Split(*synthetic(n_rows, n_features, 0), *synthetic(_TEST_ROWS, n_features, 1))
    from experiments import datasets

    if case.name == "fremtpl2":
        X, table = datasets.fremtpl2()
        y = (table["ClaimNb"] > 0).to_numpy(np.float32)
    else:
        X, y = datasets.classes(case.name)
    is_test = np.random.default_rng(0).random(len(y)) < 0.2
    return Split(X[~is_test], y[~is_test], X[is_test], y[is_test])
