"""The cores that a worker computes on: its own, and those that it borrows from idle workers."""

import fcntl
import mmap
import os
from dataclasses import dataclass

SLOTS = 255  # These two are as in cpu/csrc/cores.c, which records who is busy.
_CLAIMS_BYTES = 64 * (SLOTS + 1)
TABLE_BYTES = _CLAIMS_BYTES + SLOTS  # Then a byte for each slot, which `ask_for_time` sets.
_TABLE_STRIDE = 1 << 16  # A mapping starts at a page, and none is larger than this.


class CoreSlot:
    """This process's slot in the table of cores, a file that all workers on a host map.

    A slot is a lock on one byte, so it is free again as soon as its process dies.
    On a host with several NUMA domains the slots go to each in turn, and each has its own table.
    """

    def __init__(self, path: str, domains: int = 1) -> None:
        """Raises OSError if the file cannot be used."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if (size := os.fstat(descriptor).st_size) and size % _TABLE_STRIDE != TABLE_BYTES:
            os.close(descriptor)
            raise OSError(f"it holds {size} bytes of something else")
        # Writing only ever lengthens the file, so no other worker's table is cut off.
        os.pwrite(descriptor, b"\0", (domains - 1) * _TABLE_STRIDE + TABLE_BYTES - 1)
        self.number = _lock_a_free_byte(descriptor)
        self.domain = self.number % domains
        self.table = mmap.mmap(descriptor, TABLE_BYTES, offset=self.domain * _TABLE_STRIDE)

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
