"""The default update on generated losses: families, links, scales, mixtures and coupled rows.

The score is the share of the true margins' gain over the best constant that the model achieves on
test rows. A case passes at 60%. One that falls short with no error is a silent failure.
"""

import argparse
import collections
import re
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jaxboost as jb
from experiments.generated_cases import CASES, LABEL_SCALES, TEST, TRAIN, VALIDATION, Case
from experiments.tables import print_header, print_row

PASS_MARK = 0.6
SETTINGS = {"n_estimators": 1000, "early_stopping_rounds": 30, "max_depth": 4, "verbose": False}


class Result(NamedTuple):
    verdict: str  # "passes", "error" or "falls short"
    share: float
    n_rounds: int
    message: str  # the error or the warnings


def run(case: Case) -> Result:
    def part(rows):
        row_data = jax.tree.map(lambda column: column[rows], case.row_data)
        return jb.Dataset(case.X[rows], case.y[rows], **row_data)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = jb.train(case.objective, part(TRAIN), eval_set=part(VALIDATION), **SETTINGS)
        except (ArithmeticError, ValueError) as error:
            return Result("error", np.nan, 0, str(error))
    margins = model.predict(case.X[TEST], output_margin=True).astype(np.float64)
    with np.errstate(all="ignore"):
        gain = case.constant_score - case.score(margins)
    share = gain / (case.constant_score - case.true_score)
    verdict = "passes" if share >= PASS_MARK else "falls short"
    message = " ".join(str(warning.message) for warning in caught)
    return Result(verdict, share, model.best_iteration + 1, message)


def main(cases: dict, label_scales: list[float], seed: int) -> None:
    print_header("Loss", "Labels x", "Verdict", "Share of the true gain", "Rounds", "Message")
    results = []
    for name, make in cases.items():
        for scale in label_scales:
            result = run(make(scale, seed))
            share = f"{result.share:.0%}"
            print_row(name, scale, result.verdict, share, result.n_rounds, result.message[:120])
            results.append(result)
    verdicts = collections.Counter(result.verdict for result in results)
    median = np.nanmedian([result.share for result in results])
    print(f"\n{len(results)} cases: {dict(verdicts)}; the median share is {median:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--scales", type=float, nargs="+", default=LABEL_SCALES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chosen = {name: make for name, make in CASES.items() if re.search(arguments.pattern, name)}
    main(chosen, arguments.scales, arguments.seed)
