"""The leader's (rank 0's) handle on the other ranks: processes that run each of its steps too."""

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

from kvrelay.cache.specs import Capacity
from kvrelay.distributed.collectives import join_ranks, start_store
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.runner import Step
from kvrelay.engine.settings import EngineSettings
from kvrelay.layers.media import MEDIA_FIELDS
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay_kernels.batch import FIELDS
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.shared_memory import shared_zeros

log = logging.getLogger(__name__)

CAUSE_WAIT_SECONDS = 2.0


class Followers:
    """The leader maps the followers' shards of the KV pool, so it does every transfer itself."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        backend: str,
        profile: MemoryProfile,
        capacity: Capacity,
    ) -> None:
        self.caches: list[KvCache] = []
        self._profile = profile
        self._store = start_store(settings.dist_port)
        self._connections: list[Connection] = []
        setup = {
            "model": str(checkpoint.gguf.paths[0] if checkpoint.gguf else checkpoint.folder),
            "settings": {f.name: getattr(settings, f.name) for f in fields(EngineSettings)},
            "backend": backend,
            "capacity": capacity,
            "port": self._store.port,
        }
        folder, _, number = (settings.cores_file or "").rpartition("/")
        # A cores file that was inherited as a descriptor must be passed on to each follower.
        cores_fd = [int(number)] if folder == "/dev/fd" else []
        for rank, device in zip(profile.ranks[1:], profile.devices[1:], strict=True):
            memory, handle = shared_zeros(profile.pool_bytes(rank, capacity), device)
            self.caches.append(profile.cache_over(memory, rank))
            own = setup | {"rank": rank.number, "memory": tuple(handle)}
            self._start(rank.number, orjson.dumps(own), [*cores_fd, *handle.descriptors])

    def join(self) -> None:
        """Returns once every rank has loaded its slice."""
        with waiting_for_the_cause():
            join_ranks(self._store.port, self._profile.ranks[0], self._profile.devices[0])

    def send(self, step: Step) -> None:
        arrays = step[:-1]
        header = [step.drafts, *(each.shape[1] for each in arrays)]
        message = np.concatenate([header, *(each.ravel() for each in arrays)], dtype="i")
        for connection in self._connections:
            connection.send_bytes(message.tobytes())

    def _start(self, number: int, setup: bytes, descriptors: list[int]) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvrelay.distributed.follower", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # The follower exits when this closes, even if we crash.
                pass_fds=[theirs.fileno(), *descriptors],
                process_group=0,  # Ctrl-C must reach only the leader, which drains the worker.
            )
        threading.Thread(target=_end_with, args=(number, process, ours), daemon=True).start()
        ours.send_bytes(setup)
        self._connections.append(ours)


def receive_step(connection: Connection) -> Step:
    heights = np.array([2, 2, FIELDS, FIELDS, 2, MEDIA_FIELDS, 1])  # Of each array in `Step`.
    message = np.frombuffer(bytearray(connection.recv_bytes()), np.int32)
    [drafts], widths, rest = np.split(message, [1, 1 + len(heights)])
    flat = np.split(rest, (heights * widths).cumsum()[:-1])
    return Step._make([*map(np.reshape, flat, zip(heights, widths, strict=True)), bool(drafts)])


@contextmanager
def waiting_for_the_cause() -> Iterator[None]:
    """Delays a collective's error, so that the failure of the rank that caused it is logged."""
    try:
        yield
    except (RuntimeError, ConnectionError):
        time.sleep(CAUSE_WAIT_SECONDS)
        raise


def _end_with(number: int, process: subprocess.Popen[bytes], connection: Connection) -> None:
    """A follower writes to this pipe only to report the error that ends it."""
    cause = ""
    with suppress(EOFError, OSError):
        cause = connection.recv_bytes().decode()
    if not cause and (code := process.wait()) < 0:
        cause = f"it was ended by {signal.Signals(-code).name}"
    cause = cause or f"it exited with {process.returncode}"
    log.critical("rank %d (pid %d) is lost, so this worker ends: %s", number, process.pid, cause)
    os._exit(1)
