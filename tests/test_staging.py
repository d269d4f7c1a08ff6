"""Compiling in stages: what an edit costs, that no way of running changes a model, and the disk."""

import gc
import os
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxboost as jb
from jaxboost.boosting import backtracking
from jaxboost.boosting.loss import BoundLoss
from jaxboost.boosting.trust_region import SmoothTrustRegion
from jaxboost.native import disk_cache, executables, staging, xla
from jaxboost.objectives.safeguards import SAFEGUARDS
from jaxboost.training import compilation
from jaxboost.training.compilation import source, stages, whole
from jaxboost.training.compilation.options import cpu_options
from tests.support import (
    assert_same_trees,
    classification,
    python,
    recorded_compilations,
    regression,
    run_python,
    squared,
)

X, Y = regression()
HELD_OUT = {"eval_set": regression(seed=1), "metrics": "mae"}
LIBRARY = jb.objectives


def cauchy(pred, y):
    return jnp.log1p((pred - y) ** 2 / 3)


def forget_programs():
    stages.plans.clear()
    whole.loss_programs.clear()


def tangle(x, weights, outside):
    """Nested loops of every kind, with constants, swaps, unused results and skipped turns."""

    def inner(pair):
        return pair[1], outside(pair[0]) * 0.5 + 1

    def turn(total, weight):
        first, second = lax.while_loop(lambda pair: pair[0].sum() > 7, inner, (total, x))
        return first + weight * outside(jnp.ones(3)), second.max()

    total, maxima = lax.scan(turn, x * 9, weights)
    outside(total)
    return jax.jit(outside)(total), maxima, jnp.float32(2), x


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_computes_what_was_traced(seed):
    rng = np.random.default_rng(seed)
    arguments = [jnp.asarray(rng.uniform(0, 3, size), jnp.float32) for size in (3, 4)]

    def placeholder(x):
        return staging.outside_call("root", [jax.ShapeDtypeStruct(x.shape, x.dtype)], x)[0]

    plan, sources = staging.cut(jax.make_jaxpr(lambda *a: tangle(*a, placeholder))(*arguments))
    outside = {"root": lambda x: [jnp.sqrt(x)]}
    functions = [source.function for source in sources]
    programs = [jax.jit(source.function, donate_argnums=source.consumed) for source in sources]
    staged, _ = staging.run(plan, programs, outside, arguments)
    linked = jax.jit(lambda arguments: staging.link(plan, functions, outside, arguments))(arguments)
    for *results, expected in zip(staged, linked, tangle(*arguments, jnp.sqrt), strict=True):
        np.testing.assert_array_equal(*results)
        np.testing.assert_allclose(results[0], expected, rtol=1e-6)


def tight(pred, y):
    return ((pred - y) ** 2).sum() + 300 * len(y) * (pred[::2].mean() - pred[1::2].mean() - 1) ** 2


FITS = {
    "smooth": (LIBRARY.pseudo_huber(), Y, {"learning_rate": 1, **HELD_OUT}),
    "nonsmooth": (cauchy, Y, {}),
    "on a kink": (LIBRARY.quantile(0.8), np.maximum(Y - 1, 0), {}),
    "two outputs": (LIBRARY.normal(), Y, {}),
    "matrices": (LIBRARY.softmax(3), classification(n_classes=3)[1], {"curvature": "full"}),
    "coupled": (jb.Objective(tight, coupling="all"), Y, {}),
    "searched": (LIBRARY.absolute_error(), Y, {"update": "gradient", "line_search": "leaf"}),
    "dart": (cauchy, Y, {"booster": "dart", "num_parallel_tree": 2, "subsample": 0.7, **HELD_OUT}),
}


@pytest.mark.parametrize("name", FITS)
def test_stages_and_one_program_give_the_same_bits(name, monkeypatch):
    objective, y, params = FITS[name]
    models = []
    for way in ("stages", "whole"):
        monkeypatch.setenv("JAXBOOST_COMPILE", way)
        models.append(jb.train(objective, X, y, n_estimators=30, **params))
    assert_same_trees(*models)
    jax.tree.map(np.testing.assert_array_equal, *(model.history for model in models))


def test_stages_are_linked_once_they_have_cost_enough(monkeypatch):
    expected = jb.train(squared, X, Y, n_estimators=300)
    whole.programs.clear()
    compilation._spent_on_stages.clear()
    monkeypatch.setattr(compilation, "_SECONDS_PER_CALL", 1.0)
    links, link = [], staging.link
    monkeypatch.setattr(staging, "link", lambda *arguments: links.append(1) or link(*arguments))
    assert_same_trees(jb.train(squared, X, Y, n_estimators=300), expected)
    assert links == [1]


