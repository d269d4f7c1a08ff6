"""The model file: a NumPy `.npz` archive with a JSON header. `docs/models.md` describes it."""

import glob
import hashlib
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

from jaxboost.data.categories import CategoryType
from jaxboost.data.schema import DENSE, Schema
from jaxboost.model.contents import ROUND_ARRAYS, Contents, History
from jaxboost.model.link import Link
from jaxboost.model.validity import check_contents
from jaxboost.objectives.links import NAMED_LINKS
from jaxboost.trees.forest import Forest

FORMAT_VERSION = 3

_DRAFT_SUFFIX = "[0-9a-f]" * 32 + ".tmp"
_LONGEST_STEM = 200  # bytes; most file systems allow names of 255

_HEADER_FIELDS = (
    "memory_key",
    "n_parallel",
    "needs_base_margin",
    "best_iteration",
    "stop_reason",
)


def _to_arrays(contents: Contents) -> dict[str, Any]:
    link, schema = contents.link, contents.schema
    curves = [(name, metric) for name, metrics in contents.history.items() for metric in metrics]
    header = {name: getattr(contents, name) for name in _HEADER_FIELDS} | {
        "format": "jaxboost",
        "version": FORMAT_VERSION,
        "history": curves,
        "n_features": schema.n_features,
        "feature_names": schema.names,
        "absent_is_missing": schema.absent_is_missing,
        "categories": list(schema.categories.items()),
        "times": list(schema.times.items()),
        "narrow": schema.narrow,
        "levels": list(schema.levels.items()),
        "category_types": list(schema.category_types.items()),
        "container": schema.container,
        "incomplete": schema.incomplete,
        "needs_integers": schema.needs_integers,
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
        **{name: getattr(contents, name) for name in ROUND_ARRAYS},
        **{f"memory_{i}": array for i, array in enumerate(contents.memory)},
        "missing": schema.missing,
        **contents.forest._asdict(),
        **{
            f"history_{i}": contents.history[name][metric]
            for i, (name, metric) in enumerate(curves)
        },
        **{f"link_{i}": array for i, array in enumerate(link_arrays)},
        **({"link_probe": link.probe} if link and link.probe is not None else {}),
    }


def _digest(arrays: dict[str, Any]) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _from_version_2(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Fill in what it lacks, so that the model predicts and explains as it did."""
    header |= {"levels": [], "category_types": [], "incomplete": []}
    header |= {"container": DENSE, "needs_integers": False}
    arrays["row_weight"] = arrays["cover"]


def _category_type(dtype: str, is_coded: bool, declared: list[Any] | None) -> CategoryType:
    return CategoryType(dtype, is_coded, None if declared is None else tuple(declared))


def _schema(header: dict[str, Any], missing: float) -> Schema:
    names = header["feature_names"]
    return Schema(
        n_features=header["n_features"],
        names=None if names is None else tuple(names),
        missing=missing,
        absent_is_missing=bool(header["absent_is_missing"]),
        categories={index: tuple(values) for index, values in header["categories"]},
        times=dict(header["times"]),
        narrow=tuple(header["narrow"]),
        levels={index: tuple(values) for index, values in header["levels"]},
        category_types={
            index: _category_type(*fields) for index, fields in header["category_types"]
        },
        container=header["container"],
        incomplete=tuple(header["incomplete"]),
        needs_integers=bool(header["needs_integers"]),
    )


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
            probe=arrays.get("link_probe"),
        )
    fields = {name: header[name] for name in _HEADER_FIELDS}
    fields |= {name: arrays[name] for name in ROUND_ARRAYS}
    forest = Forest(*(arrays[name] for name in Forest._fields))
    return Contents(
        forest=forest,
        intercept=arrays["intercept"],
        link=link,
        params_template=jax.tree.map(
            lambda shape: np.broadcast_to(0.0, [*map(int, shape.split())]), header["params"]
        ),
        history=history,
        memory=tuple(arrays[f"memory_{i}"] for i in range(header["memory"])),
        schema=_schema(header, float(arrays["missing"].item())),
        **fields,
    )


def _draft_prefix(target: Path) -> str:
    """How the names of a target's temporary files begin. A long name gives way to its digest."""
    name = os.fsencode(target.name)
    return f".{target.name if len(name) <= _LONGEST_STEM else hashlib.sha256(name).hexdigest()}."


def remove_drafts(path: str | os.PathLike[str]) -> None:
    """Remove the temporary files that were left by processes killed while they saved to `path`.

    No other process may be saving to it now.
    """
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(glob.escape(_draft_prefix(target)) + _DRAFT_SUFFIX):
        draft.unlink(missing_ok=True)


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    """Write a temporary file beside the target and rename it, so that no target is half written."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    draft = target.with_name(f"{_draft_prefix(target)}{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            arrays = _to_arrays(contents)
            np.savez(file, allow_pickle=False, **arrays, digest=_digest(arrays))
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
        if header["version"] < 2:
            raise ValueError(f"it has format version {header['version']}, which no release wrote")
        if not np.array_equal(arrays.pop("digest"), _digest(arrays)):
            raise ValueError("it has been altered since it was saved")
        if header["version"] == 2:
            _from_version_2(header, arrays)
        contents = _from_arrays(header, arrays)
        check_contents(contents)
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        AttributeError,
        MemoryError,
        OverflowError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is not a jaxboost model that can be read: {error}") from error
    return contents
