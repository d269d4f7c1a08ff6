"""What is done with a fitted model."""

import importlib
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import libraries
from benchmarks.cases import Case, load
from benchmarks.measure import Figures, warm_seconds

CASES = (
    Case("5000x20"),
    Case("100000x28"),
    Case("adult, pandas"),
    Case("200000x5000, one-hot"),
    Case("letter"),
)


def serve(case: Case, library: str) -> Figures:
    data, is_ours = load(case), library == "jaxboost"
    X = data.X if is_ours else libraries.typed(data.X)
    predict = getattr(libraries, library)(case, data._replace(X=X))
    model, one, some = predict.__self__, X[:1], X[:500]
    module = importlib.import_module(library)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.ubj")
        (model.save if is_ours else model.save_model)(path)

        def explain() -> np.ndarray:
            if is_ours:
                return model.contributions(some)
            return model.predict(module.DMatrix(some, enable_categorical=True), pred_contribs=True)

        jobs = {
            "One row": lambda: predict(one),
            "Contributions of 500 rows": explain,
            "Load": lambda: module.load(path) if is_ours else module.Booster(model_file=path),
        }
        return {name: (job(), warm_seconds(job, 0.3))[1] for name, job in jobs.items()}
