"""A worker's other ranks, as the first sees them: processes that repeat each of its steps."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import numpy as np
import orjson

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.collectives import host_rendezvous, join_ranks
from kvrelay.engine.footprint import Footprint
from kvrelay.engine.runner import Step
from kvrelay.engine.scheduler import Capacity
from kvrelay.engine.settings import EngineSettings
from kvrelay_kernels.batch import FIELDS, Rows
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.shared_memory import shared_zeros

log = logging.getLogger(__name__)

BLAME_SECONDS = 2.0


class Followers:
    """Their slices of the pool are this process's memory too, so it alone does every transfer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        tier: str,
        footprint: Footprint,
        capacity: Capacity,
    ) -> None:
        self.caches: list[KvCache] = []
        self._footprint = footprint
        self._rendezvous = host_rendezvous(settings.dist_port)
        self._connections: list[Connection] = []
        orders = {
            "folder": str(checkpoint.folder),
            "settings": {f.name: getattr(settings, f.name) for f in fields(EngineSettings)},
            "tier": tier,
            "capacity": capacity,
            "port": self._rendezvous.port,
        }
        folder, _, number = (settings.cores_file or "").rpartition("/")
        board = [int(number)] if folder == "/dev/fd" else []
        for rank, device in zip(footprint.ranks[1:], footprint.devices[1:], strict=True):
            memory, ticket = shared_zeros(footprint.pool_bytes(rank, capacity), device)
            self.caches.append(footprint.cache_over(memory, rank))
            own = orders | {"rank": rank.number, "ticket": tuple(ticket)}
            self._start(rank.number, orjson.dumps(own), [*board, *ticket.descriptors])

    def join(self) -> None:
        """Returns once every rank has loaded its slice."""
        with blaming_the_first_to_fail():
            join_ranks(self._rendezvous, self._footprint.ranks[0], self._footprint.devices[0])

    def send(self, step: Step) -> None:
        arrays = [np.array(step.copies, np.int32), *step.rows, *step.outputs]
        message = np.concatenate(
            [[a.size for a in arrays], *(a.ravel() for a in arrays)], dtype="i"
        )
        for connection in self._connections:
            connection.send_bytes(message.tobytes())

    def _start(self, number: int, orders: bytes, descriptors: list[int]) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvrelay.engine.follower", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # It ends when this closes, however we end.
                pass_fds=[theirs.fileno(), *descriptors],
                process_group=0,  # Ctrl-C is for the first rank, which drains.
            )
        threading.Thread(target=_end_with, args=(number, process, ours), daemon=True).start()
        ours.send_bytes(orders)
        self._connections.append(ours)


def receive_step(connection: Connection) -> Step:
    sizes, rest = np.split(np.frombuffer(connection.recv_bytes(), np.int32), [5])
    copies, rows, blocks, outputs, output_blocks, _ = np.split(rest, sizes.cumsum())
    return Step(
        copies.reshape(-1, 2).tolist(),
        Rows(rows.reshape(FIELDS, -1), blocks),
        Rows(outputs.reshape(FIELDS, -1), output_blocks),
    )


@contextmanager
def blaming_the_first_to_fail() -> Iterator[None]:
    """When a rank dies, the others' collectives fail. Its own cause should be the one logged."""
    try:
        yield
    except (RuntimeError, ConnectionError):
        time.sleep(BLAME_SECONDS)
        raise


def _end_with(number: int, process: subprocess.Popen[bytes], connection: Connection) -> None:
    """A follower speaks only to give its last words."""
    cause = ""
    with suppress(EOFError, OSError):
        cause = connection.recv_bytes().decode()
    if not cause:
        code = process.wait()
        cause = (
            f"it was ended by {signal.Signals(-code).name}"
            if code < 0
            else f"it exited with {code}"
        )
    log.critical("rank %d (pid %d) is lost, so this worker ends: %s", number, process.pid, cause)
    os._exit(1)
