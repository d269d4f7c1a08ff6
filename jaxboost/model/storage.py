"""The model file: a NumPy `.npz` archive with a JSON header. `docs/models.md` describes it."""

import io
import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxboost.model.contents import Contents, History
from jaxboost.model.link import Link
from jaxboost.objectives.links import NAMED_LINKS
from jaxboost.objectives.parameters import flatten
from jaxboost.trees.forest import Forest

FORMAT_VERSION = 2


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
        "memory": len(contents.memory),
        "params": jax.tree.map(
            lambda leaf: " ".join(map(str, np.shape(leaf))), contents.params_template
        ),
        "link": link
        and {"name": link.name, "hyper": list(link.hyper), "extras": list(link.extras)},
    }
    link_arrays = [*link.hyper.values(), *link.extras.values()] if link else []
    return {
        "header": np.frombuffer(json.dumps(header, default=jax.tree.leaves).encode(), np.uint8),
        "intercept": contents.intercept,
        "params": contents.params,
        "momentum": contents.momentum,
        **{f"memory_{i}": array for i, array in enumerate(contents.memory)},
        "missing": contents.missing,
        **contents.forest._asdict(),
        **{
            f"history_{i}": contents.history[name][metric]
            for i, (name, metric) in enumerate(curves)
        },
        **{f"link_{i}": array for i, array in enumerate(link_arrays)},
    }


def _migrate(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    if header["version"] == 1:
        arrays["momentum"] = np.zeros(len(arrays["params"]) - 1, arrays["intercept"].dtype)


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
    return Contents(
        forest=forest,
        intercept=arrays["intercept"],
        link=link,
        params=arrays["params"],
        momentum=arrays["momentum"],
        params_template=jax.tree.map(
            lambda shape: np.broadcast_to(0.0, [*map(int, shape.split())]), header["params"]
        ),
        history=history,
        memory=tuple(arrays[f"memory_{i}"] for i in range(header["memory"])),
        missing=float(arrays["missing"]),
        **fields,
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
    require(forest.value.shape[1:] in ((1,), intercept.shape), "leaves")
    require(contents.params.shape[1:] == flatten(contents.params_template).shape, "loss parameters")
    momentum = contents.momentum
    is_share = (momentum >= 0) & (momentum <= 1)
    require(momentum.shape == (contents.n_rounds,) and is_share.all(), "momentum")
    require(
        (forest.sizes > 0).all()
        and len(forest.sizes) == contents.n_rounds * contents.trees_per_round,
        "tree sizes",
    )
    shapes = {field.shape for field in forest._replace(value=forest.value[:, 0])[1:]}
    require(shapes == {(forest.starts[-1],)}, "node counts")
    require(forest.value.dtype == intercept.dtype and forest.missing_left.dtype == bool, "types")
    require(forest.threshold.dtype in (np.float32, np.float64, np.int64), "thresholds")
    require(np.isfinite(forest.value).all() and np.isfinite(intercept).all(), "values")
    number = np.arange(len(forest.left)) - np.repeat(forest.starts[:-1], forest.sizes)
    in_tree = (forest.left > number) & (forest.left < np.repeat(forest.sizes, forest.sizes) - 1)
    require(((forest.left == 0) | in_tree).all(), "children")
    require(((forest.feature >= 0) & (forest.feature < contents.n_features)).all(), "features")
    require(
        contents.best_iteration is None or contents.best_iteration in range(contents.n_rounds),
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
        _migrate(header, arrays)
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
