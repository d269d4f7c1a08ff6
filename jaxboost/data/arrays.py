"""Checking users' arrays, with errors that name the cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int64, Real

from jaxboost.native.host import aligned_zeros

MAX_ROWS = 2_000_000_000  # row numbers are 32-bit, after padding
MAX_FEATURES = 200_000

_PRECISION_SAMPLE = 1024
_EXACT_INTEGERS = 2**53


def floats_would_merge(values: Real[np.ndarray, "*shape"]) -> bool:
    """Whether float64 cannot tell some of these integers apart."""
    if values.dtype.kind not in "iu" or values.itemsize < 8 or not values.size:
        return False
    if max(int(values.max()), -int(values.min())) < _EXACT_INTEGERS:
        return False
    ordered = np.sort(values, axis=None)
    floats = ordered.astype(np.float64)
    return bool(((floats[1:] == floats[:-1]) & (ordered[1:] != ordered[:-1])).any())


def as_floats(name: str, values: Real[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Numbers that can stand beside NaN."""
    if values.dtype.kind == "f":
        return values
    if floats_would_merge(values):
        raise ValueError(
            f"{name} holds integers beyond 2**53 that floats cannot tell apart; subtract a "
            "constant, or list ids in categorical="
        )
    return values.astype(np.float64)


def _as_real(name: str, values: Any) -> np.ndarray:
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


def as_numbers(name: str, values: Any) -> np.ndarray:
    """Any array-like as a NumPy array of real numbers, without a copy if it is one already."""
    array = _as_real(name, values)
    if _exceeds_int64(array):
        raise ValueError(f"{name} holds integers of 2**63 or more, which are not supported")
    return array


def as_features(name: str, values: Any) -> np.ndarray:
    """The same for features, which become floats if they are too large for int64."""
    array = _as_real(name, values)
    return as_floats(name, array) if _exceeds_int64(array) else array


def check_shape(shape: tuple[int, ...], max_features: int = MAX_FEATURES) -> None:
    if len(shape) != 2:
        raise ValueError(f"X must have shape (rows, features), not {shape}")
    if shape[0] > MAX_ROWS or not 0 < shape[1] <= max_features:
        raise ValueError(
            f"X has shape {shape}; it may have up to {MAX_ROWS:,} rows "
            f"and from 1 to {max_features:,} features"
        )


def per_row(name: str, values: Any, n_rows: int) -> Real[np.ndarray, "rows *entry"]:
    """An array with one entry per row. A single column is taken for a vector."""
    array = as_numbers(name, values)
    if array.shape[:1] != (n_rows,):
        raise ValueError(f"{name} has shape {array.shape}, but there are {n_rows} rows")
    return array[:, 0] if array.shape[1:] == (1,) else array


def as_row_numbers(rows: Any, n_rows: int) -> Int64[np.ndarray, " chosen"]:
    index = np.asarray(rows)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise TypeError("rows must be given as a list of their numbers, or as a mask")
    return np.arange(n_rows)[index if index.size else []]


def as_extras(extras: Any, n_rows: int) -> dict[str, np.ndarray]:
    if extras is not None and not isinstance(extras, Mapping):
        raise TypeError(f"extras must map names to arrays, not be a {type(extras).__name__}")
    return {
        name: per_row(f"extras[{name!r}]", values, n_rows)
        for name, values in (extras or {}).items()
    }


def refuse_rows(name: str, values: np.ndarray, bad: np.ndarray, rule: str) -> None:
    """Raise an error that names the first bad row, if there is one."""
    if bad.any():
        row = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
        raise ValueError(f"{name} is {values[row]} in row {row}; {rule}")


def as_weights(sample_weight: Any, n_rows: int) -> Float[np.ndarray, " rows"]:
    weight = per_row("sample_weight", sample_weight, n_rows)
    if weight.ndim != 1:
        raise ValueError(f"sample_weight must have one number per row, not shape {weight.shape}")
    bad = ~(np.isfinite(weight) & (weight >= 0))
    refuse_rows("sample_weight", weight, bad, "weights must be finite and not negative")
    if not weight.any():
        raise ValueError("sample_weight is zero in every row")
    return weight


def as_base_margin(base_margin: Any, n_rows: int) -> Float[np.ndarray, "rows *outputs"]:
    margin = per_row("base_margin", base_margin, n_rows)
    refuse_rows("base_margin", margin, ~np.isfinite(margin), "it must be finite")
    return margin


def by_output(
    margins: Float[np.ndarray, "rows *outputs"], n_outputs: int, name: str = "base_margin"
) -> Float[np.ndarray, "outputs rows"]:
    if margins.shape[1:] != ((n_outputs,) if n_outputs > 1 else ()):
        raise ValueError(f"{name} has shape {margins.shape}, but there are {n_outputs} outputs")
    return margins.reshape(len(margins), n_outputs).T


def float32_would_blur(values: Real[np.ndarray, "rows *entry"]) -> bool:
    """Whether some column's differences are too small for its size, or its integers too large."""
    if (
        values.dtype.kind in "iu"
        and values.size
        and max(int(values.max()), -int(values.min())) >= 2**31
    ):
        return True
    # A share that is just short of 1, or an amount just above 0, must not reach its bound.
    if values.dtype == np.float64 and (1 - 1e-7 < values.max() < 1 or 0 < values.min() < 1e-37):
        return True
    sample = values[:: 1 + len(values) // _PRECISION_SAMPLE]
    sample = np.sort(sample.reshape(len(sample), -1).astype(np.float64), axis=0)
    for column in sample.T:
        column = column[np.isfinite(column)]
        gaps, resolution = np.diff(column), np.finfo(np.float32).eps * np.abs(column[1:])
        if not gaps.any():
            continue
        if resolution.max() > 1e-4 * np.ptp(column):
            return True
        if np.mean((gaps < 2 * resolution)[gaps > 0]) > 0.25:
            return True
    return False


def device_dtype(dtype: np.dtype, precision: np.dtype) -> np.dtype:
    """The type that a loss sees. Narrow integers widen, so that `2 * y - 1` is safe."""
    return precision if dtype.kind == "f" else np.dtype(f"int{8 * precision.itemsize}")


def for_device(values: np.ndarray, n_rows: int, dtype: np.dtype, filler: Any = 0) -> np.ndarray:
    """A copy that is padded to `n_rows`, and that JAX can use in place on a CPU."""
    padded = aligned_zeros((n_rows, *values.shape[1:]), dtype)
    with np.errstate(over="ignore"):
        padded[: len(values)], padded[len(values) :] = values, filler
    return padded
