"""The cores that a worker computes on: its own, and those that it borrows from idle workers."""

import fcntl
import mmap
import os
from dataclasses import dataclass

SLOTS = 255  # These two are as in cpu/csrc/cores.c, which records who is busy.
_CLAIMS_BYTES = 64 * (SLOTS + 1)
TABLE_BYTES = _CLAIMS_BYTES + SLOTS  # Then a byte for each slot, which `ask_for_time` sets.


class CoreSlot:
    """This process's slot in the table of cores, a file that all workers on a host map.

    A slot is a lock on one byte, so it is free again as soon as its process dies.
    """

    def __init__(self, path: str) -> None:
        """Raises OSError if the file cannot be used."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if (size := os.fstat(descriptor).st_size) not in (0, TABLE_BYTES):
            os.close(descriptor)
            raise OSError(f"it holds {size} bytes of something else")
        os.ftruncate(descriptor, TABLE_BYTES)
        self.number = _lock_a_free_byte(descriptor)
        self.table = mmap.mmap(descriptor, TABLE_BYTES)

    def ask_for_time(self, asking: bool) -> None:
        self.table[_CLAIMS_BYTES + self.number] = asking

    def anyone_asking(self) -> bool:
        return self.table.find(b"\1", _CLAIMS_BYTES) >= 0


@dataclass(frozen=True)
class Cores:
    own: int
    most: int
    """Including borrowed ones. Going above `own` needs a slot."""
    slot: CoreSlot | None = None

    @classmethod
    def exactly(cls, count: int) -> "Cores":
        return cls(count, count)


def _lock_a_free_byte(descriptor: int) -> int:
    for number in range(SLOTS):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):
            continue
        return number
    raise OSError(f"{SLOTS} workers share it already, which is the limit")
