"""Keeping a bounded number of compiled programs in memory.

The bound matters. XLA maps a few pages for each kernel, so a round takes about a thousand mappings,
and Linux allows a process 65,530.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Program = TypeVar("Program")


class _Entry(Generic[Program]):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.programs: list[Program] = []  # empty until it is made


class Store(Generic[Program]):
    """The programs that were used last. Threads that want the same one wait for one to make it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[Hashable, _Entry[Program]]
        self._entries = collections.OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        entry = self._entries.get(key)
        return entry is not None and bool(entry.programs)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        """Find a program, making it if need be."""
        with self._lock:
            entry = self._entries.pop(key, None) or _Entry()
            self._entries[key] = entry
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        with entry.lock:
            if not entry.programs:
                entry.programs.append(make())
        return entry.programs[0]
