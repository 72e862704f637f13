"""A cache of recent values, bounded in bytes and in time, for use from any thread."""

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

from cachetools import TTLCache

V = TypeVar("V")

_ENTRY_BYTES = 512  # About what a key and its bookkeeping take.


class ExpiringCache(Generic[V]):
    """The least recently used value goes first, and so does any that is unused for `seconds`."""

    def __init__(self, most_bytes: int, seconds: float, size_of: Callable[[V], int]) -> None:
        self._values = TTLCache[Hashable, V](
            most_bytes, seconds, getsizeof=lambda value: size_of(value) + _ENTRY_BYTES
        )
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        with self._lock:
            return int(self._values.currsize)

    def evict_oldest(self) -> None:
        with self._lock, suppress(KeyError):
            self._values.popitem()

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values[key] = value  # Renews its time.
            return value

    def put(self, key: Hashable, value: V) -> None:
        """A value that is larger than the whole cache is not kept."""
        with self._lock, suppress(ValueError):
            self._values[key] = value
