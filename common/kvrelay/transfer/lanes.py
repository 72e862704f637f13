"""Which way KV really travels. UCX falls back to TCP silently, and NIXL does not tell."""

import ctypes
import logging
import os
import socket
import struct
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

LANES = ("rdma", "shm", "tcp", "grpc")

# Each lane's transports and their aliases, as UCX_TLS names them.
_TRANSPORTS = {
    "rdma": "ib rc rc_v rc_x rc_verbs rc_mlx5 dc dc_x dc_mlx5 ud ud_v ud_x ud_verbs ud_mlx5 srd",
    "shm": "sm shm mm posix sysv cma knem xpmem cuda cuda_ipc",
}
_WITHIN_A_PROCESS = ("self", "cuda_copy", "gdr_copy")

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


def restrict_ucx(required: Collection[str]) -> frozenset[str]:
    """Where RDMA is required, takes the other transports away from UCX, before it starts.

    Returns the lanes that are left, or none if UCX may use any. Without RDMA it needs TCP to set
    up its connections, so a requirement of shared memory alone is checked by `LaneWatch` instead.
    """
    if "rdma" not in required or "tcp" in required or not rdma_devices():
        return frozenset()
    lanes = [lane for lane in _TRANSPORTS if lane in required]
    allowed = {name for lane in lanes for name in _TRANSPORTS[lane].split()}
    chosen = os.environ.get("UCX_TLS")
    if not chosen or not set(chosen.split(",")) <= {*allowed, *_WITHIN_A_PROCESS}:
        # NIXL insists on cuda_copy wherever the host has a GPU.
        ours = "ib,self,cuda_copy" + ",sm,cuda_ipc" * ("shm" in lanes)
        if chosen:
            log.warning("UCX_TLS=%s allows more than --require-lane, so it is now %s", chosen, ours)
        os.environ["UCX_TLS"] = ours
    return frozenset(lanes)


class LaneWatch:
    """The lane of one UCX connection. Where UCX may use TCP, its sockets' counters show if it did.

    A doubt never comes out as a better lane: other traffic can only make a read look like TCP.
    """

    def __init__(self, their_process_space: str, only: Collection[str] = ()) -> None:
        """`only` is what `restrict_ucx` returned."""
        self._direct = _lane_without_tcp(their_process_space, only)
        self.lane = self._direct if only else "tcp"
        self._reads = 0
        self._before: dict[int, int] | None = None

    def before_read(self) -> None:
        """Other traffic can pass for this connection's, so "tcp" is checked now and then."""
        self._reads += 1
        due = self.lane == "tcp" and self._reads.bit_count() == 1
        self._before = _tcp_bytes_received() if due else None

    def after_read(self, size: int) -> None:
        """Every socket counts, since UCX reuses a connection that the peer opened earlier."""
        if (before := self._before) is None:
            return
        after = _tcp_bytes_received()
        if not any(after.values()):  # A kernel that keeps no count.
            self.lane = "unknown"
        elif sum(count - before.get(each, 0) for each, count in after.items()) < size:
            self.lane = self._direct


def _lane_without_tcp(their_process_space: str, only: Collection[str]) -> str:
    ours = process_space()
    same_host = their_process_space.partition("/")[0] == ours.partition("/")[0]
    if set(only) == {"rdma"} or (not same_host and rdma_devices()):
        return "rdma"
    # Two containers on one host may use shared memory, CUDA IPC or RDMA. If all are allowed, it
    # is named for the lesser.
    if same_host and (only or their_process_space == ours or not rdma_devices()):
        return "shm"
    return "unknown"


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
