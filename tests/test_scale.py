"""Many devices, many processes, batches and checkpoints."""

import signal
import socket
import time

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxboost as jb
from jaxboost.data import on_device, sketch
from tests.support import assert_same_trees, python, regression, run_python, squared, table

NEWTON = {"update": "newton", "n_estimators": 10, "learning_rate": 0.5}


def test_four_devices():
    code = """
        import jax, jax.numpy as jnp, numpy as np, pytest, jaxboost as jb
        from jaxboost import functional as F
        from tests.support import *

        mesh = jax.make_mesh((2, 2), ("hosts", "cards"))
        X, y = regression(1501, missing=0.1)
        common = {"n_estimators": 6, "max_depth": 4, "subsample": 0.7, "colsample_bynode": 0.8}
        damped = {"update": "hybrid", "safeguard": "damp", "momentum": 0.5, "line_search": "tree"}
        weighted = {"eval_set": (X[:50], y[:50]), "sample_weight": np.arange(1501) % 3}
        for params in (weighted, damped):
            staged = jb.train(jb.objectives.cauchy(0.3), X, y, **common, **params)
            with jax.default_device(jax.devices()[0]):  # which compiles it uncut, as a mesh does
                one = jb.train(jb.objectives.cauchy(0.3), X, y, **common, **params)
            np.testing.assert_allclose(staged.predict(X), one.predict(X), atol=1e-5)
            four = jb.train(jb.objectives.cauchy(0.3), X, y, mesh=mesh, **common, **params)
            assert_same_trees(one, four)
            jax.tree.map(np.testing.assert_array_equal, one.history, four.history)
        with pytest.raises(ValueError, match="couples rows"):
            jb.train(jb.objectives.cox(), X, y, mesh=mesh)

        grid = {"grid": {"gamma": [0, 1, 2]}, "cv": 2, "update": "newton", "n_estimators": 5}
        spread = jb.sweep(squared, X, y, devices=jax.devices()[2:], **grid)
        assert spread.table["score"].equals(jb.sweep(squared, X, y, **grid).table["score"])

        task, each = F.prepare(squared, X, y, update="newton", n_estimators=3), jax.P("fits")
        fit = jax.shard_map(
            lambda rate: F.fit(task.replace(learning_rate=rate[0])).losses[None],
            mesh=jax.sharding.Mesh(jax.devices(), "fits"),
            in_specs=each, out_specs=each, check_vma=False,
        )
        losses = np.asarray(jax.jit(fit)(jnp.array([0.1, 0.2, 0.3, 0.4])))
        alone = jb.train(squared, X, y, update="newton", n_estimators=3, learning_rate=0.3)
        np.testing.assert_allclose(losses[2], alone.history["train"]["loss"], rtol=1e-5)
    """
    run_python(code, JAX_NUM_CPU_DEVICES="4")


