"""What the leader and the other ranks have in common: a worker lives and dies as one."""

import ipaddress
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NoReturn, Self

import orjson

from kvrelay.distributed.link import Link, LinkError
from kvrelay.distributed.rank import rank_name
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.errors import gpu_failure
from kvrelay_proto.v1.ranks_pb2 import RankMessage

log = logging.getLogger(__name__)

JOIN_SECONDS, JOIN_LOG_SECONDS = 3600, 30
# A lost rank first shows as a closed connection or a failed collective. These waits let the rank
# that knows the cause report it.
CLOSED_WAIT_SECONDS, ERROR_WAIT_SECONDS = 0.2, 2.0
PARTING_SECONDS = 0.5


def check_meeting_place(settings: EngineSettings) -> None:
    """A name may not resolve yet, or only on some hosts, so any but localhost counts as exposed."""
    host = settings.meeting_place[0]
    if not (settings.trusted_network or is_loopback_literal(host)):
        raise StartupError(
            f"--dist-address is {settings.dist_address!r}, which is beyond loopback, and ranks "
            "neither authenticate nor encrypt what they exchange. Give --trusted-network on every "
            "host if everyone who can reach their ports is trusted"
        )


def is_loopback_literal(host: str) -> bool:
    with suppress(ValueError):
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    return False


class Member:
    """Leaving it as a context manager ends every rank, and an error there is given as the cause."""

    def __init__(self, rank: int) -> None:
        self.name = rank_name(rank, os.getpid(), socket.gethostname())
        self._links: dict[int, Link] = {}
        self._children: list[subprocess.Popen[bytes]] = []
        self._leaving = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.fail(error)
        self._leave("")

    def start_local_ranks(
        self, settings: EngineSettings, role: str, backend: str, checkpoint: Checkpoint
    ) -> None:
        """For the first rank on a host. The others there join the leader as any rank does."""
        if checkpoint.hub_name:  # They must load the same commit, even if its branch moves on.
            settings = replace(settings, revision=checkpoint.folder.name)
        folder, _, number = (settings.cores_file or "").rpartition("/")
        for local in range(1, settings.ranks_per_node):
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvrelay.worker.local_rank"],
                stdin=subprocess.PIPE,  # It exits when this closes, even if we crash.
                pass_fds=[int(number)] if folder == "/dev/fd" else [],  # An inherited cores file.
                process_group=0,  # Ctrl-C must reach only this process, or it would count twice.
                bufsize=0,
            )
            assert child.stdin
            child.stdin.write(orjson.dumps([asdict(settings), role, backend, local]) + b"\n")
            self._children.append(child)
            rank = settings.node_rank * settings.ranks_per_node + local
            in_background(self._watch_child, rank, child)

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, RuntimeError | ConnectionError):  # As a collective raises.
            time.sleep(ERROR_WAIT_SECONDS)
        if of_gpu := gpu_failure(error):
            error = StartupError(of_gpu)
        is_bug = isinstance(error, Exception) and not isinstance(error, StartupError)
        reason = (
            f"{type(error).__name__}: {error}" if is_bug else str(error) or "it was interrupted"
        )
        self.end(f"{self.name} failed, so this worker ends: {reason}", error if is_bug else None)

    def lose(self, name: str, reason: object) -> NoReturn:
        time.sleep(CLOSED_WAIT_SECONDS)
        self.end(f"{name} is lost, so this worker ends: {reason}")

    def end(self, cause: str, bug: BaseException | None = None) -> NoReturn:
        """Ends the process from any thread, with no cause if the worker has drained."""
        self._leave(cause, bug)
        os._exit(1 if cause else 0)

    def _follow(
        self,
        name: str,
        link: Link,
        beat: Callable[[], RankMessage.Beat],
        handle: Callable[[RankMessage], None],
    ) -> NoReturn:
        try:
            while not (message := link.receive(beat)).HasField("end"):
                handle(message)
        except LinkError as error:
            self.lose(name, error)
        except Exception as error:  # A beat asks the GPU, which may have failed.
            self.fail(error)
        self.end(message.end.cause)

    def _leave(self, cause: str, bug: BaseException | None = None) -> None:
        self._leaving.acquire()  # It is never released, so only the first cause is reported.
        if cause:
            log.critical("%s", cause, exc_info=bug)
        parting, deadline = (
            RankMessage(end=RankMessage.End(cause=cause)),
            time.monotonic() + PARTING_SECONDS,
        )
        for sending in [in_background(link.send, parting) for link in list(self._links.values())]:
            sending.join(max(deadline - time.monotonic(), 0))
        for child in self._children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(deadline - time.monotonic(), 0))
            child.kill()  # It may be frozen.

    def _watch_child(self, rank: int, child: subprocess.Popen[bytes]) -> None:
        name = rank_name(rank, child.pid, socket.gethostname())
        if (code := child.wait()) < 0:
            ended_by = signal.Signals(-code).name
            self.end(f"{name} is lost, so this worker ends: it was ended by {ended_by}")
        if code:
            self.lose(name, f"it exited with {code}")


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread
