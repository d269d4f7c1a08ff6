"""The results file: an SQLite table of finished trials, keyed on all that decides their result.

Results of another loss, other data or other parameters have other keys. They are neither used nor
lost, and a grid can be widened without running any trial twice.
"""

import io
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

KEY_PREFIX = "member "  # the keys of version 0.1.0 are a bare digest

# What is kept of a trial, by name: arrays, and numbers or text, which are read back as arrays.
StoredResult = Mapping[str, Any]


class ResultStore:
    """A results file, which several threads can read and write.

    Attributes:
        has_released_keys: Whether it holds any result that version 0.1.0 wrote.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import sqlite3

        self._lock = threading.Lock()
        try:
            self._file = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise ValueError(f"cannot keep results in {path}: {error}") from error
        try:
            self._file.execute("CREATE TABLE IF NOT EXISTS members_1 (key PRIMARY KEY, arrays)")
            query = "SELECT 1 FROM members_1 WHERE key NOT LIKE ? LIMIT 1"
            self.has_released_keys = bool(self._file.execute(query, [f"{KEY_PREFIX}%"]).fetchall())
        except sqlite3.Error as error:
            self.close()
            raise ValueError(f"{path} is not a results file: {error}") from error

    def read(self, key: str) -> StoredResult | None:
        """Fetch a trial's result, or None if the file lacks it."""
        with self._lock:
            row = self._file.execute("SELECT arrays FROM members_1 WHERE key = ?", [key]).fetchone()
        if row is None:
            return None
        (packed,) = row
        return dict(np.load(io.BytesIO(packed), allow_pickle=False))

    def write(self, key: str, result: StoredResult) -> None:
        """Save a trial's result at once, so that an interrupted study keeps it."""
        packed = io.BytesIO()
        np.savez(packed, allow_pickle=False, **result)
        with self._lock:
            self._file.execute("REPLACE INTO members_1 VALUES (?, ?)", [key, packed.getvalue()])

    def close(self) -> None:
        self._file.close()
