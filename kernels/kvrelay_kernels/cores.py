"""The cores that a worker computes on: its own, and those that it borrows from idle neighbours."""

import ctypes
import fcntl
import mmap
import os
from dataclasses import dataclass

SEATS = 255  # These two are as in cpu/csrc/cores.c, which keeps the claims.
_CLAIMS_BYTES = 64 * (SEATS + 1)
BOARD_BYTES = _CLAIMS_BYTES + SEATS  # Then a byte for each seat: whether it is asking for time.


class Seat:
    """This process's place on a board, which is a file that the workers of one host all map.

    A seat is a lock on one byte, so it is free again the moment that its process dies.
    """

    def __init__(self, path: str) -> None:
        """Raises OSError if the file cannot be used."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        if (size := os.fstat(descriptor).st_size) not in (0, BOARD_BYTES):
            os.close(descriptor)
            raise OSError(f"it holds {size} bytes of something else")
        os.ftruncate(descriptor, BOARD_BYTES)
        self.number = _lock_a_free_byte(descriptor)
        self._board = mmap.mmap(descriptor, BOARD_BYTES)
        self.board_address = ctypes.addressof(ctypes.c_char.from_buffer(self._board))

    def ask_for_time(self, asking: bool) -> None:
        self._board[_CLAIMS_BYTES + self.number] = asking

    def anyone_asking(self) -> bool:
        return self._board.find(b"\1", _CLAIMS_BYTES) >= 0


@dataclass(frozen=True)
class Cores:
    own: int
    most: int
    """With borrowed ones. It takes a seat to go above `own`."""
    seat: Seat | None = None

    @classmethod
    def exactly(cls, count: int) -> "Cores":
        return cls(count, count)


def _lock_a_free_byte(descriptor: int) -> int:
    for number in range(SEATS):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):
            continue
        return number
    raise OSError(f"{SEATS} workers share it already, which is the limit")
