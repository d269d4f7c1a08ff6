"""The default update on generated losses: families, links, scales, mixtures and coupled rows.

The score is the share of the true margins' gain over the best constant that the model achieves on
test rows. A case passes at 60%. A test row outside the loss's domain is scored as the worst one
inside it, as in training; such a case is counted apart, and fails unless `train` warned of it.
"""

import argparse
import collections
import re
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jaxboost as jb
from experiments import published_cases
from experiments.generated_cases import CASES, LABEL_SCALES, TEST, TRAIN, VALIDATION, Case
from experiments.tables import print_header, print_row

PASS_MARK = 0.6
LEAST_PASS_RATE = 0.95
SETTINGS = {"n_estimators": 1000, "early_stopping_rounds": 30, "max_depth": 4, "verbose": False}


class Result(NamedTuple):
    verdict: (
        str  # it begins with "passes", or is "error", "falls short, warned" or "fails silently"
    )
    share: float
    n_outside: int
    n_rounds: int
    message: str  # the error or the warnings


def fit(case: Case, **params) -> jb.Model:
    def part(rows):
        row_data = jax.tree.map(lambda column: column[rows], case.row_data)
        return jb.Dataset(case.X[rows], case.y[rows], **row_data)

    return jb.train(case.objective, part(TRAIN), eval_set=part(VALIDATION), **SETTINGS | params)


def share_of_gain(case: Case, model: jb.Model) -> tuple[float, int]:
    """The model's score, and how many test rows are outside the domain."""
    margins = model.predict(case.X[TEST], output_margin=True).astype(np.float64)
    with np.errstate(all="ignore"):
        losses = np.atleast_1d(case.score(margins))
    is_inside = np.isfinite(losses)
    score = np.where(is_inside, losses, losses[is_inside].max(initial=-np.inf)).mean()
    share = (case.constant_score - score) / (case.constant_score - case.true_score)
    return share, np.count_nonzero(~is_inside)


def run(case: Case) -> Result:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = fit(case)
        except (ArithmeticError, ValueError) as error:
            return Result("error", np.nan, 0, 0, str(error))
    share, n_outside = share_of_gain(case, model)
    message = " ".join(str(warning.message) for warning in caught)
    has_warned = "domain" in message
    if n_outside and not has_warned:
        verdict = "fails silently"
    elif not PASS_MARK <= share < np.inf:
        verdict = "falls short, warned" if has_warned else "fails silently"
    else:
        verdict = "passes, warned of rows outside" if n_outside else "passes"
    return Result(verdict, share, n_outside, model.best_iteration + 1, message)


def main(cases: dict, label_scales: list[float], seed: int) -> list[Result]:
    print_header("Loss", "Labels x", "Verdict", "Share", "Rows outside", "Rounds", "Message")
    results = []
    for name, make in cases.items():
        for scale in label_scales:
            result = run(make(scale, seed))
            figures = (f"{result.share:.0%}", result.n_outside, result.n_rounds)
            print_row(name, scale, result.verdict, *figures, result.message[:80])
            results.append(result)
    verdicts = collections.Counter(result.verdict for result in results)
    median = np.nanmedian([result.share for result in results])
    print(f"\n{len(results)} cases: {dict(verdicts)}; the median share is {median:.0%}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--scales", type=float, nargs="+", default=LABEL_SCALES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--published", action="store_true", help="15 from the literature instead")
    parser.add_argument("--slice", type=int, help="so many losses, drawn by seed, as a check")
    arguments = parser.parse_args()
    known = published_cases.CASES if arguments.published else CASES
    chosen = {name: make for name, make in known.items() if re.search(arguments.pattern, name)}
    if arguments.slice:
        drawn = np.random.default_rng(arguments.seed).permutation(list(chosen))[: arguments.slice]
        chosen = {name: chosen[name] for name in drawn}
    results = main(chosen, [1] if arguments.published else arguments.scales, arguments.seed)
    verdicts = [result.verdict for result in results]
    pass_rate = np.mean([verdict.startswith("passes") for verdict in verdicts])
    if arguments.slice and ("fails silently" in verdicts or pass_rate < LEAST_PASS_RATE):
        raise SystemExit("a case of the slice failed silently, or too few passed")
