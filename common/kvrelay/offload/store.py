"""Where a tier keeps its blocks. One thread writes and deletes, and another reads."""

from typing import Protocol


class UnusableError(Exception):
    """What is stored under a key is not that block."""


class Store(Protocol):
    name: str
    overhead: int
    """The bytes that a block takes beyond its own."""

    def contents(self) -> dict[bytes, int]:
        """What an earlier run left: each key with its size, oldest first."""

    def write(self, key: bytes, block: bytes) -> None:
        """All or nothing. Raises OSError."""

    def restore(self) -> bool:
        """Starts afresh if the whole store has gone, and says whether it had. Raises OSError."""

    def read(self, key: bytes, size: int) -> bytes:
        """Raises OSError or UnusableError."""

    def delete(self, key: bytes) -> None: ...


class HostStore:
    name = "host"
    overhead = 0

    def __init__(self) -> None:
        self._blocks: dict[bytes, bytes] = {}

    def contents(self) -> dict[bytes, int]:
        return {}

    def write(self, key: bytes, block: bytes) -> None:
        self._blocks[key] = block

    def restore(self) -> bool:
        return False

    def read(self, key: bytes, size: int) -> bytes:
        if (block := self._blocks.get(key)) is None:
            raise UnusableError("it has just been evicted")
        return block

    def delete(self, key: bytes) -> None:
        self._blocks.pop(key, None)
