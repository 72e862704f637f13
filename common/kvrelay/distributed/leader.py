"""Rank 0's hold on the other ranks: it admits them, sends them each step, and watches them."""

import asyncio
import logging
import os
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kvrelay.distributed import echo
from kvrelay.distributed.link import Link, LinkError
from kvrelay.distributed.member import (
    JOIN_LOG_SECONDS,
    JOIN_SECONDS,
    Member,
    check_meeting_place,
    in_background,
    is_loopback_literal,
)
from kvrelay.distributed.rank import rank_name
from kvrelay.distributed.rendezvous import Rendezvous, start_store
from kvrelay.distributed.traits import difference, traits_of
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.step import Step
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.loaders import first_rank
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import is_loopback, join_address, listen
from kvrelay.runtime.tasks import StopSignals, first_of, until
from kvrelay_proto.v1.ranks_pb2 import RankMessage
from kvrelay_proto.v1.worker_pb2 import MeasureLinksResponse

log = logging.getLogger(__name__)

MOST_GREETINGS = 64  # Connections that have yet to say which rank they are.
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Leader(Member):
    def __init__(self, settings: EngineSettings, signals: StopSignals) -> None:
        """It only checks its port. A rank that connected before `gather` would wait in vain."""
        super().__init__(0)
        check_meeting_place(settings)
        host, port = settings.meeting_place
        if settings.nnodes > 1 and not is_loopback_literal(host):
            if is_loopback(settings.host):
                raise StartupError(
                    f"--host is {settings.host!r}, but ranks on other hosts read KV through it: "
                    "give this host's address, or 0.0.0.0"
                )
            # Our own name may not resolve yet, or may stand for loopback here.
            host = settings.host if settings.host in _EVERYWHERE else host
        flag = "--dist-address" if settings.dist_address else "--dist-port"
        self._listen = partial(listen, host, port, flag)
        self._listen().close()
        self._store = start_store(host)
        self._host, self._settings, self._signals = _EVERYWHERE.get(host, host), settings, signals
        self.lease_id = secrets.token_hex(16)
        self.hellos = {0: RankMessage.Hello(host=socket.gethostname(), pid=os.getpid())}
        self._beats: dict[int, RankMessage.Beat] = {}
        self._admitting, self._greetings = threading.Lock(), threading.Semaphore(MOST_GREETINGS)
        self._echoes, self._echoed = queue.SimpleQueue[float](), 0
        self.is_echoing = False
        self._loop = asyncio.get_running_loop()

    async def gather(self, role: str, backend: str, checkpoint: Checkpoint) -> Rendezvous:
        """Starts this host's other ranks, and returns once every rank has joined."""
        settings, deadline = self._settings, time.monotonic() + JOIN_SECONDS
        traits, listening = traits_of(settings, role, backend, checkpoint), self._listen()
        in_background(self._accept, listening, traits)
        if not settings.dist_address:
            settings = replace(settings, dist_port=listening.getsockname()[1])
        self.start_local_ranks(settings, role, backend, checkpoint)
        while missing := ", ".join(str(n) for n in range(settings.ranks) if n not in self.hellos):
            if time.monotonic() > deadline:
                raise StartupError(f"these ranks did not join in {JOIN_SECONDS} s: {missing}")
            if settings.nnodes > 1:
                address = join_address(*settings.meeting_place)
                log.info("waiting at %s for these ranks: %s", address, missing)
            everyone = until(lambda: len(self.hellos) == settings.ranks)
            await first_of(everyone, asyncio.sleep(JOIN_LOG_SECONDS))
        place = self._host, self._store.port, first_rank(settings), settings.ranks_per_node
        return Rendezvous(*place, str(socket.getaddrinfo(self._host, None)[0][4][0]))

    def name_of(self, rank: int) -> str:
        return rank_name(rank, self.hellos[rank].pid, self.hellos[rank].host)

    def send(self, step: Step) -> None:
        self.tell(RankMessage(step=step.to_bytes()))

    def tell(self, message: RankMessage) -> None:
        """The first stage's ranks, which are the last in number, get it first."""
        for rank in range(len(self._links), 0, -1):
            self._links[rank].send(message)

    def progress(self) -> int:
        """That of the other ranks, as of their last beats."""
        return self._echoed + sum(each.progress for each in list(self._beats.values()))

    def threads(self) -> int:
        return sum(each.threads for each in list(self._beats.values()))

    def measure_links(
        self, device: torch.device, into: MeasureLinksResponse
    ) -> Iterator[Callable[[], None]]:
        """As side work, with one piece for each link."""

        def measure(first: int, second: int) -> None:
            timed, size = partial(self._echo, first, second, device), 1 << 14
            latency = min(timed(echo.LEAST_BYTES) for _ in range(3))
            while (
                seconds := timed(size)
            ) < latency + echo.LONG_ENOUGH_SECONDS and size < echo.MOST_BYTES:
                size *= 4
            seconds = min(seconds, timed(size))  # One moment's delay must not pass for a slow link.
            speed = 2 * size / max(seconds - latency, seconds / 2)
            into.links.add(
                first=first, second=second, round_trip_seconds=latency, bytes_per_second=speed
            )

        return (partial(measure, *pair) for pair in echo.links_of(first_rank(self._settings)))

    def _echo(self, first: int, second: int, device: torch.device, size: int) -> float:
        self._echoed += 1
        asked = RankMessage.Echo(first=first, second=second, bytes=size)
        for rank in {first, second} - {0}:
            self._links[rank].send(RankMessage(echo=asked))
        self.is_echoing = True
        seconds = self._echoes.get() if first else echo.echo(first, second, size, device)
        self.is_echoing = False
        return seconds

    def _accept(self, listening: socket.socket, traits: dict[str, str]) -> None:
        while self._greetings.acquire():
            try:
                connection, _ = listening.accept()
            except OSError:  # It was reset as it waited, or we have no descriptor to spare.
                time.sleep(0.1)
                self._greetings.release()
            else:
                in_background(self._greet, connection, traits)

    def _greet(self, connection: socket.socket, traits: dict[str, str]) -> None:
        """Whatever is no rank, such as a port scanner, is hung up on."""
        with connection:
            hello = RankMessage.Hello()
            with suppress(LinkError, OSError):
                hello = (link := Link(connection)).receive().hello
            self._greetings.release()
            if hello.rank and self._admit(link, hello, traits):
                handle = partial(self._on_message, hello.rank)
                self._follow(self.name_of(hello.rank), link, RankMessage.Beat, handle)

    def _admit(self, link: Link, hello: RankMessage.Hello, traits: dict[str, str]) -> bool:
        with self._admitting:
            reason = difference(traits, hello.traits)
            if not reason and (hello.rank in self.hellos or hello.rank >= self._settings.ranks):
                reason = "the worker has that rank already: see that each --node-rank is given once"
            if not reason:
                welcome = RankMessage.Welcome(store_port=self._store.port, lease_id=self.lease_id)
                welcome.silent_periods = link.silent_periods
                link.send(RankMessage(welcome=welcome))
                self._links[hello.rank], self.hellos[hello.rank] = link, hello
                return True
            cause = f"{rank_name(hello.rank, hello.pid, hello.host)} is refused: {reason}"
            link.send(RankMessage(end=RankMessage.End(cause=cause)))
            if len(self.hellos) < self._settings.ranks:
                self.end(cause)
            log.warning("%s", cause)  # A worker that is complete goes on.
            return False

    def _on_message(self, rank: int, message: RankMessage) -> None:
        match message.WhichOneof("message"):
            case "beat":
                self._beats[rank] = message.beat
            case "echo":
                self._echoes.put(message.echo.seconds)
            case "drain":
                self._loop.call_soon_threadsafe(self._signals.ask, message.drain.hurry)
