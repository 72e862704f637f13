"""Detects a transfer's lane (RDMA, shared memory or TCP), which UCX and NIXL do not report."""

import ctypes
import logging
import os
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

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


def restrict_ucx(required: Collection[str]) -> frozenset[str]:
    """If RDMA is required, disables UCX's other transports. Call it before UCX starts.

    Returns the lanes that are left, or none if UCX may use any. Without RDMA, UCX needs TCP to set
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
    """Finds one UCX connection's lane, from whether our TCP sockets received a read's bytes.

    It errs only towards the slower lane: unrelated traffic can make a read look like TCP.
    """

    def __init__(self, their_process_space: str, only: Collection[str] = ()) -> None:
        """`only` is what `restrict_ucx` returned."""
        self._direct = _lane_without_tcp(their_process_space, only)
        self.lane = self._direct if only else "tcp"
        self._reads = 0
        self._before: dict[int, int] | None = None

    def before_read(self) -> None:
        """Unrelated traffic can cause a false "tcp", so that is rechecked at reads 1, 2, 4, ..."""
        self._reads += 1
        due = self.lane == "tcp" and self._reads.bit_count() == 1
        self._before = _tcp_bytes_received() if due else None

    def after_read(self, size: int) -> None:
        """Every socket counts, since UCX reuses a connection that the peer opened earlier."""
        if (before := self._before) is None:
            return
        after = _tcp_bytes_received()
        if not any(after.values()):  # Some Linux kernels do not count these bytes.
            self.lane = "unknown"
        elif sum(count - before.get(each, 0) for each, count in after.items()) < size:
            self.lane = self._direct


def _lane_without_tcp(their_process_space: str, only: Collection[str]) -> str:
    ours = process_space()
    same_host = their_process_space.partition("/")[0] == ours.partition("/")[0]
    if set(only) == {"rdma"} or (not same_host and rdma_devices()):
        return "rdma"
    # Two containers on one host may use shared memory, CUDA IPC or RDMA. If all are allowed, the
    # lane is reported as shared memory, which claims the least.
    if same_host and (only or their_process_space == ours or not rdma_devices()):
        return "shm"
    return "unknown"


def process_space() -> str:
    """UCX copies straight from a process only on the same host, in the same PID namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/pid')}"


def rdma_devices() -> list[str]:
    """The RDMA devices that this process can open. A container may have none of the host's."""
    return sorted(
        (verbs / "ibdev").read_text().strip()
        for verbs in Path("/sys/class/infiniband_verbs").glob("uverbs*")
        if os.access(f"/dev/infiniband/{verbs.name}", os.R_OK | os.W_OK)
    )


def _tcp_bytes_received() -> dict[int, int]:
    """The bytes that each of this process's TCP sockets has received, by inode."""
    getsockopt, info = ctypes.PyDLL(None).getsockopt, bytearray(_BYTES_RECEIVED.size)
    pointer, received = (ctypes.c_char * len(info)).from_buffer(info), {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        length = ctypes.byref(ctypes.c_uint(len(info)))
        if getsockopt(descriptor, socket.IPPROTO_TCP, _TCP_INFO, pointer, length) == 0:
            with suppress(OSError):  # The socket may have just been closed.
                [received[os.fstat(descriptor).st_ino]] = _BYTES_RECEIVED.unpack(info)
    return received
