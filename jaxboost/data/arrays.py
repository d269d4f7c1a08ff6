"""Checking users' arrays, with errors that name the cause."""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from jaxtyping import Array, Bool, Float, Int64, Shaped
from numpy.typing import ArrayLike

from jaxboost.native.host import aligned_zeros

# Features as a user holds them: an array, a list of rows, a dict of columns, a pandas, Polars or
# Arrow frame, or a SciPy sparse matrix. These have no type in common.
Table: TypeAlias = Any

HostOrDevice = TypeVar("HostOrDevice", bound=np.ndarray | Array)

MAX_ROWS = 2_000_000_000  # row numbers are 32-bit, after padding
MAX_FEATURES = 200_000
EXACT_INTEGERS = 2**53  # float64 holds every integer up to here

_PRECISION_SAMPLE_SIZE = 1024


def _largest_magnitude(integers: np.ndarray) -> int:
    """Return max |x| as a Python integer, since `abs` overflows for the least int64."""
    return max(int(integers.max()), -int(integers.min()))


def floats_would_merge(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """Return whether these are integers of which float64 cannot tell some apart."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    if _largest_magnitude(values) < EXACT_INTEGERS:
        return False
    ordered = np.sort(values, axis=None)
    floats = ordered.astype(np.float64)
    return bool(((floats[1:] == floats[:-1]) & (ordered[1:] != ordered[:-1])).any())


def as_floats(name: str, values: Shaped[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Convert numbers to floats, so that NaN can stand among them. Refuse if that merges any."""
    if values.dtype.kind == "f":
        return values
    if floats_would_merge(values):
        raise ValueError(
            f"{name} holds integers beyond 2**53 that floats cannot tell apart; subtract a "
            "constant, or list ids in categorical="
        )
    return values.astype(np.float64)


def _as_real(name: str, values: ArrayLike) -> np.ndarray:
    """Convert an array-like to booleans, integers or floats. Masked entries become NaN."""
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} is a sparse matrix, which is not supported; pass {name}.toarray()")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OV":  # Python objects, or one of JAX's narrow floats
            array = array.astype(np.float64 if array.dtype.kind == "O" else np.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _exceeds_int64(array: np.ndarray) -> bool:
    return bool(array.dtype == np.uint64 and array.size and array.max() > np.iinfo(np.int64).max)


def as_numbers(name: str, values: ArrayLike) -> np.ndarray:
    """Convert an array-like to a NumPy array of real numbers, without a copy if it is one."""
    array = _as_real(name, values)
    if _exceeds_int64(array):
        raise ValueError(f"{name} holds integers of 2**63 or more, which are not supported")
    return array


def as_features(name: str, values: ArrayLike) -> np.ndarray:
    """Convert as `as_numbers` does, but to floats where int64 is too small."""
    array = _as_real(name, values)
    return as_floats(name, array) if _exceeds_int64(array) else array


def check_shape(shape: tuple[int, ...], max_features: int = MAX_FEATURES) -> None:
    """Refuse an X that is not a matrix, or is too large."""
    if len(shape) != 2:
        raise ValueError(f"X must have shape (rows, features), not {shape}")
    n_rows, n_features = shape
    if n_rows > MAX_ROWS or not 0 < n_features <= max_features:
        raise ValueError(
            f"X has shape {shape}; it may have up to {MAX_ROWS:,} rows "
            f"and from 1 to {max_features:,} features"
        )


def per_row(name: str, values: ArrayLike, n_rows: int) -> Shaped[np.ndarray, "rows *entry"]:
    """Return an array with one entry per row. A single column is taken for a vector."""
    array = as_numbers(name, values)
    if array.shape[:1] != (n_rows,):
        raise ValueError(f"{name} has shape {array.shape}, but there are {n_rows} rows")
    return array[:, 0] if array.shape[1:] == (1,) else array


def as_row_numbers(rows: ArrayLike, n_rows: int) -> Int64[np.ndarray, " chosen"]:
    """Convert a mask, or row numbers that may be negative, to numbers from 0."""
    index = np.asarray(rows)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise TypeError("rows must be given as a list of their numbers, or as a mask")
    return np.arange(n_rows)[index if index.size else []]


def as_extras(extras: Mapping[str, ArrayLike] | None, n_rows: int) -> dict[str, np.ndarray]:
    """Return the extras as arrays with one entry per row."""
    if extras is None:
        return {}
    if not isinstance(extras, Mapping):
        raise TypeError(f"extras must map names to arrays, not be a {type(extras).__name__}")
    return {name: per_row(f"extras[{name!r}]", values, n_rows) for name, values in extras.items()}


def refuse_rows(
    name: str, values: np.ndarray, bad: Bool[np.ndarray, "rows *entry"], rule: str
) -> None:
    """Raise an error that names the first bad row, if there is one."""
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        raise ValueError(f"{name} is {values[row]} in row {row}; {rule}")


def as_weights(sample_weight: ArrayLike, n_rows: int) -> Shaped[np.ndarray, " rows"]:
    """Return weights that are finite, not negative and not all 0. Integers stay integers."""
    weight = per_row("sample_weight", sample_weight, n_rows)
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must have one number per row, not shape {weight.shape}")
    bad = ~(np.isfinite(weight) & (weight >= 0))
    refuse_rows("sample_weight", weight, bad, "weights must be finite and not negative")
    if not weight.any():
        raise ValueError("sample_weight is zero in every row")
    return weight


def as_base_margin(base_margin: ArrayLike, n_rows: int) -> Shaped[np.ndarray, "rows *outputs"]:
    """Return a finite offset for each row."""
    margin = per_row("base_margin", base_margin, n_rows)
    refuse_rows("base_margin", margin, ~np.isfinite(margin), "it must be finite")
    return margin


def require_base_margin(base_margin: object, is_needed: bool, who: str = "the model") -> None:
    """Refuse to go on without an offset, if the trees were fitted on top of one."""
    if base_margin is None and is_needed:
        raise ValueError(f"{who} was trained with a base_margin, so it needs one here too")


def by_output(margins: HostOrDevice, n_outputs: int, name: str = "base_margin") -> HostOrDevice:
    """Transpose margins from the user's (rows,) or (rows, outputs) to our (outputs, rows)."""
    entry_shape = (n_outputs,) if n_outputs > 1 else ()
    if margins.shape[1:] != entry_shape:
        raise ValueError(f"{name} has shape {margins.shape}, but there are {n_outputs} outputs")
    return cast(HostOrDevice, margins.reshape(len(margins), n_outputs).T)


def float32_would_blur(values: Shaped[np.ndarray, "rows *entry"]) -> bool:
    """Return whether float32 would lose the differences between the values of some column."""
    if values.dtype.kind in "iu" and values.size and _largest_magnitude(values) >= 2**31:
        return True
    # A share that is just short of 1, or an amount just above 0, must not reach its bound.
    if values.dtype == np.float64 and (1 - 1e-7 < values.max() < 1 or 0 < values.min() < 1e-37):
        return True
    sample = values[:: 1 + len(values) // _PRECISION_SAMPLE_SIZE]
    sample = np.sort(sample.reshape(len(sample), -1).astype(np.float64), axis=0)
    return any(_is_too_fine_for_float32(column[np.isfinite(column)]) for column in sample.T)


def _is_too_fine_for_float32(ascending: Float[np.ndarray, " values"]) -> bool:
    """Return whether rounding would be large beside the range, or beside many of the gaps."""
    gaps = np.diff(ascending)
    if not gaps.any():
        return False
    resolution = np.finfo(np.float32).eps * np.abs(ascending[1:])
    if resolution.max() > 1e-4 * np.ptp(ascending):
        return True
    is_lost = gaps < 2 * resolution
    return bool(np.mean(is_lost[gaps > 0]) > 0.25)


def device_dtype(dtype: np.dtype, precision: np.dtype) -> np.dtype:
    """Return the type that a loss sees. Narrow integers widen, so that `2 * y - 1` is safe."""
    return precision if dtype.kind == "f" else np.dtype(f"int{8 * precision.itemsize}")


def for_device(
    values: np.ndarray, n_rows: int, dtype: np.dtype, filler: ArrayLike = 0
) -> np.ndarray:
    """Return a copy that is padded to `n_rows`, and that JAX can use in place on a CPU."""
    padded = aligned_zeros((n_rows, *values.shape[1:]), dtype)
    with np.errstate(over="ignore"):
        padded[: len(values)] = values
        padded[len(values) :] = filler
    return padded
