"""Time jaxboost beside its peers, each in its own process. Run nothing else."""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import distributions, version
from importlib.util import find_spec
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from benchmarks import batches, cases, editing, libraries, measure, sweeps, variants
from benchmarks import serving as served
from benchmarks.cases import Case
from benchmarks.measure import Figures, in_own_process
from experiments import datasets
from experiments.tables import print_header, print_row

SMALL = Case("5000x20")
# A folder that holds another release of XGBoost, from `pip install --target`.
NEWEST = os.environ.get("JAXBOOST_NEWEST_XGBOOST")


def _runnable(cases: Iterable[Case]) -> Iterator[Case]:
    for case in cases:
        if case.is_real and not datasets.available():
            print(f"({case.name} is left out: JAXBOOST_DATA is not set)")
        else:
            yield case


def _medians(
    case: Case,
    ways: Iterable[Any],
    passes: int,
    run: Callable[..., Figures] = measure.fit_and_predict,
) -> list[Figures]:
    """The libraries take turns, so that a slow spell of the machine falls on all of them."""

    def once(way: Any) -> Figures:
        if way != "newest":
            return in_own_process(run, case, way)
        path = os.pathsep.join([str(NEWEST), os.environ.get("PYTHONPATH", ".")])
        return in_own_process(run, case, "xgboost", env={"PYTHONPATH": path})

    runs = [[once(way) for way in ways] for _ in range(passes)]
    return [_median_of_runs(of_one_way) for of_one_way in zip(*runs, strict=True)]


def _median_of_runs(runs: Sequence[Figures]) -> Figures:
    return {key: median(figures[key] for figures in runs) for key in runs[0]}


def _xgboosts() -> list[str]:
    return ["xgboost", "newest"] if NEWEST else ["xgboost"]


def train(passes: int, only: str = "") -> None:
    peers = [*_xgboosts(), *filter(find_spec, libraries.PEERS[1:])]
    speed_ups = ("Speed-up, new loss", "warm", "linked")
    compared = (*speed_ups, "Test loss", "Peak, MB", "Prediction, ms", "Speed-up")
    print_header("Case", "First fit, s", "New loss, s", "Warm, s", "Linked, s", *peers, *compared)
    with_new_loss, fitting, linked, predicting = [], [], [], []
    for case in _runnable(own for own in cases.TRAINING if only in own.label):
        able = [own for own in peers if libraries.can_do(own, case)]
        ours, *others = _medians(case, ["jaxboost", *able], passes)
        found, best = dict(zip(able, others, strict=True)), min(others, key=lambda own: own["fit"])
        quickest = min(found[own]["predict"] for own in _xgboosts())
        with_new_loss.append(best["fit"] / ours["new loss"])
        fitting.append(best["fit"] / ours["fit"])
        linked.append(best["fit"] / ours["linked"])
        predicting.append(quickest / ours["predict"])
        print_row(
            case.label,
            f"{ours['first']:.1f}",
            f"{ours['new loss']:.3g}",
            f"{ours['fit']:.3g}",
            f"{ours['linked']:.3g}",
            *(f"{found[own]['fit']:.3g}" if own in found else "" for own in peers),
            f"**{with_new_loss[-1]:.2f}x**",
            f"**{fitting[-1]:.2f}x**",
            f"**{linked[-1]:.2f}x**",
            f"{ours['loss']:.4f} / {best['loss']:.4f}",
            f"{ours['peak'] / 1e6:.0f} / {best['peak'] / 1e6:.0f}",
            f"{1e3 * ours['predict']:.3g} / {1e3 * quickest:.3g}",
            f"**{predicting[-1]:.1f}x**",
        )
    means = [
        f"**{geometric_mean(own):.2f}x**" for own in (with_new_loss, fitting, linked, predicting)
    ]
    print_row("Geometric mean", *[""] * (4 + len(peers)), *means[:3], "", "", "", means[3])


def edit(passes: int) -> None:
    print_header("Job", "A new loss, s", "Speed-up", "A new number, s", "Speed-up", "Test loss")
    for job in editing.JOBS:
        runs = [
            [in_own_process(editing.edit, SMALL, job, library) for library in editing.LIBRARIES]
            for _ in range(passes)
        ]
        ours, theirs = map(_median_of_runs, zip(*runs, strict=True))
        cells = []
        for key in ("new loss", "new number"):
            cells += [f"{ours[key]:.3f} / {theirs[key]:.3f}", f"**{theirs[key] / ours[key]:.2f}x**"]
        print_row(job, *cells, f"{ours['loss']:.4f} / {theirs['loss']:.4f}")


def script(passes: int) -> None:
    """A whole script, from starting Python to its exit. The kernels are compiled already."""
    X, y = editing.make_data()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "table.csv")
        np.savetxt(path, np.column_stack([y, X]), "%.7g", ",")
        variables = os.environ | {"JAXBOOST_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}

        def run(library: str) -> float:
            command = [sys.executable, "-m", editing.__name__, library, path]
            return measure.timed(lambda: subprocess.run(command, check=True, env=variables))[0]

        runs = [[run(library) for library in editing.LIBRARIES] for _ in range(1 + 3 * passes)]
    print_header("Run", "jaxboost, s", "XGBoost, s", "Ratio")
    for name, (ours, theirs) in {"first": runs[0], "later": np.median(runs[1:], axis=0)}.items():
        print_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"**{ours / theirs:.2f}**")


