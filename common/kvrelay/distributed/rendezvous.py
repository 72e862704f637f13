"""Where a worker's ranks tell each other things as they start, and form their process group."""

import os
import socket
import time
from collections.abc import Sequence
from typing import Any

import orjson
import psutil
import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore, TCPStore  # Only here do they have types.

from kvrelay.distributed.collectives import COLLECTIVE_TIMEOUT, neighbours
from kvrelay.distributed.rank import Rank, rank_name
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import listen

LOADING_SECONDS = 24 * 3600  # The slowest rank may have to download the model first.
POLL_SECONDS = 0.02


def start_store(host: str) -> TCPStore:
    """On a free port of that address. torch's own socket would listen on every interface."""
    listening = listen(host, 0, "--dist-address")
    port, descriptor = listening.getsockname()[1], listening.detach()
    return TCPStore(
        host, port, is_master=True, timeout=COLLECTIVE_TIMEOUT, master_listen_fd=descriptor
    )


class Rendezvous:
    """Values are bytes or JSON, so nothing that arrives here is unpickled."""

    def __init__(self, host: str, port: int, rank: Rank, per_node: int, reached_by: str) -> None:
        """`host` and `port` are the store's. `reached_by` is this rank's address towards it."""
        self._store, self._rank = TCPStore(host, port, timeout=COLLECTIVE_TIMEOUT), rank
        own_name = rank_name(rank.index, os.getpid(), socket.gethostname())
        every = self.exchange("hello", [own_name, host])
        self.names: list[str] = [name for name, _ in every]
        # The leader's name may stand for loopback on its own host, so ask a rank on another.
        is_asked = rank.index < per_node < len(every)
        self.address: str = every[per_node][1] if is_asked else reached_by
        """The one at which the other ranks reach this one."""
        self._spans_hosts = per_node < len(every)

    def publish(self, topic: str, value: bytes) -> None:
        self._store.set(f"{topic}/{self._rank.index}", value)  # type: ignore[arg-type]

    def withdraw(self, topic: str) -> None:
        self._store.delete_key(f"{topic}/{self._rank.index}")

    def collect(self, topic: str) -> Sequence[bytes]:
        """Waits for every rank's value. It polls, so that signals are handled meanwhile."""
        keys = [f"{topic}/{each.index}" for each in self._rank.world()]
        deadline = time.monotonic() + LOADING_SECONDS
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                raise StartupError(f"another rank has not loaded in {LOADING_SECONDS} s")
            time.sleep(POLL_SECONDS)
        return [self._store.get(key) for key in keys]

    def exchange(self, topic: str, value: object) -> list[Any]:
        self.publish(topic, orjson.dumps(value))
        return list(map(orjson.loads, self.collect(topic)))

    def connect(self, device: torch.device) -> None:
        """Forms the process groups. Across hosts, a user's own choice of interface stands."""
        rank, on_gpu = self._rank, device.type == "cuda"
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if not (self._spans_hosts and os.environ.get(variable)):
                os.environ[variable] = _interface_of(self.address)
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=PrefixStore("torch", self._store),
            rank=rank.index,
            world_size=rank.of * rank.stages,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        for count in sorted({rank.of, rank.in_expert_group.of} - {1}):
            neighbours(count)


def _interface_of(address: str) -> str:
    if address.startswith("127."):
        address = "127.0.0.1"  # The loopback interface lists only this one of its addresses.
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise StartupError(
        f"the other ranks reach this host as {address}, which none of its interfaces has: "
        "--dist-address must lead straight to the first host, with no proxy or NAT between"
    )
