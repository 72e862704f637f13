"""A follower is any rank but the leader. This joins one to its worker, and runs what it is sent."""

import asyncio
import logging
import os
import queue
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from kvrelay.distributed.echo import echo
from kvrelay.distributed.link import Link, LinkError
from kvrelay.distributed.member import JOIN_LOG_SECONDS, JOIN_SECONDS, Member, in_background
from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.runner import Runner
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.step import Step
from kvrelay.loader.loaders import first_rank
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import join_address
from kvrelay_proto.v1.ranks_pb2 import RankMessage

log = logging.getLogger(__name__)

CONNECT_SECONDS, RETRY_SECONDS = 2.0, 0.1


class Follower(Member):
    def __init__(self, settings: EngineSettings, rank: int) -> None:
        super().__init__(rank)
        self._settings, self._rank = settings, rank
        self._work = queue.SimpleQueue[RankMessage]()  # The leader has only a few steps under way.
        self._runner: Runner | None = None
        self.lease_id = ""

    async def join(self, traits: dict[str, str]) -> Rendezvous:
        """Waits for the leader, and then for every other rank."""
        settings, began, logged = self._settings, time.monotonic(), 0.0
        address = join_address(*settings.meeting_place)
        while True:
            try:
                link, answer = await asyncio.to_thread(self._greet, traits)
                break
            except (OSError, LinkError, UnicodeError) as error:
                if (now := time.monotonic()) > began + JOIN_SECONDS:
                    message = f"rank 0 did not answer at {address} in {JOIN_SECONDS} s: {error}"
                    raise StartupError(message) from error
                if now > logged + JOIN_LOG_SECONDS:
                    logged = now
                    log.info("waiting for rank 0 at %s: %s", address, error)
                await asyncio.sleep(RETRY_SECONDS)
        if not answer.HasField("welcome"):
            self.end(answer.end.cause or f"what answers at {address} is no kvrelay rank")
        self._links[0], welcome = link, answer.welcome
        link.silent_periods, self.lease_id = welcome.silent_periods, welcome.lease_id
        ours, theirs = link.socket.getsockname()[0], link.socket.getpeername()[0]
        in_background(self._follow, f"rank 0 (at {address})", link, self._beat, self._take)
        rank = first_rank(settings).world()[self._rank]
        place = theirs, welcome.store_port, rank, settings.ranks_per_node, ours
        return await asyncio.to_thread(Rendezvous, *place)

    def start_steps(self, runner: Runner, on_change: Callable[[RankMessage], None]) -> None:
        """`on_change` gets the messages about adapters and weights, in order with the steps."""
        self._runner = runner
        in_background(self._run, runner, on_change)

    def ask_to_drain(self, *, hurry: bool) -> None:
        self._links[0].send(RankMessage(drain=RankMessage.Drain(hurry=hurry)))

    def _greet(self, traits: dict[str, str]) -> tuple[Link, RankMessage]:
        link = Link(socket.create_connection(self._settings.meeting_place, CONNECT_SECONDS))
        host, pid = socket.gethostname(), os.getpid()
        hello = RankMessage.Hello(rank=self._rank, host=host, pid=pid, traits=traits)
        link.send(RankMessage(hello=hello))
        try:
            return link, link.receive()
        except LinkError:
            link.socket.close()
            raise

    def _beat(self) -> RankMessage.Beat:
        if not self._runner:
            return RankMessage.Beat()
        kernels = self._runner.kernels
        return RankMessage.Beat(progress=kernels.progress(), threads=kernels.threads())

    def _take(self, message: RankMessage) -> None:
        if not message.HasField("beat"):
            self._work.put(message)

    def _run(self, runner: Runner, on_change: Callable[[RankMessage], None]) -> NoReturn:
        try:
            runner.capture()
            while True:
                if (message := self._work.get()).HasField("step"):
                    runner.launch(Step.from_bytes(message.step))
                    runner.kernels.release_cores()
                elif message.HasField("echo"):
                    asked, device = message.echo, runner.kernels.device
                    asked.seconds = echo(asked.first, asked.second, asked.bytes, device)
                    if asked.first == self._rank:
                        self._links[0].send(message)
                else:
                    on_change(message)
        except Exception as error:
            self.fail(error)
