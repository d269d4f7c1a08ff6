"""The model file: a NumPy `.npz` archive with a JSON header. `docs/models.md` describes it."""

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxboost.model.link import NAMED_LINKS, Link
from jaxboost.trees.forest import Forest

FORMAT_VERSION = 1

History = dict[str, dict[str, Float[np.ndarray, " rounds"]]]


class Contents(NamedTuple):
    """Everything that a model knows."""

    forest: Forest
    intercept: Float[np.ndarray, " outputs"]
    link: Link | None
    history: History
    memory: Float[np.ndarray, "outputs fields"]  # what the update carries to the next round
    memory_key: str  # the loss and update to which `memory` belongs
    n_features: int
    feature_names: tuple[str, ...] | None
    missing: float
    needs_base_margin: bool
    best_iteration: int | None
    stop_reason: str


_HEADER_FIELDS = (
    "memory_key",
    "n_features",
    "feature_names",
    "needs_base_margin",
    "best_iteration",
    "stop_reason",
)


def _to_arrays(contents: Contents) -> dict[str, Any]:
    link = contents.link
    curves = [(name, metric) for name, metrics in contents.history.items() for metric in metrics]
    header = {name: getattr(contents, name) for name in _HEADER_FIELDS} | {
        "format": "jaxboost",
        "version": FORMAT_VERSION,
        "history": curves,
        "link": link
        and {"name": link.name, "hyper": list(link.hyper), "extras": list(link.extras)},
    }
    link_arrays = [*link.hyper.values(), *link.extras.values()] if link else []
    return {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "intercept": contents.intercept,
        "memory": contents.memory,
        "missing": contents.missing,
        **contents.forest._asdict(),
        **{
            f"history_{i}": contents.history[name][metric]
            for i, (name, metric) in enumerate(curves)
        },
        **{f"link_{i}": array for i, array in enumerate(link_arrays)},
    }


def _from_arrays(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
    history: History = {}
    for index, (name, metric) in enumerate(header["history"]):
        history.setdefault(name, {})[metric] = arrays[f"history_{index}"]
    link = None
    if described := header["link"]:
        n_hyper = len(described["hyper"])
        link = Link(
            NAMED_LINKS.get(described["name"]),
            {name: arrays[f"link_{i}"] for i, name in enumerate(described["hyper"])},
            {name: arrays[f"link_{n_hyper + i}"] for i, name in enumerate(described["extras"])},
        )
    fields = {name: header[name] for name in _HEADER_FIELDS}
    fields["feature_names"] = fields["feature_names"] and tuple(fields["feature_names"])
    forest = Forest(*(arrays[name] for name in Forest._fields))
    missing = float(arrays["missing"])
    return Contents(
        forest, arrays["intercept"], link, history, arrays["memory"], missing=missing, **fields
    )


def _check(contents: Contents) -> None:
    """Kernels do not check their indices, so nothing may point outside its array."""
    forest, intercept = contents.forest, contents.intercept

    def require(holds: Any, what: str) -> None:
        if not holds:
            raise ValueError(f"it has invalid {what}")

    require(
        intercept.ndim == 1 and intercept.size > 0 and intercept.dtype.char in "fd", "intercepts"
    )
    indices = (forest.sizes, forest.left, forest.feature)
    require(all(array.dtype == np.int32 and array.ndim == 1 for array in indices), "indices")
    require((forest.sizes > 0).all() and len(forest.sizes) % len(intercept) == 0, "tree sizes")
    require(all(field.shape == (forest.starts[-1],) for field in forest[1:]), "node counts")
    require(forest.value.dtype == intercept.dtype and forest.missing_left.dtype == bool, "types")
    require(forest.threshold.dtype in (np.float32, np.float64, np.int64), "thresholds")
    require(np.isfinite(forest.value).all() and np.isfinite(intercept).all(), "values")
    number = np.arange(len(forest.left)) - np.repeat(forest.starts[:-1], forest.sizes)
    in_tree = (forest.left > number) & (forest.left < np.repeat(forest.sizes, forest.sizes) - 1)
    require(((forest.left == 0) | in_tree).all(), "children")
    require(((forest.feature >= 0) & (forest.feature < contents.n_features)).all(), "features")
    n_rounds = len(forest.sizes) // len(intercept)
    require(
        contents.best_iteration is None or contents.best_iteration in range(n_rounds),
        "best_iteration",
    )


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **_to_arrays(contents))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Contents:
    data = Path(path).read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Reading each member whole is what makes zipfile verify its checksum.
            members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
        arrays = {
            name: np.load(io.BytesIO(member), allow_pickle=False)
            for name, member in members.items()
        }
        header = json.loads(arrays["header"].tobytes())
        if header["version"] > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {header['version']}; upgrade jaxboost to read it"
            )
        contents = _from_arrays(header, arrays)
        _check(contents)
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is not a jaxboost model that can be read: {error}") from error
    return contents
