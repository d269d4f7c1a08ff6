"""Run an experiment, or list them. A run that was interrupted goes on from where it stopped."""

import argparse
import importlib
from pathlib import Path

from experiments.runs import Run

NAMES = ("orders", "sigrist", "friedman", "ngboost", "esl", "chen", "safeguards")


def run(name: str, quick: bool, root: Path, share: float) -> None:
    module, own = importlib.import_module(f"experiments.{name}"), Run(name, quick, root, share)
    module.main(own)
    own.finish(module.SEEDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("name", nargs="?", choices=[*NAMES, "all"])
    parser.add_argument("--quick", action="store_true", help="a few seconds' worth, as a check")
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: results")
    parser.add_argument("--share", type=float, default=1, help="of a paper's many repetitions")
    arguments = parser.parse_args()
    if arguments.name:
        for name in NAMES if arguments.name == "all" else [arguments.name]:
            run(name, arguments.quick, arguments.out, arguments.share)
    else:
        for name in NAMES:
            print(
                f"{name:12}{importlib.import_module(f'experiments.{name}').__doc__.splitlines()[0]}"
            )
