"""The default update against the best of three rivals, on many losses and at many scales.

The score is the test loss's improvement over the best constant, as a share of the best rival's.
Every method has depth 4 and rate 0.1, and is stopped early on validation rows. jaxboost is run
with the loss multiplied by 1e-6, 1 and 1e6, and its worst is reported; rivals get it unscaled.
"""

import argparse
import itertools
import warnings

import jax
import numpy as np
import xgboost as xgb

import jaxboost as jb
from experiments import datasets
from experiments.gauntlet_cases import SCALES, TUNED, UNSEEN, Entry, draw, is_real
from experiments.tables import print_header, print_row

ROUNDS, PATIENCE, DEPTH, RATE = 500, 30, 4, 0.1
FIRST_SEED = 200
SETTINGS = {
    "n_estimators": ROUNDS,
    "early_stopping_rounds": PATIENCE,
    "max_depth": DEPTH,
    "learning_rate": RATE,
    "verbose": False,
}


def mean_loss(entry: Entry, margins: np.ndarray, y: np.ndarray) -> float:
    with jax.enable_x64(True):
        return float(np.mean(entry.loss(margins.astype(np.float64), y)))


def jaxboost_margins(entry: Entry, parts: list, scale: float = 1, **params) -> np.ndarray:
    objective = jb.Objective(
        lambda pred, y, scale: scale * entry.loss(pred, y), hyper={"scale": scale}
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the fit has stalled")  # as the rivals often have
            model = jb.train(objective, *parts[0], eval_set=parts[1], **SETTINGS | params)
        return model.predict(parts[2][0])
    except FloatingPointError:
        return np.full(len(parts[2][1]), np.nan)


def xgboost_margins(entry: Entry, parts: list) -> np.ndarray:
    train, validation, test = (xgb.DMatrix(*part) for part in parts)
    booster = xgb.Booster(entry.xgboost | {"max_depth": DEPTH, "eta": RATE}, [train, validation])
    losses = []
    while len(losses) < ROUNDS and (not losses or len(losses) - 1 - np.argmin(losses) < PATIENCE):
        booster.update(train, len(losses))
        losses.append(
            mean_loss(entry, booster.predict(validation, output_margin=True), parts[1][1])
        )
    return booster.predict(
        test, output_margin=True, iteration_range=(0, int(np.argmin(losses)) + 1)
    )


def three_parts(data: str, label_scale: float, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Training, validation and test rows."""
    X, y = draw(data, seed)
    return list(zip(np.array_split(X, 3), np.array_split(y * label_scale, 3), strict=True))


def one_seed(entry: Entry, data: str, label_scale: float, seed: int) -> dict[str | float, float]:
    parts = three_parts(data, label_scale, seed)
    margins = {
        "constant": jaxboost_margins(entry, parts, n_estimators=0),
        "clipped Newton": jaxboost_margins(entry, parts, update="newton"),
        "line search": jaxboost_margins(entry, parts, update="gradient", line_search="leaf"),
        **({"XGBoost": xgboost_margins(entry, parts)} if entry.xgboost else {}),
        **{scale: jaxboost_margins(entry, parts, scale) for scale in SCALES},
    }
    return {name: mean_loss(entry, own, parts[2][1]) for name, own in margins.items()}


def compare(
    entry: Entry, data: str, label_scale: float, n_seeds: int
) -> tuple[float, float, str, float]:
    """Mean test losses of the constant and of jaxboost, and the best rival's name and loss."""
    runs = [one_seed(entry, data, label_scale, FIRST_SEED + seed) for seed in range(n_seeds)]
    means = {
        name: np.nan_to_num(np.mean([run[name] for run in runs]), nan=np.inf) for name in runs[0]
    }
    constant, ours = means.pop("constant"), max(means.pop(scale) for scale in SCALES)
    rival = min(means, key=means.get)
    return constant, ours, rival, means[rival]


def main(entries: dict[str, Entry], n_seeds: int) -> float:
    """Prints every case, and returns the least share; 0 if the constant was not beaten."""
    least = np.inf
    print_header(
        "Loss",
        "Data",
        "Labels x",
        "Constant",
        "jaxboost",
        "Best rival",
        "Its loss",
        "Share of its gain",
    )
    for name, entry in entries.items():
        for data, scale in itertools.product(entry.data, entry.label_scales):
            if (is_real(data) and not datasets.available()) or (
                scale != 1 and data != entry.data[0]
            ):
                continue
            constant, ours, rival, theirs = compare(entry, data, scale, n_seeds)
            has_gained = constant - theirs > 1e-6 * abs(constant)
            share = (constant - ours) / (constant - theirs) if has_gained else np.inf
            least = min(least, share if ours < constant else 0)
            shown = f"{share:.1%}" if has_gained else "no rival gains"
            print_row(name, data, f"{scale:g}", constant, ours, rival, theirs, shown)
    return least


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help="all of them by default")
    parser.add_argument("--unseen", action="store_true", help="the ten that were not tuned on")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--least", type=float, default=0, help="fail below this share, such as 0.97"
    )
    arguments = parser.parse_args()
    known = UNSEEN if arguments.unseen else TUNED
    least = main({name: known[name] for name in arguments.losses or known}, arguments.seeds)
    if least < arguments.least:
        raise SystemExit(f"the least share is {least:.1%}")
