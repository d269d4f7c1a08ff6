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


@dataclasses.dataclass(frozen=True)
class WholeLevels:
    """Makes every split that it is given, and has all their children searched together."""

    def capacity(self, limits, n_nodes, preferred_tile):
        return jb.trees.Capacity(
            n_nodes, tile=2 ** max(limits.depth - 2, 0), slots=n_nodes // 2 + 1
        )

    def init(self, task):
        return ()

    def select(self, task, state, splits, n_nodes):
        return state, splits

    def next_nodes(self, task, state, splits, left_children):
        children_can_split = 2 * splits.heap_indices < 2**task.rules.max_depth
        return state, jb.trees.make_plan(task, splits, left_children, children_can_split)


@dataclasses.dataclass(frozen=True)
class Oblivious:
    """Gives all the nodes of a batch the one split whose gains have the greatest sum."""

    histogram = jb.trees.Histogram()

    def tile_size(self, kernels, bins, n_channels, max_depth):
        return self.histogram.tile_size(kernels, bins, n_channels, max_depth)

    def open_root(self, task):
        return self.histogram.open_root(task)

    def split_and_search(self, task, state, batch):
        state = self.histogram.split(task, state, batch)
        scores = self.histogram.scores(task, state, batch)
        baselines = task.rules.criterion.baseline(batch.sums.T, None)
        # A node in which a split would leave one side empty adds nothing, and stays a leaf.
        is_valid = (batch.nodes >= 0)[:, None, None] & (scores > -jnp.inf)
        level_gains = jnp.where(is_valid, scores - baselines[:, None, None], 0).sum(axis=0)
        cells = jnp.arange(level_gains.size).reshape(level_gains.shape)
        is_shared = (cells == level_gains.argmax())[None]
        # Every node is credited with the level's gain, so that all split or none does.
        shared_scores = (baselines + level_gains.max())[:, None, None]
        scores = jnp.where(is_valid & is_shared, shared_scores, -jnp.inf)
        return state, self.histogram.best(task, state, batch, scores)


def oblivious(tree):
    """Use one split for each whole level, as CatBoost does."""
    return dataclasses.replace(tree, splitter=Oblivious(), frontier=WholeLevels())


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 10))
    y = 2 * np.sin(X[:, 0]) + X[:, 1] + np.exp(X[:, 2] / 2) * rng.normal(size=len(X))
    settings = {"n_estimators": 1000, "max_depth": 3, "early_stopping_rounds": 30}
    arms = {
        "default": {},
        "RMSProp": {"update": RmsProp()},
        "oblivious trees": {"learner": oblivious},
        "the mean on columns 0 and 1, the scale on 2": {"learner": with_columns((0, 1), (2,))},
    }
    print_header("Parts", "Validation loss", "Rounds")
    for name, parts in arms.items():
        data = {"X": X[:3000], "y": y[:3000], "eval_set": (X[3000:], y[3000:])}
        model = jb.train(jb.objectives.normal(), **data, **settings, **parts)
        print_row(name, model.history["validation"]["loss"].min(), model.best_iteration + 1)


if __name__ == "__main__":
    main()