def strategies(passes: int) -> None:
    options = {
        "a tree per class": {},
        "vector leaves": {"multi_strategy": "multi_output_tree"},
        "full Hessian": {"curvature": "full"},
    }
    print_header("Data", "Goal", "Strategy", "Rounds", "Test loss", "Fit, s")
    for case in _runnable([Case("letter"), Case("optdigits")]):
        goal = min(own["loss"] for own in _medians(case, libraries.PEERS[:2], 1))
        for name, params in options.items():
            found = in_own_process(measure.time_to_loss, case._replace(rounds=2000), params, goal)
            print_row(case.name, goal, name, found["rounds"], found["loss"], found["fit"])


def startup(passes: int) -> None:
    waits = {
        "import": "Import, s",
        "first": "First model",
        "edited": "An edited loss",
        "tenth fewer": "A tenth fewer rows",
        "half": "Half the rows",
    }
    print_header("Numba's cache", *waits.values())
    with tempfile.TemporaryDirectory() as cache:
        for state in ["empty"] + ["filled"] * passes:
            found = in_own_process(measure.edit_and_run, SMALL, 5, env={"NUMBA_CACHE_DIR": cache})
            print_row(state, *(f"{found[own]:.2f}" for own in waits))


def losses(passes: int) -> None:
    found = in_own_process(measure.edit_and_run, SMALL, 200)
    print_header("Losses fitted after the first", "Resident, MB")
    for count in range(0, 201, 50):
        print_row(count, round(found[f"resident {count}"] / 1e6))


def scaling(passes: int) -> None:
    print_header("Data", "Fit, s", "Growth", "Peak of a warm fit, MB", "Growth")
    last = None
    for n_rows in (10_000, 100_000, 1_000_000, 10_000_000):
        case = Case(f"{n_rows}x28", rounds=50)
        runs = [in_own_process(measure.warm_peak, case) for _ in range(passes)]
        found = {key: median(own[key] for own in runs) for key in runs[0]}
        growth = [f"{found[key] / last[key]:.1f}x" if last else "" for key in ("fit", "peak")]
        print_row(
            case.name, f"{found['fit']:.3g}", growth[0], f"{found['peak'] / 1e6:.1f}", growth[1]
        )
        last = found


def serving(passes: int) -> None:
    for index, case in enumerate(_runnable(served.CASES)):
        ours, *peers = _medians(case, ["jaxboost", *_xgboosts()], passes, served.serve)
        if index == 0:
            print_header("Model", *(f"{job}, ms" for job in ours))
        pairs = [(ours[job], min(own[job] for own in peers)) for job in ours]
        print_row(
            case.name, *(f"{1e3 * a:.3g} / {1e3 * b:.3g}, **{b / a:.1f}x**" for a, b in pairs)
        )


def family(passes: int) -> None:
    print_header("Variant", "Peer", "Data", "Fit, s", "Speed-up", "Test loss")
    for name, variant in variants.VARIANTS.items():
        for case in variant.cases:
            ours, theirs = _medians(
                case, [[name, "jaxboost"], [name, variant.peer]], passes, variants.fit
            )
            figures = (
                f"{ours['fit']:.3g} / {theirs['fit']:.3g}",
                f"**{theirs['fit'] / ours['fit']:.2f}x**",
            )
            print_row(
                name,
                variant.peer,
                case.name,
                *figures,
                f"{ours['loss']:.4f} / {theirs['loss']:.4f}",
            )


def sweep(passes: int) -> None:
    print_header("Data", "Run by", "Seconds", "Trees", "Best mean score", "Speed-up")
    ways = (*sweeps.XGBOOST_WAYS, "auto", "newton")
    for case in _runnable([Case("spambase"), Case("california")]):
        results = _medians(case, ways, passes, sweeps.run)
        fastest_peer = min(own["seconds"] for own in results[: len(sweeps.XGBOOST_WAYS)])
        for way, own in zip(ways, results, strict=True):
            is_peer, ratio = way in sweeps.XGBOOST_WAYS, fastest_peer / own["seconds"]
            name = f"XGBoost, {way}" if is_peer else f"`jb.sweep`, {way}"
            figures = (f"{own['seconds']:.1f}", round(own["rounds"]), own["score"])
            print_row(case.name, name, *figures, "" if is_peer else f"**{ratio:.2f}x**")


def capped(passes: int) -> None:
    print_header("Table, MB", "Cap, MB", "Making and binning it, s", "Fit, s", "Test loss")
    for is_capped in (False, True):
        found = in_own_process(batches.fit, Case("6000000x200", rounds=20), is_capped)
        size, seconds = round(found["size"] / 1e6), (f"{found[key]:.0f}" for key in ("read", "fit"))
        print_row(size, size // 4 if is_capped else "none", *seconds, f"{found['loss']:.5f}")


SUITES: dict[str, Callable[..., None]] = {
    suite.__name__: suite
    for suite in (
        *(train, edit, script, serving, family, sweep, strategies),
        *(startup, losses, scaling, capped),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="train", choices=[*SUITES, "all"])
    parser.add_argument("--passes", type=int, default=1, help="processes per library and case")
    parser.add_argument("--only", default="", help="the training cases whose names hold this")
    arguments = parser.parse_args()
    versions = [f"{name} {version(name)}" for name in ("jax", "numba", "lightgbm", "scikit-learn")]
    versions += [f"newest {own.name} {own.version}" for own in distributions(path=[NEWEST or ""])]
    print(f"Python {platform.python_version()}, {', '.join(versions)}; {os.cpu_count()} cores")
    for name in SUITES if arguments.suite == "all" else [arguments.suite]:
        SUITES[name](arguments.passes, *[arguments.only] * (name == "train"))
