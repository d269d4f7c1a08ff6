"""Test the kernels on whichever device JAX finds, and time them. It needs only pytest.

On a CPU it runs the GPU formulation on a small table, which checks the command and no more.
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, load
from benchmarks.measure import Figures, in_own_process
from experiments.tables import print_header, print_row

DEPTH, MEMBERS = 8, 64


def _best(job: Callable[[], Any], repeats: int = 3) -> float:
    import jax

    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        jax.block_until_ready(job())
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def _per_tree(fit: Callable[[int], Any], rounds: int) -> float:
    """The cost of one more round, which leaves out binning and other work done once."""
    return (_best(lambda: fit(2 + rounds), 1) - _best(lambda: fit(2), 1)) / rounds


def ours(case: Case) -> Figures:
    import jax
    import jax.numpy as jnp

    import jaxboost as jb

    X, y, *_ = load(case)
    data = jb.Dataset(jnp.asarray(X), y)
    bins, pairs = data.bins.columns.dense, jnp.ones((data.n_padded, 2))
    nodes = jax.random.randint(jax.random.key(0), (data.n_padded,), 0, 2 ** (DEPTH - 1))

    @jax.jit
    def level(bins: Any, pairs: Any, nodes: Any, depth: int) -> Any:
        own = 256 * (nodes % (1 << depth))
        return jax.vmap(lambda column: jax.ops.segment_sum(pairs, own + column, 128 << DEPTH))(bins)

    def fit(rounds: int) -> Any:
        return jb.train("binary:logistic", data, n_estimators=rounds, max_depth=DEPTH).n_rounds

    read = jax.jit(lambda bins, pairs: (bins.max(), pairs.max()))
    return {
        "jaxboost": _per_tree(fit, case.rounds),
        "`segment_sum`, histograms alone": sum(
            _best(functools.partial(level, bins, pairs, nodes, depth), 1) for depth in range(DEPTH)
        ),
        "Reading bins, g and h once a level": DEPTH * _best(lambda: read(bins, pairs)),
    }


def xgboost(case: Case) -> Figures:
    import xgboost as xgb

    X, y, *_ = load(case)
    data = xgb.QuantileDMatrix(X, y)
    params = {"objective": "binary:logistic", "eta": 0.1, "max_depth": DEPTH, "device": "cuda"}
    return {
        "XGBoost, GPU `hist`": _per_tree(
            lambda n: xgb.train(params, data, n).num_boosted_rounds(), case.rounds
        )
    }


def members(case: Case) -> Figures:
    """Through the study's runner, since the table that `sweep` returns needs pandas."""
    from jaxboost.studies.running import run_members
    from jaxboost.studies.study import Study

    X, y, *_ = load(case)
    grid = [{"learning_rate": rate} for rate in np.geomspace(0.01, 0.5, MEMBERS)]
    cv, fixed = (
        [np.split(np.arange(len(y)), [-500])],
        {"n_estimators": case.rounds, "early_stopping_rounds": None},
    )

    def run(batch_size: int) -> int:
        return len(
            run_members(
                Study("binary:logistic", X, y, grid, cv, None, fixed | {"batch_size": batch_size})
            )
        )

    return {"together": _best(lambda: run(MEMBERS), 1), "in turn": _best(lambda: run(1), 1)}


def describe(_: Case) -> dict[str, Any]:
    import jax

    has_peer = (
        importlib.util.find_spec("xgboost")
        and importlib.import_module("xgboost").build_info()["USE_CUDA"]
    )
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "name": f"{device.device_kind}, JAX {jax.__version__}",
        "has_peer": has_peer,
    }


def main(runs_tests: bool) -> None:
    # The device is left to the children, each of which has it to itself.
    device: Any = in_own_process(describe, Case(""))
    is_cpu, root = device["platform"] == "cpu", Path(__file__).parent.parent
    tests = [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/test_devices.py"]
    if runs_tests:
        subprocess.run(tests, cwd=root, check=True)
    case = Case("20000x28", rounds=4) if is_cpu else Case("10000000x28", rounds=20)
    env = {"JAXBOOST_KERNELS": os.environ.get("JAXBOOST_KERNELS", "gpu" if is_cpu else "auto")}
    found = in_own_process(ours, case, env=env)
    if device["has_peer"] and device["platform"] == "gpu":
        found |= in_own_process(xgboost, case)
    print_header(f"A depth-{DEPTH} tree on {case.name}; {device['name']}", "ms")
    for name, seconds in found.items():
        print_row(name, 1e3 * seconds)
    case = Case("1000x28", rounds=2) if is_cpu else Case("100000x28", rounds=50)
    found = in_own_process(members, case, env=env)
    print_header(f"{MEMBERS} fits of {case.rounds} rounds on {case.name}", "s")
    for name, seconds in found.items():
        print_row(name, seconds)
    print_row("Speed-up", f"{found['in turn'] / found['together']:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    main(not parser.parse_args().no_tests)
