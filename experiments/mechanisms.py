"""What each mechanism of the default update earns: both gauntlets, with it switched off.

A case's score is its test loss's gain over the best constant, as a share of the default's gain.
A mechanism is tried only on the losses for which it is in use.
"""

import argparse
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import jaxboost as jb
from experiments import datasets, gauntlet, gauntlet_cases, generated, generated_cases
from experiments.tables import print_header, print_row
from jaxboost.boosting.trust_state import Traits

NOTABLE = 0.05  # of the default's gain
GAUNTLET_SEEDS = 2


class Run(NamedTuple):
    gain: float  # over the constant; -inf after an error
    traits: Traits
    is_coupled: bool


class Mechanism(NamedTuple):
    without: jb.Auto
    is_used: Callable[[Run], bool] = lambda run: True


def is_nonsmooth(run: Run) -> bool:
    return run.traits.is_nonsmooth


def is_smooth(run: Run) -> bool:
    return not run.traits.is_nonsmooth


MECHANISMS = {
    "backtracking": Mechanism(jb.Auto(backtracks=False)),
    "measuring the penalty unit again": Mechanism(jb.Auto(remeasure_after=math.inf)),
    "the cap on the unit": Mechanism(jb.Auto(max_unit_share=math.inf)),
    "the prior on steps": Mechanism(jb.Auto(prior_strength=0), is_smooth),
    "the radius drops to refused steps": Mechanism(jb.Auto(refused_stretch=0), is_smooth),
    "a rule for nonsmooth losses": Mechanism(jb.Auto(is_smooth=True), is_nonsmooth),
    "secant slopes": Mechanism(jb.Auto(uses_secants=False), is_nonsmooth),
    "the search in each leaf": Mechanism(jb.Auto(search_trials=0), is_nonsmooth),
    "a bold radius": Mechanism(jb.Auto(boldness=1), is_nonsmooth),
    "a unit of four rows": Mechanism(jb.Auto(nonsmooth_unit_rows=1), is_nonsmooth),
    "leaves on kinks have no say": Mechanism(jb.Auto(held_back_share=0), is_nonsmooth),
    "the prior near an edge": Mechanism(
        jb.Auto(edge_radius=math.inf), lambda run: run.traits.has_edge
    ),
    "joint leaves": Mechanism(jb.Auto(max_products=0), lambda run: run.is_coupled),
}
Runner = Callable[[jb.Auto], Run]


def traits_of(model: jb.Model) -> Traits:
    return Traits(*map(bool, model.contents.memory[: len(Traits._fields)]))


def tuned_case(entry: gauntlet_cases.Entry, data: str, label_scale: float) -> Runner:
    def run(update: jb.Auto) -> Run:
        gains = []
        for seed in range(gauntlet.FIRST_SEED, gauntlet.FIRST_SEED + GAUNTLET_SEEDS):
            training, validation, (X, y) = gauntlet.three_parts(data, label_scale, seed)
            settings = {"eval_set": validation, "update": update, **gauntlet.SETTINGS}
            model = jb.train(entry.loss, *training, **settings)
            constant = gauntlet.mean_loss(entry, np.full(len(y), model.intercept[0]), y)
            gains.append(constant - gauntlet.mean_loss(entry, model.predict(X), y))
        return Run(float(np.mean(gains)), traits_of(model), is_coupled=False)

    return run


def generated_case(case: generated_cases.Case) -> Runner:
    def run(update: jb.Auto) -> Run:
        model = generated.fit(case, update=update)
        share, _ = generated.share_of_gain(case, model)
        return Run(share, traits_of(model), case.objective.coupling != "row")

    return run


def all_cases(seed: int) -> Iterator[tuple[str, Runner]]:
    for name, entry in gauntlet_cases.TUNED.items():
        for data, scale in itertools.product(entry.data, entry.label_scales):
            is_at_hand = datasets.available() or not gauntlet_cases.is_real(data)
            if is_at_hand and (scale == 1 or data == entry.data[0]):
                yield f"{name}, {data} x {scale:g}", tuned_case(entry, data, scale)
    for name, make in generated_cases.CASES.items():
        yield name, generated_case(make(1, seed))


def main(names: list[str], seed: int) -> None:
    shares: dict[str, dict[str, float]] = {name: {} for name in names}
    for case, run in all_cases(seed):
        default = run(jb.Auto())
        for name in names:
            if MECHANISMS[name].is_used(default):
                try:
                    share = run(MECHANISMS[name].without).gain / default.gain
                except (ArithmeticError, ValueError):
                    share = 0.0
                shares[name][case] = max(np.nan_to_num(share), 0)
    print_header("Without", "Cases", "Mean share", "Worse", "Better", "Worst case")
    for name, by_case in shares.items():
        values = np.array(list(by_case.values()))
        counts = ((values < 1 - NOTABLE).sum(), (values > 1 + NOTABLE).sum())
        worst = f"{min(by_case, key=by_case.get)}: {values.min():.0%}"
        print_row(name, len(values), f"{values.mean():.1%}", *map(int, counts), worst)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mechanisms", nargs="*", help="all of them by default")
    parser.add_argument("--seed", type=int, default=0, help="of the generated gauntlet")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # stalls are what is being measured
    main(arguments.mechanisms or list(MECHANISMS), arguments.seed)
