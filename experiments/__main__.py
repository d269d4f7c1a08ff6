"""Run an experiment, or list them. A run that was interrupted goes on from where it stopped."""

import argparse
import importlib
from pathlib import Path

from experiments.runs import Run

NAMES = ("orders",)


def run(name: str, quick: bool, root: Path) -> Run:
    module, own = importlib.import_module(f"experiments.{name}"), Run(name, quick, root)
    module.main(own)
    own.finish(module.SEEDS)
    return own


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES)
    parser.add_argument("--quick", action="store_true", help="a few seconds' worth, as a check")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    arguments = parser.parse_args()
    if arguments.name:
        run(arguments.name, arguments.quick, arguments.out)
    else:
        for name in NAMES:
            print(
                f"{name:12}{importlib.import_module(f'experiments.{name}').__doc__.splitlines()[0]}"
            )