def test_a_new_loss_compiles_one_program():
    jb.train(LIBRARY.pseudo_huber(), X, Y, n_estimators=3)
    with recorded_compilations() as events:
        jb.train(lambda pred, y: jnp.cosh((pred - y) / 1.234), X, Y, n_estimators=3)
    assert sum("backend_compile" in event for event in events) == 1


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda c: lambda pred, y: (pred - y) ** 2 / c + 0.1 * pred,
        lambda c: lambda pred, y: (1 + (pred - y) ** 2) ** (0.6 + c / 20),
        lambda c: lambda pred, y: jnp.where(pred > y, c, 1) * (pred - y) ** 2,
        lambda c: lambda pred, y: (pred - jnp.clip(y, -c, c)) ** 2,
        lambda c: lambda pred, y: ((pred - y - jnp.array([0.5, c])) ** 2).sum(),
        lambda c: lambda pred, y: (pred - jnp.maximum(y, c - 3) - jnp.log(c)) ** 2,
    ],
)
def test_a_number_in_the_loss_compiles_nothing_and_takes_effect(make_loss):
    params = {"n_estimators": 3, "update": "newton"}
    first = jb.train(make_loss(2), X, Y, **params)
    with recorded_compilations() as events:
        second = jb.train(make_loss(3), X, Y, **params)
    assert not events and not np.array_equal(first.predict(X), second.predict(X))
    expected = jax.vmap(make_loss(3))(second.predict(X), Y).mean()
    assert second.history["train"]["loss"][-1] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.filterwarnings("ignore:the fit has stalled")
def test_a_patched_constant_gets_no_stale_stages(monkeypatch):
    def halvings():
        model = jb.train(LIBRARY.pseudo_huber(), X, Y, n_estimators=3, learning_rate=12)
        return model.history["update"]["halvings"].max()

    usual = halvings()
    with monkeypatch.context() as patch:
        patch.setattr(backtracking, "MAX_HALVINGS", 1)
        assert halvings() == 2 < usual
    assert halvings() == usual


COUNTED_FIT = """
    import sys
    import jaxboost as jb
    from jaxboost.training.compilation.options import cpu_options
    from jaxboost.trees.kernels import choose_kernels
    from tests.support import recorded_compilations, regression, squared
    cpu_options(1), choose_kernels()  # these try XLA out, more often on some versions
    X, y = regression()
    with recorded_compilations() as events:
        model = jb.train(squared, X, y, n_estimators=5)
    print(sum("backend_compile" in event for event in events), model.predict(X).sum().item().hex())
"""


def test_patches_of_every_kind_are_seen(monkeypatch):
    assert source.patches() == []
    monkeypatch.setattr(SmoothTrustRegion, "adapt", print)
    monkeypatch.setattr(BoundLoss, "is_separable", property(bool))
    monkeypatch.setitem(SAFEGUARDS, "clip", max)
    monkeypatch.setattr(backtracking.backtrack, "__code__", squared.__code__)
    assert len(source.patches()) >= 4


