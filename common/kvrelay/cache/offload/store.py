"""The storage behind a cache tier. One thread writes and deletes, and another reads."""

from abc import ABC, abstractmethod


class UnusableError(Exception):
    """The data stored under a key is missing or damaged, or is another block."""


class Store(ABC):
    name: str
    overhead = 0
    """The extra bytes that each stored block takes."""

    def contents(self) -> dict[bytes, int]:
        """The key and size of each block that an earlier run left, in eviction order."""
        return {}

    def restore(self) -> bool:
        """Recreates the store if it was deleted, and returns whether it was. Raises OSError."""
        return False

    @abstractmethod
    def write(self, key: bytes, block: bytes) -> None:
        """Stores the block atomically, or raises OSError."""

    @abstractmethod
    def read(self, key: bytes, size: int) -> bytes:
        """Raises OSError or UnusableError."""

    @abstractmethod
    def delete(self, key: bytes) -> None: ...


class HostStore(Store):
    name = "host"

    def __init__(self) -> None:
        self._blocks: dict[bytes, bytes] = {}

    def write(self, key: bytes, block: bytes) -> None:
        self._blocks[key] = block

    def read(self, key: bytes, size: int) -> bytes:
        if (block := self._blocks.get(key)) is None:
            raise UnusableError("it has just been evicted")
        return block

    def delete(self, key: bytes) -> None:
        self._blocks.pop(key, None)
