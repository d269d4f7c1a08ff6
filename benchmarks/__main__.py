"""Time jaxboost beside XGBoost and LightGBM, each in its own process. Run nothing else."""

import argparse
import os
import platform
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from statistics import median
from typing import Any

from benchmarks import batches, measure, sweeps, tables, variants
from benchmarks.cases import Case
from benchmarks.measure import Figures, in_own_process
from experiments import datasets
from experiments.tables import print_header, print_row

LIBRARIES = ("jaxboost", "xgboost", "lightgbm")
SMALL = Case("5000x20", repeats=15)
MULTICLASS = (Case("letter", repeats=3), Case("optdigits", repeats=5))


def _runnable(cases: Iterable[Case]) -> Iterator[Case]:
    for case in cases:
        if case.is_real and not datasets.available():
            print(f"({case.name} is left out: JAXBOOST_DATA is not set)")
        else:
            yield case


def _medians(
    case: Case,
    libraries: Iterable[Any],
    passes: int,
    run: Callable[..., Figures] = measure.fit_and_predict,
) -> list[Figures]:
    """The libraries take turns, so that a slow spell of the machine falls on all of them."""
    runs = [[in_own_process(run, case, library) for library in libraries] for _ in range(passes)]
    return [
        {key: median(found[key] for found in own) for key in own[0]}
        for own in zip(*runs, strict=True)
    ]


def _compare(cases: Iterable[Case], libraries: tuple[str, ...], passes: int) -> None:
    print_header(
        "Data",
        "Depth",
        "Fit, s: " + " / ".join(libraries),
        "Speed-up",
        "Test loss",
        "First fit, s",
        "Predict, ms",
        "Speed-up over XGBoost",
    )
    for case in _runnable(cases):
        ours, *peers = results = _medians(case, libraries, passes)
        print_row(
            case.name,
            case.depth,
            " / ".join(f"{own['fit']:.3g}" for own in results),
            f"**{min(peer['fit'] for peer in peers) / ours['fit']:.2f}x**",
            " / ".join(f"{own['loss']:.4f}" for own in results),
            f"{ours['first']:.1f}",
            " / ".join(f"{own['predict'] * 1e3:.3g}" for own in results[:2]),
            f"**{peers[0]['predict'] / ours['predict']:.1f}x**",
        )


def train(passes: int) -> None:
    cases = [
        SMALL,
        Case("100000x28", repeats=5),
        Case("1000000x28"),
        Case("50000x200"),
        Case("fremtpl2", repeats=3),
    ]
    _compare(cases, LIBRARIES, passes)


def deep(passes: int) -> None:
    _compare(
        [Case("5000x20", depth=20, repeats=3), Case("1000000x28", depth=12)], LIBRARIES[:2], passes
    )


def multiclass(passes: int) -> None:
    _compare(MULTICLASS, LIBRARIES, passes)


def strategies(passes: int) -> None:
    options = {
        "a tree per class": {},
        "vector leaves": {"multi_strategy": "multi_output_tree"},
        "full Hessian": {"curvature": "full"},
    }
    print_header("Data", "Goal", "Strategy", "Rounds", "Test loss", "Fit, s")
    for case in _runnable(MULTICLASS):
        goal = min(own["loss"] for own in _medians(case._replace(repeats=1), LIBRARIES[1:], 1))
        for name, params in options.items():
            found = in_own_process(measure.time_to_loss, case._replace(rounds=2000), params, goal)
            print_row(case.name, goal, name, found["rounds"], found["loss"], found["fit"])


def startup(passes: int) -> None:
    print_header("Numba's cache", "Import, s", "First model, s")
    with tempfile.TemporaryDirectory() as cache:
        for state in ["empty"] + ["filled"] * passes:
            found = in_own_process(measure.first_model, SMALL, env={"NUMBA_CACHE_DIR": cache})
            print_row(state, f"{found['import']:.2f}", f"{found['first']:.2f}")


def memory(passes: int) -> None:
    print_header("Library", "Input, MB", "Peak beyond it, MB", "First fit, s")
    for library in LIBRARIES:
        found = in_own_process(measure.peak_memory, Case("10000000x28", rounds=20), library)
        print_row(library, round(found["input"] / 1e6), round(found["extra"] / 1e6), found["first"])


def frames(passes: int) -> None:
    print_header("Data", "Fit, s: " + " / ".join(LIBRARIES), "Speed-up", "Test AUC", "Peak, MB")
    for case in _runnable(tables.CASES):
        ours, *peers = results = _medians(case, LIBRARIES, passes, tables.fit)
        print_row(
            case.name,
            " / ".join(f"{own['fit']:.3g}" for own in results),
            " / ".join(f"**{own['fit'] / ours['fit']:.2f}x**" for own in peers),
            " / ".join(f"{own['auc']:.4f}" for own in results),
            " / ".join(f"{own['extra'] / 1e6:.0f}" for own in results),
        )


def serving(passes: int) -> None:
    print_header("Data", "Job", "ms: jaxboost / xgboost", "Speed-up")
    for case in _runnable([Case("100000x28"), Case("adult, pandas"), tables.CASES[2]]):
        ours, theirs = _medians(case, LIBRARIES[:2], passes, tables.serve)
        for job in ours:
            times = f"{1e3 * ours[job]:.3g} / {1e3 * theirs[job]:.3g}"
            print_row(case.name, job, times, f"**{theirs[job] / ours[job]:.1f}x**")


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


SUITES = {
    suite.__name__: suite
    for suite in (
        train,
        deep,
        multiclass,
        strategies,
        frames,
        serving,
        family,
        sweep,
        startup,
        memory,
        capped,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="train", choices=[*SUITES, "all"])
    parser.add_argument("--passes", type=int, default=3, help="processes per library and case")
    arguments = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "numba", "lightgbm"))
    print(
        f"Python {platform.python_version()}, {versions}; {os.cpu_count()} cores, "
        f"{platform.machine()}"
    )
    for name in SUITES if arguments.suite == "all" else [arguments.suite]:
        SUITES[name](arguments.passes)
