"""Parts of a round that are written outside the package, on the public API alone."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import jaxboost as jb
from experiments.tables import print_header, print_row


@dataclasses.dataclass(frozen=True)
class RmsProp:
    """Takes a running root mean square of each row's gradient for its curvature."""

    decay: float = 0.9

    def init(self, loss, margins):
        return loss.gradient(margins) ** 2

    def approximate(self, loss, margins, state, hyper):
        gradient = loss.gradient(margins)
        mean_square = self.decay * state + (1 - self.decay) * gradient**2
        return jb.Quadratic(gradient, jnp.sqrt(mean_square) + 1e-6), mean_square

    def choose_step(self, loss, margins, fitted, state, hyper):
        values = hyper.learning_rate * fitted.values
        return jb.Step(values, info={"longest": jnp.abs(values).max()}), state


def with_columns(*columns_by_output):
    """Let each output's trees split only on its own columns."""
    return lambda tree: dataclasses.replace(tree, columns_by_output=columns_by_output)


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 10))
    y = 2 * np.sin(X[:, 0]) + X[:, 1] + np.exp(X[:, 2] / 2) * rng.normal(size=len(X))
    settings = {"n_estimators": 1000, "max_depth": 3, "early_stopping_rounds": 30}
    arms = {
        "default": {},
        "RMSProp": {"update": RmsProp()},
        "the mean on columns 0 and 1, the scale on 2": {"learner": with_columns((0, 1), (2,))},
    }
    print_header("Parts", "Validation loss", "Rounds")
    for name, parts in arms.items():
        data = {"X": X[:3000], "y": y[:3000], "eval_set": (X[3000:], y[3000:])}
        model = jb.train(jb.objectives.normal(), **data, **settings, **parts)
        print_row(name, model.history["validation"]["loss"].min(), model.best_iteration + 1)


if __name__ == "__main__":
    main()
