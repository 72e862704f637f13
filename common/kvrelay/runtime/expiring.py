"""A cache of recent values, bounded in bytes and in time, for use from any thread.

A long chat makes over a hundred look-ups, so this is an OrderedDict and not a slower library.
"""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

V = TypeVar("V")

ENTRY_BYTES = 512  # About what a key and its bookkeeping take.

_caches: "weakref.WeakSet[ExpiringCache[Any]]" = weakref.WeakSet()


@dataclass(slots=True)
class _Entry(Generic[V]):
    value: V
    size: int
    used_at: float


class ExpiringCache(Generic[V]):
    """The least recently used value goes first, and so does any that is unused for `seconds`."""

    def __init__(self, most_bytes: int, seconds: float, size_of: Callable[[V], int]) -> None:
        self._most_bytes, self._seconds, self._size_of = most_bytes, seconds, size_of
        self._entries = OrderedDict[Hashable, _Entry[V]]()  # The least recently used is first.
        self._size = 0
        self._lock = threading.Lock()
        _caches.add(self)

    @property
    def size(self) -> int:
        self.drop_expired()
        return self._size

    def drop_expired(self) -> None:
        with self._lock:
            self._shrink_to(self._most_bytes)

    def evict_oldest(self) -> None:
        with self._lock:
            self._shrink_to(self._size - 1)

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            entry, now = self._entries.get(key), time.monotonic()
            if entry is None or now - entry.used_at >= self._seconds:
                return None
            self._entries.move_to_end(key)
            entry.used_at = now
            return entry.value

    def put(self, key: Hashable, value: V) -> None:
        """A value that is larger than the whole cache is not kept."""
        size = self._size_of(value) + ENTRY_BYTES
        with self._lock:
            if replaced := self._entries.pop(key, None):
                self._size -= replaced.size
            if size <= self._most_bytes:
                self._shrink_to(self._most_bytes - size)
                self._entries[key] = _Entry(value, size, time.monotonic())
                self._size += size

    def _shrink_to(self, most_bytes: int) -> None:
        """It also drops all that has expired."""
        long_ago = time.monotonic() - self._seconds
        while (oldest := next(iter(self._entries.values()), None)) and (
            self._size > most_bytes or oldest.used_at <= long_ago
        ):
            self._entries.popitem(last=False)
            self._size -= oldest.size


def drop_all_expired() -> None:
    """Call it now and then, or callers' text would stay in any cache that is no longer used."""
    for cache in list(_caches):
        cache.drop_expired()
