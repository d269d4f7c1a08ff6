"""A folder of compiled programs, which later processes reuse.

It is only ever a short cut. An entry that is missing, damaged or cannot be written is a miss, and
processes that share the folder see each entry whole or not at all.
"""

import contextlib
import hashlib
import itertools
import os
import stat
import tempfile
from pathlib import Path

MAX_BYTES = 512 << 20

_SUFFIX = ".jaxboost"
_CHECKSUM_BYTES = 32
_WRITES_PER_PRUNING = 32

_n_writes = itertools.count()


def _folder() -> Path | None:
    """Find the folder; None if the cache is turned off, or cannot be used."""
    chosen = os.environ.get("JAXBOOST_CACHE_DIR")
    if chosen == "":
        return None
    try:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = Path(chosen or Path(caches, "jaxboost")).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder


def _is_trusted(status: os.stat_result) -> bool:
    """Check that only this user can have written a file, since an entry is machine code."""
    if not hasattr(os, "getuid"):
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    """Read an entry, or return None."""
    folder = _folder()
    if folder is None:
        return None
    path = folder / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            payload = file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that pruning spares it
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Store an entry if possible, and now and then drop those that were used longest ago."""
    folder = _folder()
    if folder is None:
        return
    with contextlib.suppress(OSError):
        # A draft that a killed process leaves has the same suffix, and so is pruned in time.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(key, payload) + payload)
        os.replace(draft, folder / (key + _SUFFIX))
    if next(_n_writes) % _WRITES_PER_PRUNING == 0:
        _prune(folder)


def _prune(folder: Path) -> None:
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may be pruning too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    n_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        n_bytes += size
        if n_bytes > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
