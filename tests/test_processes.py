"""Threads, processes, cores and signals."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import jaxboost as jb
from tests.support import (
    assert_same_trees,
    classification,
    log_loss,
    python,
    regression,
    run_python,
    squared,
)

FIT_ON_CORES = """
    import os, sys
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    import jaxboost as jb
    from tests.support import classification, log_loss, regression
    data = classification(150_003, missing=0.05)
    jb.train(log_loss, *data, n_estimators=30, subsample=0.9).save(sys.argv[2] + "smooth")
    data = regression(100_003)
    jb.train(jb.objectives.cauchy(), *data, n_estimators=10).save(sys.argv[2] + "rough")
    data = classification(100_003, n_classes=3)
    jb.train(jb.objectives.softmax(3), *data, n_estimators=5).save(sys.argv[2] + "softmax")
"""


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores to choose from",
)
def test_one_core_or_two_and_a_cold_or_warm_cache(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert "compiling" in run_python(FIT_ON_CORES, 1, tmp_path / "one", **cache)[1]
    assert "compiling" not in run_python(FIT_ON_CORES, 2, tmp_path / "two", **cache)[1]
    for kind in ("smooth", "rough", "softmax"):
        one, two = jb.load(tmp_path / f"one{kind}"), jb.load(tmp_path / f"two{kind}")
        assert_same_trees(one, two)
        np.testing.assert_array_equal(one.history["train"]["loss"], two.history["train"]["loss"])


def test_four_threads_at_once():
    data = jb.Dataset(*classification(60_000))

    def fit(seed):
        return jb.train(log_loss, data, n_estimators=40, subsample=0.8, random_state=seed)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit, range(8)))
    for seed, model in enumerate(together):
        assert_same_trees(model, fit(seed))


def test_joblib_workers():
    X, y = regression(30_000)
    fits = [
        joblib.delayed(jb.train)(
            squared, X, y, inverse_link=lambda margin: -margin, subsample=0.5, random_state=seed
        )
        for seed in range(2)
    ]
    for (function, arguments, options), model in zip(
        fits, joblib.Parallel(n_jobs=2)(fits), strict=True
    ):
        np.testing.assert_array_equal(model.predict(X), function(*arguments, **options).predict(X))


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_keeps_the_rounds_done(tmp_path):
    code = """
        import signal, sys, jaxboost as jb
        from tests.support import regression, squared
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jb.train(squared, *regression(30_000), n_estimators=1)
        jb.train(squared, *regression(30_000), n_estimators=10**9, verbose=True).save(sys.argv[1])
    """
    with python(code, tmp_path / "model") as process:
        try:
            shown = ""
            while "train loss" not in shown and process.poll() is None:
                shown += process.stderr.read(1)
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    model = jb.load(tmp_path / "model")
    assert (
        model.stop_reason == "interrupted"
        and len(model.history["train"]["loss"]) == model.n_rounds > 0
    )
    assert_same_trees(model, jb.train(squared, *regression(30_000), n_estimators=model.n_rounds))


def test_importing_changes_no_jax_setting():
    code = """
        import jax
        before = dict(jax.config.values)
        import jaxboost
        print(all(jax.config.values[name] == value for name, value in before.items()))
    """
    assert run_python(code)[0].strip() == "True"