def test_two_processes_with_unequal_rows(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = """
        import sys, jax, pytest
        address, own, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
        jax.distributed.initialize(address, 2, own, coordinator_bind_address=address)
        import jaxboost as jb
        from tests.support import squared, table

        (frame, y), rows = table(2000, n_shops=90), [slice(130), slice(130, None)][own]
        X, y = frame[rows].iloc[:, :: 1 - 2 * own], y[rows]
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        with pytest.raises(ValueError, match="in process 1: y is nan"):
            jb.train(squared, X, y * [1, float("nan")][own], mesh=mesh)
        params = {"n_estimators": 20, "subsample": 0.7, "eval_set": (X[:60], y[:60])}
        params |= {"metrics": "mae", "checkpoint": f"{folder}/saved"}
        jb.train(squared, X, y, mesh=mesh, **params).save(f"{folder}/{own}")
    """
    processes = [python(code, address, own, tmp_path) for own in range(2)]
    try:
        errors = [process.communicate(timeout=200)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], errors
    (frame, y), held = table(2000, n_shops=90), np.r_[:60, 130:190]
    watched = {"eval_set": (frame.iloc[held], y[held]), "metrics": "mae"}
    expected = jb.train(squared, frame, y, n_estimators=20, subsample=0.7, **watched)
    for name in ("0", "1", "saved"):
        found = jb.load(tmp_path / name)
        assert_same_trees(found, expected)
        np.testing.assert_array_equal(found.predict(frame), expected.predict(frame))
        assert found.history["validation"]["mae"][-1] == expected.history["validation"]["mae"][-1]


def test_batches_equal_the_whole_table(tmp_path):
    frame, y = table()
    frame.loc[:99, ["shop", "day"]] = None
    weight = np.arange(1000) % 3 * (np.arange(1000) // 100 != 4)

    def batches():
        for start in (0, 100, 1000, *range(200, 1000, 100)):
            rows = slice(start, start + 100)
            X = (
                frame[rows].assign(shop=np.nan, day=np.nan)
                if start == 0
                else frame[rows].iloc[:, ::-1]
            )
            yield {"X": X, "y": y[rows], "sample_weight": weight[rows]}

    data = jb.Dataset.from_batches(batches(), folder=tmp_path)
    found, expected = (
        jb.train(squared, data, **NEWTON),
        jb.train(squared, frame, y, sample_weight=weight, **NEWTON),
    )
    assert_same_trees(found, expected)
    np.testing.assert_array_equal(found.predict(frame), expected.predict(frame))
    assert list(tmp_path.iterdir()) == [] and isinstance(data.X.base, np.memmap)
    assert np.asarray(data.bins.by_row.dense).ctypes.data % 4096 == 0  # the mapping, and no copy
    for error, match, second in [
        (TypeError, "'price' is not of one kind", (frame.assign(price="high"), y)),
        (ValueError, "in batch 1: y has shape", (frame, y[1:])),
        (ValueError, "only some parts", {"X": frame, "y": y, "sample_weight": weight}),
    ]:
        with pytest.raises(error, match=match):
            jb.Dataset.from_batches([(frame, y), second])


@given(seed=st.integers(0, 2**32 - 1), is_sorted=st.booleans())
@settings(max_examples=8)
def test_sketched_cuts_are_nearly_the_exact_quantiles(seed, is_sorted):
    rng = np.random.default_rng(seed)
    values, weight = rng.standard_cauchy(40_000), rng.exponential(size=40_000)
    values = np.sort(values) if is_sorted else values
    parts = zip(*(np.split(own, 80) for own in (values[:, None], values, weight)), strict=True)
    batches = ({"X": X, "y": y, "sample_weight": own} for X, y, own in parts)
    found = jb.Dataset.from_batches(batches, max_bin=20).cuts
    assert sketch.VALUES_PER_BIN * 20 < 1000 and not found.is_ambiguous_in_float32.any()
    for cuts in (found, on_device.cuts_on_device(jnp.asarray(values[:, None]), weight, 20)):
        below = [weight[values < cut].sum() / weight.sum() for cut in cuts.values[: cuts.counts[0]]]
        np.testing.assert_allclose(below, np.arange(1, 20) / 20, atol=0.006)


FIT = """
    import sys, jaxboost as jb
    from tests.support import regression

    def fit(**more):
        watched = {"eval_set": regression(seed=1), "early_stopping_rounds": 400}
        params = {"n_estimators": 600, "learning_rate": 0.01, "subsample": 0.6, "momentum": 0.5}
        return jb.train(jb.objectives.student_t(), *regression(), **watched, **params, **more)
"""


def test_a_fit_that_is_killed_resumes(tmp_path):
    path, scope = tmp_path / "checkpoint", {}
    slowly = "checkpoint=sys.argv[1], checkpoint_seconds=0, callbacks=lambda at: print(flush=True)"
    with python(f"{FIT}\n    fit({slowly})", path) as process:
        exec(FIT.replace("\n    ", "\n"), scope)
        for _ in range(3):
            process.stdout.readline()
        time.sleep(np.random.default_rng(0).uniform(0, 0.2))
        process.send_signal(signal.SIGKILL)
    expected, rounds = scope["fit"](), []
    assert 0 < (n_saved := jb.load(path).n_rounds) < expected.n_rounds < 600
    found = scope["fit"](checkpoint=path, callbacks=lambda at: rounds.append(at.round))
    assert rounds == list(range(n_saved, expected.n_rounds))
    for model in (found, scope["fit"](checkpoint=path)):
        assert_same_trees(model, expected)
        assert (model.best_iteration, model.stop_reason) == (
            expected.best_iteration,
            "early_stopping",
        )
        np.testing.assert_array_equal(
            model.history["train"]["loss"], expected.history["train"]["loss"]
        )
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="no checkpoint of this fit"):
        scope["fit"](checkpoint=path, gamma=1)
    assert path.read_bytes() == saved
    with pytest.raises(FileNotFoundError, match="no folder"):
        jb.train(squared, *regression(), checkpoint=tmp_path / "absent" / "file", **NEWTON)
