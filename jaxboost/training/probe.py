"""Trying a loss from the host, through one small compiled function."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxboost.boosting.loss import BoundLoss, PerOutput
from jaxboost.objectives.bound import MODEST_MARGIN, WITH_GRADIENT, Margins
from jaxboost.objectives.intercept.descent import Point, Reading
from jaxboost.objectives.intercept.guesses import guesses_for
from jaxboost.training.compilation import of_arrays

HostMargins = Float[np.ndarray, "outputs rows"]
RowNumbers = Int[np.ndarray, " sampled"]

_SAMPLE_ROWS = 4096
_MAX_UNSAMPLED_MARGINS = 1 << 15  # a sample costs a second compilation, so it must save more
_LEAST_EPS = 1e-13  # sums keep fewer digits than float64 has


def _sums_and_rows(
    loss: BoundLoss, offset: Margins, constant: PerOutput
) -> tuple[Float[Array, "2 terms"], Float[Array, "terms rows"]]:
    """Stack each row's loss and gradient, and give first their sums and sums of magnitudes."""
    expansion = loss.expand(offset + constant[:, None], WITH_GRADIENT)
    terms = loss.weighted(jnp.concatenate([expansion.value[None], expansion.gradient]))
    return loss.sums(terms, jnp.abs(terms)), terms


def _sums_alone(
    loss: BoundLoss, offset: Margins, constant: PerOutput
) -> tuple[Float[Array, "2 terms"], Float[Array, "terms 0"]]:
    sums, terms = _sums_and_rows(loss, offset, constant)
    return sums, terms[:, :0]


class Probe:
    """A loss on some rows, as a function of a constant that is added to their offsets."""

    def __init__(self, loss: BoundLoss, offset: HostMargins, keeps_rows: bool = True) -> None:
        self.loss = loss
        self.offset = offset
        # A few rows cost less to return than a second program does to compile.
        is_large = offset.size > _MAX_UNSAMPLED_MARGINS
        function = _sums_alone if is_large and not keeps_rows else _sums_and_rows
        with jax.debug_nans(False):
            self._function = of_arrays(function, loss, offset, offset[:, 0], size=offset.size)
        # Placing an array takes longer than passing a small one a few dozen times.
        self._placed_offset = jax.device_put(offset) if is_large else offset
        self._eps = max(float(np.finfo(offset.dtype).eps), _LEAST_EPS)

    def __call__(self, constant: Point) -> Reading:
        return self._read(self._placed_offset, constant)

    def moved(self, shift: HostMargins | float) -> Reading:
        """Read the loss with each row moved by a shift of its own."""
        margins = (self.offset + shift).astype(self.offset.dtype)
        return self._read(margins, np.zeros(len(margins)))

    def _read(self, offset: Margins | HostMargins, constant: Point) -> Reading:
        rounded = constant.astype(offset.dtype)
        # Points outside the loss's domain are tried on purpose.
        with jax.debug_nans(False):
            totals, by_row = self._function(offset, rounded)
        sums, sizes = np.asarray(totals, np.float64)
        terms = np.asarray(by_row)
        return Reading(
            point=rounded.astype(np.float64),
            loss=float(sums[0]),
            loss_size=float(sizes[0]),
            gradient=sums[1:],
            gradient_size=sizes[1:],
            eps=self._eps,
            row_losses=terms[0],
            row_gradients=terms[1:],
        )


def _counted_rows(loss: BoundLoss) -> range | RowNumbers:
    weight = np.asarray(loss.rows.weight)
    n_counted = np.count_nonzero(weight)
    return range(n_counted) if weight[:n_counted].all() else np.flatnonzero(weight)


def choose_sample(loss: BoundLoss, n_outputs: int) -> RowNumbers | None:
    """Choose the rows on which to explore large data; None if it is to be explored whole."""
    counted = _counted_rows(loss)
    most_rows = max(_SAMPLE_ROWS, _MAX_UNSAMPLED_MARGINS // n_outputs)
    if len(counted) <= most_rows or not loss.is_separable:
        return None
    places = np.sort(np.random.default_rng(0).choice(len(counted), _SAMPLE_ROWS, replace=False))
    return places if isinstance(counted, range) else counted[places]


def probe_of(loss: BoundLoss, offset: HostMargins, sample: RowNumbers | None) -> Probe:
    """Make a probe of the sampled rows, or of all."""
    if sample is None:
        return Probe(loss, offset)
    rows = loss.rows
    by_row = jax.tree.map(
        lambda column: np.asarray(column)[sample], (rows.y, rows.weight, rows.extras)
    )
    y, weight, extras = jax.device_put(by_row)
    sampled = loss.with_rows(rows._replace(y=y, weight=weight, extras=extras))
    return Probe(sampled, offset[:, sample])


def guesses_of(probe: Probe) -> Float[np.ndarray, "guesses outputs"]:
    """List constants to try for these rows' labels."""
    rows = probe.loss.rows
    guesses = guesses_for(np.asarray(rows.y)[np.asarray(rows.weight) > 0], len(probe.offset))
    if probe.loss.function.has_open_loop:
        # An ODE solver can take all but for ever at a rate like exp(20).
        return np.clip(guesses, -MODEST_MARGIN, MODEST_MARGIN)
    return guesses