def test_processes_share_the_cache_and_survive_damage(tmp_path):
    def fit():
        n_compiled, total = run_python(COUNTED_FIT, JAXBOOST_CACHE_DIR=str(tmp_path))[0].split()
        return int(n_compiled), total

    racing = [python(COUNTED_FIT, JAXBOOST_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    totals = [process.communicate(timeout=300)[0].split()[1] for process in racing]
    n_warm, total = fit()
    for index, entry in enumerate(sorted(tmp_path.iterdir())):
        content = entry.read_bytes()
        entry.write_bytes([b"", content[:-9], content[:99] + b"?" + content[100:]][index % 3])
    n_damaged, after_damage = fit()
    assert n_warm <= 2 < n_damaged - 8
    assert {*totals, total, after_damage} == {total}


@pytest.mark.parametrize("folder", ["", "file/below"])
def test_no_cache_costs_only_time(folder, tmp_path, monkeypatch):
    expected = jb.train(squared, X, Y, n_estimators=2, update="gradient")
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", folder)
    forget_programs()
    assert_same_trees(jb.train(squared, X, Y, n_estimators=2, update="gradient"), expected)
    assert os.listdir(tmp_path) == ["file"]


def test_the_cache_is_bounded_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 5000)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_PRUNING", 1)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for index in range(20):
        disk_cache.write(f"key{index}", bytes(900))
        os.utime(tmp_path / f"key{index}.jaxboost", (index, index))
        assert disk_cache.read("key0") == bytes(900)
    assert len(list(tmp_path.iterdir())) == 6 and (tmp_path / "notes.txt").exists()
    assert disk_cache.read("key1") is None and disk_cache.read("key19") is not None


def test_an_entry_that_others_could_write_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") == b"code"
    (tmp_path / "key.jaxboost").chmod(0o666)
    assert disk_cache.read("key") is None


def test_a_reader_never_sees_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    payloads = [bytes([index]) * 200_000 for index in range(40)]
    disk_cache.write("key", payloads[0])
    writer = threading.Thread(target=lambda: [disk_cache.write("key", each) for each in payloads])
    writer.start()
    while writer.is_alive():
        assert disk_cache.read("key") in payloads
    assert disk_cache.read("key") == payloads[-1]


def test_an_unknown_way_is_refused(monkeypatch):
    monkeypatch.setenv("JAXBOOST_COMPILE", "staged")
    with pytest.raises(ValueError, match="JAXBOOST_COMPILE must be one of"):
        jb.train(squared, X, Y, n_estimators=1)


def test_programs_that_differ_only_in_the_argument_used_are_told_apart():
    scalars = [jax.ShapeDtypeStruct((), np.float32)] * 2
    for index in range(2):
        lowered = executables.lower(lambda *pair, index=index: [pair[index] + 1], scalars)
        assert (
            executables.compile_lowered(lowered, ()).function(*np.float32([0, 1]))[0] == index + 1
        )


def test_the_options_that_matter_are_known_to_this_xla():
    for size in (1, 1 << 30):
        assert {"xla_cpu_prefer_vector_width", "xla_disable_hlo_passes"} <= set(
            dict(cpu_options(size))
        )
    assert "xla_cpu_scheduler_type" in dict(cpu_options(1 << 30))
    assert ("xla_cpu_use_fusion_emitters" in dict(cpu_options(1))) == xla.HAS_WRONG_FUSION
    assert ("xla_cpu_experimental_ynn_fusion_type" in dict(cpu_options(1))) == xla.HAS_WRONG_FUSION


def test_programs_from_jaxs_own_cache_do_not_spoil_ours(tmp_path):
    code = """
        import os, sys, jax, numpy as np
        from jaxboost.native import executables
        for folder in ("first", "second", "second"):
            os.environ["JAXBOOST_CACHE_DIR"] = os.path.join(sys.argv[1], folder)
            jax.clear_caches()
            lowered = executables.lower(lambda x: [2 * x + 1], [jax.ShapeDtypeStruct((), "f4")])
            print(executables.compile_lowered(lowered, ()).function(np.float32(3))[0])
    """
    theirs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python(code, tmp_path, **theirs)[0].split() == ["7.0"] * 3
    assert [len(os.listdir(tmp_path / folder)) for folder in ("first", "second")] == [1, 0]


def test_a_digest_is_the_same_in_every_process():
    code = """
        import jax, jax.numpy as jnp, numpy as np
        from jaxboost.objectives.tracing import Traced
        key, matrix = jax.random.key(0), jnp.eye(2) + 1
        for function in (
            lambda x: x * jax.random.normal(jax.random.key(1)),
            lambda x: x * jax.random.gamma(jax.random.fold_in(key, 2), 2.0),
            lambda x: jax.random.bernoulli(jax.random.key(3, impl="rbg"), x),
            lambda x: jnp.linalg.solve(matrix * x, jnp.ones(2)).sum(),
            lambda x: jax.checkpoint(jax.nn.relu)(jnp.sort(x * matrix)).max(),
            lambda x: jnp.zeros(3).at[1].add(x).cumsum()[2],
        ):
            print(Traced(function, np.float32(1)).digest)
    """
    first, second = (run_python(code)[0].split() for _ in range(2))
    assert first == second and len(set(first)) == 6


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_program_that_leaves_memory_gives_back_its_pages(monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")

    def n_mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("\n")

    counts = []
    for _ in range(3):
        forget_programs()
        emptied = n_mappings()
        jb.train(squared, X, Y, n_estimators=2, update="gradient")
        counts.append((emptied, n_mappings()))
    (_, _), (first_empty, full), (last_empty, _) = counts
    assert last_empty - first_empty < 0.1 * (full - first_empty)
