"""Threads, processes, cores and signals."""

import ast
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.native import compiler, host, thread_pool
from jaxboost.training.compilation.options import cpu_options
from tests.support import (
    ROOT,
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
def test_ctrl_c_ends_a_loop_of_fits_and_keeps_the_rounds_done(tmp_path):
    code = """
        import signal, sys, jaxboost as jb
        from tests.support import regression, squared
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jb.train(squared, *regression(30_000), n_estimators=1)
        options = {"n_estimators": 10**9, "verbose": True, "checkpoint": sys.argv[2]}
        for _ in range(2):
            try:
                jb.train(squared, *regression(30_000), **options)
            except KeyboardInterrupt as interrupt:
                interrupt.model.save(sys.argv[1])
                raise
    """
    with python(code, tmp_path / "model", tmp_path / "checkpoint") as process:
        try:
            shown = ""
            while "train loss" not in shown and process.poll() is None:
                shown += process.stderr.read(1)
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert "rounds that are done" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT  # which ends a shell's loop too
    model = jb.load(tmp_path / "model")
    assert model.stop_reason == "interrupted"
    assert len(model.history["train"]["loss"]) == model.n_rounds > 0
    assert_same_trees(model, jb.load(tmp_path / "checkpoint"))
    assert_same_trees(model, jb.train(squared, *regression(30_000), n_estimators=model.n_rounds))


@pytest.fixture
def default_handler():
    """A test runner may have been started with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    after = signal.signal(signal.SIGINT, before)
    assert after is signal.default_int_handler


@pytest.mark.parametrize(("n_presses", "n_done", "n_saved"), [(1, 5, 5), (2, 4, 0)])
def test_ctrl_c_inside_a_chunk(n_presses, n_done, n_saved, tmp_path, default_handler):
    """One waits for the chunk. Two do not, and a state that is half taken in is not saved."""
    X, y = regression()
    rounds_seen = []

    def press(pred, y):
        for _ in range(n_presses if len(rounds_seen) == 4 else 0):
            signal.raise_signal(signal.SIGINT)
        return 0

    options = {"n_estimators": 9, "subsample": 0.5, "metrics": press}
    with pytest.raises(KeyboardInterrupt) as caught:
        jb.train(
            squared, X, y, callbacks=rounds_seen.append, checkpoint=tmp_path / "fit", **options
        )
    assert caught.value.model.n_rounds == n_done
    assert jb.load(tmp_path / "fit").n_rounds == n_saved
    rounds_seen.clear()
    resumed = jb.train(squared, X, y, checkpoint=tmp_path / "fit", **options)
    assert resumed.stop_reason == "completed"
    assert_same_trees(resumed, jb.train(squared, X, y, **options))


def test_ctrl_c_before_the_fit_begins():
    def loss(pred, y):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        jb.train(loss, *regression())
    assert caught.value.model is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_worker_works_or_is_told_what_to_do():
    code = """
        import multiprocessing, numpy as np, jaxboost as jb
        from tests.support import regression, squared
        X, y = regression()

        def attempt(index):
            try:
                return jobs[index]()
            except RuntimeError as error:
                return str(error)

        def in_forked_worker(index):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(attempt, [index]).get(200)

        jobs = [lambda: jb.derivatives(squared, [3.0], [1.0])[0]]
        assert in_forked_worker(0) == 2  # JAX has not started yet
        named = jb.train(squared, X, y, inverse_link=jb.objectives.poisson().inverse_link)
        users = jb.train(squared, X, y, inverse_link=lambda margin: -margin)
        jobs = [
            lambda: named.predict(X),
            lambda: users.predict(X, output_margin=True),
            lambda: named.contributions(X),
            lambda: users.predict(X),
            lambda: jb.train(squared, X, y),
            lambda: jb.sweep(squared, X, y, grid={"gamma": [0]}),
            lambda: jb.derivatives(squared, y, y),
            named.as_jax,
        ]
        for index in range(3):
            np.testing.assert_allclose(in_forked_worker(index), jobs[index](), rtol=1e-6)
        for index in range(3, len(jobs)):
            assert "spawn" in in_forked_worker(index)
    """
    run_python(code)


def test_importing_where_no_folder_is_writable(tmp_path):
    """A file in the place of each folder stops even root, as permissions would not."""
    package, blocked = tmp_path / "jaxboost", tmp_path / "blocked"
    shutil.copytree(ROOT / "jaxboost", package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [
        blocked,
        *(file.with_name("__pycache__") for file in package.rglob("__init__.py")),
    ]:
        path.touch()
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import jaxboost as jb
        print(jb.__file__, jb.Dataset([[1.0], [2.0], [3.0]], [0, 1, 2]).bins.n_features == 1)
    """
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    out, err = run_python(code, tmp_path, **folders)
    assert out.split() == [str(package / "__init__.py"), "True"] and "NUMBA_CACHE_DIR" in err


def imported_files(file):
    """The package's own files that a file imports."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxboost"):
            path = ROOT.joinpath(*node.module.split("."))
            options = [path, path / "__init__", *(path / alias.name for alias in node.names)]
            files = (option.with_suffix(".py") for option in options)
            yield from (found.resolve() for found in files if found.exists())


def test_the_kernels_cache_key_covers_all_that_they_can_call():
    imports = {file.resolve(): set(imported_files(file)) for file in ROOT.glob("jaxboost/**/*.py")}
    compilers = {
        (ROOT / "jaxboost/native" / name).resolve()
        for name in ("compiler.py", "dispatch.py", "ffi.py")
    }
    reached = {file for file in imports if imports[file] & compilers or "numba" in file.read_text()}
    while more := set().union(*(imports[file] for file in reached)) - reached:
        reached |= more
    assert (ROOT / "jaxboost/data/bundling.py").resolve() in reached
    assert reached <= {file.resolve() for file in compiler.kernel_sources()}


def test_limits_on_threads(monkeypatch):
    monkeypatch.setattr(host, "available_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "4,2")
    for n_jobs, expected in ((None, 4), (0, 4), (-1, 4), (-2, 3), (-9, 1), (2, 2), (6, 6), (99, 8)):
        with jb.limit_threads(n_jobs), jb.limit_threads(None):
            assert host.core_count() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    assert host.core_count() == 8
    monkeypatch.undo()
    with jb.limit_threads(None):  # leaves the real count on the board
        pass


@pytest.mark.skipif(thread_pool.thread_count() < 2, reason="needs two cores")
def test_n_jobs_reaches_the_kernels_and_xla():
    def allowed(n_jobs):
        seen = []

        def look(progress):
            passes = dict(cpu_options(10**6)).get("xla_disable_hlo_passes", "")
            seen.append((thread_pool.job_slot[thread_pool.THREAD_LIMIT], "parallel" not in passes))

        jb.train(squared, *regression(), n_estimators=1, callbacks=look, n_jobs=n_jobs)
        return seen[0]

    assert allowed(1) == (1, False)
    assert allowed(host.available_cores()) == (thread_pool.thread_count(), True)


@pytest.mark.skipif(thread_pool.thread_count() < 2, reason="needs two cores")
def test_a_limit_of_one_keeps_the_other_threads_idle(monkeypatch):
    X, y = classification(150_003, missing=0.05)

    def busy_cores(**options):
        jb.train(log_loss, X, y, n_estimators=1, **options)  # compiles
        began, used = time.perf_counter(), time.process_time()
        model = jb.train(log_loss, X, y, n_estimators=60, **options)
        return model, (time.process_time() - used) / (time.perf_counter() - began)

    limited, by_parameter = busy_cores(n_jobs=1)
    assert_same_trees(limited, busy_cores(n_jobs=2)[0])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # XLA hands the work from one thread to another each round, and the first spins for a moment.
    assert max(by_parameter, busy_cores()[1]) < 1.3


def test_importing_changes_no_jax_setting():
    code = """
        import jax
        before = dict(jax.config.values)
        import jaxboost
        print(all(jax.config.values[name] == value for name, value in before.items()))
    """
    assert run_python(code)[0].strip() == "True"
