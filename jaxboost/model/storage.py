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
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxboost.data.categories import Category, CategoryType
from jaxboost.data.schema import DENSE, Schema
from jaxboost.model.contents import Contents, History
from jaxboost.model.link import Link
from jaxboost.model.validity import check_contents
from jaxboost.objectives.links import NAMED_LINKS
from jaxboost.trees.forest import Forest

FORMAT_VERSION = 3

_DRAFT_SUFFIX = "[0-9a-f]" * 32 + ".tmp"
_LONGEST_STEM = 200  # bytes; most file systems allow names of 255

Header: TypeAlias = dict[str, Any]  # as JSON has it, and not yet checked
Arrays: TypeAlias = dict[str, np.ndarray]

# What a damaged or foreign file can raise while it is read.
_READ_ERRORS = (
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
)


def _shape_as_text(leaf: np.ndarray) -> str:
    """Write a shape as "2 3", since JAX would take a list of sizes for a part of the pytree."""
    return " ".join(map(str, np.shape(leaf)))


def _zeros_of_shape(text: str) -> np.ndarray:
    """Undo `_shape_as_text`, with an array that takes no memory whatever size a file claims."""
    return np.broadcast_to(0.0, [int(size) for size in text.split()])


def _to_header(contents: Contents) -> Header:
    """Return all that is not an array, and the names of the arrays that the file numbers."""
    schema = contents.schema
    link = contents.link
    curves = [(name, metric) for name, metrics in contents.history.items() for metric in metrics]
    link_header = None
    if link:
        link_header = {"name": link.name, "hyper": list(link.hyper), "extras": list(link.extras)}
    return {
        "memory_key": contents.memory_key,
        "n_parallel": contents.n_parallel,
        "needs_base_margin": contents.needs_base_margin,
        "best_iteration": contents.best_iteration,
        "stop_reason": contents.stop_reason,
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
        "params": jax.tree.map(_shape_as_text, contents.params_template),
        "link": link_header,
    }


def _to_arrays(contents: Contents) -> Arrays:
    """Return the members of the archive, apart from their digest."""
    header = _to_header(contents)
    # A container in `params` that JSON does not know is written as the list of its leaves.
    header_text = json.dumps(header, default=jax.tree.leaves)
    arrays = {
        "header": np.frombuffer(header_text.encode(), np.uint8),
        "intercept": contents.intercept,
        "params": contents.params,
        "momentum": contents.momentum,
        "drops": contents.drops,
        "kept_shares": contents.kept_shares,
        "weights": contents.weights,
    }
    for index, array in enumerate(contents.memory):
        arrays[f"memory_{index}"] = array
    arrays["missing"] = np.asarray(contents.schema.missing)
    arrays |= contents.forest._asdict()
    for index, (name, metric) in enumerate(header["history"]):
        arrays[f"history_{index}"] = contents.history[name][metric]
    if link := contents.link:
        for index, array in enumerate([*link.hyper.values(), *link.extras.values()]):
            arrays[f"link_{index}"] = array
        if link.probe is not None:
            arrays["link_probe"] = link.probe
    return arrays


def _digest(arrays: Arrays) -> np.ndarray:
    """Return the SHA-256 of the arrays' names, types, shapes and bytes."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _from_version_2(header: Header, arrays: Arrays) -> None:
    """Fill in what a file of format 2 lacks, so that the model predicts and explains as it did."""
    header |= {"levels": [], "category_types": [], "incomplete": []}
    header |= {"container": DENSE, "needs_integers": False}
    arrays["row_weight"] = arrays["cover"]


def _category_type(dtype: str, is_coded: bool, declared: list[Category] | None) -> CategoryType:
    return CategoryType(dtype, is_coded, None if declared is None else tuple(declared))


def _read_schema(header: Header, missing: float) -> Schema:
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


def _read_link(header: Header, arrays: Arrays) -> Link | None:
    """Return the link, which has no function if it was a user's."""
    link_header = header["link"]
    if not link_header:
        return None
    hyper_names = enumerate(link_header["hyper"])
    extra_names = enumerate(link_header["extras"], start=len(link_header["hyper"]))
    return Link(
        function=NAMED_LINKS.get(link_header["name"]),
        hyper={name: arrays[f"link_{index}"] for index, name in hyper_names},
        extras={name: arrays[f"link_{index}"] for index, name in extra_names},
        probe=arrays.get("link_probe"),
    )


def _from_arrays(header: Header, arrays: Arrays) -> Contents:
    """Undo `_to_arrays`."""
    history: History = {}
    for index, (name, metric) in enumerate(header["history"]):
        history.setdefault(name, {})[metric] = arrays[f"history_{index}"]
    return Contents(
        forest=Forest(**{name: arrays[name] for name in Forest._fields}),
        intercept=arrays["intercept"],
        link=_read_link(header, arrays),
        params=arrays["params"],
        momentum=arrays["momentum"],
        drops=arrays["drops"],
        kept_shares=arrays["kept_shares"],
        weights=arrays["weights"],
        n_parallel=header["n_parallel"],
        params_template=jax.tree.map(_zeros_of_shape, header["params"]),
        history=history,
        memory=tuple(arrays[f"memory_{index}"] for index in range(header["memory"])),
        memory_key=header["memory_key"],
        schema=_read_schema(header, float(arrays["missing"].item())),
        needs_base_margin=header["needs_base_margin"],
        best_iteration=header["best_iteration"],
        stop_reason=header["stop_reason"],
    )


def _draft_prefix(target: Path) -> str:
    """Return how a target's temporary files' names begin. A long name gives way to its digest."""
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


def _parse(data: bytes) -> Contents:
    """Return the checked contents of a model file's bytes."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        # Reading each member whole is what makes zipfile verify its checksum.
        members = {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}
    arrays = {
        name: np.load(io.BytesIO(member), allow_pickle=False) for name, member in members.items()
    }
    header = json.loads(arrays["header"].tobytes())
    version = header["version"]
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}; upgrade jaxboost to read it")
    if version < 2:
        raise ValueError(f"it has format version {version}, which no release wrote")
    saved_digest = arrays.pop("digest")
    if not np.array_equal(saved_digest, _digest(arrays)):
        raise ValueError("it has been altered since it was saved")
    if version == 2:
        _from_version_2(header, arrays)
    contents = _from_arrays(header, arrays)
    check_contents(contents)
    return contents


def read(path: str | os.PathLike[str]) -> Contents:
    """Read a model file. Whatever is wrong with its contents is raised as a `ValueError`."""
    data = Path(path).read_bytes()
    try:
        return _parse(data)
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is not a jaxboost model that can be read: {error}") from error
