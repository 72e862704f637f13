"""Which way KV really travels. UCX falls back to TCP silently, and NIXL does not tell."""

import ctypes
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

LANES = ("rdma", "shm", "tcp", "grpc")

_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.
_TCP_INFO = 11


class Transfer(NamedTuple):
    """One read from another worker's pool."""

    source: str
    transport: str
    lane: str
    size: int
    start_ns: int
    end_ns: int

    @property
    def bytes_per_second(self) -> int:
        return round(1e9 * self.size / max(self.end_ns - self.start_ns, 1))


class LaneWatch:
    """Judges one UCX connection, made after this, by whether TCP sockets got a read's bytes."""

    def __init__(self, their_process_space: str) -> None:
        self.lane = "tcp"
        self._direct = "shm" if their_process_space == process_space() else "rdma"
        self._older = set(_tcp_bytes_received())
        self._reads = 0
        self._before: dict[int, int] | None = None

    def before_read(self) -> None:
        """Other traffic can pass for this connection's, so "tcp" is checked now and then."""
        self._reads += 1
        due = self.lane == "tcp" and self._reads.bit_count() == 1
        self._before = _tcp_bytes_received() if due else None

    def after_read(self, size: int) -> None:
        if (before := self._before) is None:
            return
        after = _tcp_bytes_received()
        if not any(after.values()):  # A kernel that keeps no count.
            self.lane = "unknown"
        elif sum(after[each] - before.get(each, 0) for each in after.keys() - self._older) < size:
            self.lane = self._direct


def process_space() -> str:
    """UCX copies straight from a process only on the same host, in the same PID namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/pid')}"


def rdma_devices() -> list[str]:
    """Those that this process can open, which in a container may be none of the host's."""
    return sorted(
        (verbs / "ibdev").read_text().strip()
        for verbs in Path("/sys/class/infiniband_verbs").glob("uverbs*")
        if os.access(f"/dev/infiniband/{verbs.name}", os.R_OK | os.W_OK)
    )


def _tcp_bytes_received() -> dict[int, int]:
    """For each of this process's TCP sockets, by inode."""
    getsockopt, info = ctypes.PyDLL(None).getsockopt, bytearray(_BYTES_RECEIVED.size)
    pointer, received = (ctypes.c_char * len(info)).from_buffer(info), {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        length = ctypes.byref(ctypes.c_uint(len(info)))
        if getsockopt(descriptor, socket.IPPROTO_TCP, _TCP_INFO, pointer, length) == 0:
            try:
                [received[os.fstat(descriptor).st_ino]] = _BYTES_RECEIVED.unpack(info)
            except OSError:  # It has just closed.
                continue
    return received
