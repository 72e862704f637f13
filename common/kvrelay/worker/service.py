"""The Worker gRPC service: carries a role's commands and events, and keeps the stream alive."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay.runtime.clock import GatewayClock
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.keepalive import MOST_IDLE_PERIODS
from kvrelay.runtime.rpc import Context, quiet_on_hangup
from kvrelay.runtime.tasks import Keepalive, Outbox, every_period, first_of, until
from kvrelay.worker.attempt import Link
from kvrelay.worker.exchange import COMMANDS, Exchange
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.names import SWITCHING_ROLES
from kvrelay.worker.token_hold import TokenHold
from kvrelay_proto.v1 import worker_pb2 as pb

# Parsing a long prompt blocks the event loop for milliseconds. A pause after each one lets steps,
# tokens and keepalives go on during a burst of them.
LONG_PROMPT_TOKENS, PAUSE_SECONDS = 4096, 0.002
MOST_DETAIL = 1000  # Characters. A status travels in a header, whose size gRPC limits.


@dataclass
class WorkerService:
    lifecycle: WorkerLifecycle
    info: pb.WorkerInfo
    status: Callable[[], pb.WorkerStatus]
    exchange: Exchange
    stage_weights: Callable[[str], Awaitable[str]] | None = None
    measure_links: Callable[[pb.MeasureLinksResponse], Awaitable[None]] | None = None
    _measuring: asyncio.Lock = field(default_factory=asyncio.Lock)
    _closing: bool = False
    _outboxes: set[Outbox[pb.Event]] = field(default_factory=set)

    def close(self) -> None:
        """Makes each Attach stream end once it has sent its queued events."""
        self._closing = True
        for outbox in self._outboxes:
            outbox.wake()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> Any:
        status = self.status()
        status.catalog_stamp = self.exchange.catalog_stamp
        return pb.GetStatusResponse(status=status)

    async def Cordon(self, request: pb.CordonRequest, context: Context) -> Any:
        await self._refuse_if_shutting_down(context)
        if request.cordoned:
            self.lifecycle.cordon()
        else:
            self.lifecycle.uncordon()
        return pb.CordonResponse(status=self.status())

    @quiet_on_hangup
    async def TakeRole(self, request: pb.TakeRoleRequest, context: Context) -> Any:
        if request.role not in SWITCHING_ROLES:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "role is not prefill or decode")
        if self.info.role not in SWITCHING_ROLES:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "an encode worker keeps its role"
            )
        await until(lambda: not self.lifecycle.switching)
        await self._refuse_if_shutting_down(context)
        if request.role != self.info.role:
            generation = self.info.generation
            self.lifecycle.switch()
            await until(lambda: self.info.generation > generation)
        return pb.TakeRoleResponse(info=self.info, status=self.status())

    @quiet_on_hangup
    async def MeasureLinks(self, request: pb.MeasureLinksRequest, context: Context) -> Any:
        response = pb.MeasureLinksResponse()
        if self.measure_links:
            async with self._measuring:  # So that an image waits behind one of these at most.
                await self.measure_links(response)
        return response

    @quiet_on_hangup
    async def StageWeights(self, request: pb.StageWeightsRequest, context: Context) -> Any:
        try:
            if not self.stage_weights:
                raise StartupError("an encode worker has no language model")
            return pb.StageWeightsResponse(digest=await self.stage_weights(request.path))
        except StartupError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:MOST_DETAIL])

    @quiet_on_hangup
    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        outbox = Outbox[pb.Event]()
        link = Link(outbox.put)
        hold, clock = TokenHold(link, outbox), GatewayClock()
        status_due = False

        def status() -> pb.WorkerStatus:
            current = self.status()
            self.lifecycle.role.add_other_gateways(link, current)
            return current

        async def receive() -> None:
            async for request in requests:
                keepalive.heard()
                clock.observe(request.sent_unix_ns)
                for command in request.commands:
                    if command.WhichOneof("command") in COMMANDS:
                        self.exchange.obey(link, command)
                        continue
                    if is_start := command.HasField("start"):
                        command.start.arrival_unix_ns += clock.behind_ns
                    self.lifecycle.role.obey(link, command)
                    self.lifecycle.role.context.wake()
                    if is_start and len(command.start.prompt) > LONG_PROMPT_TOKENS:
                        keepalive.heard()
                        await asyncio.sleep(PAUSE_SECONDS)

        async def send() -> None:
            nonlocal status_due
            await context.write(first)
            while outbox or not self._closing:
                events = await outbox.take(most=4096)
                hold.on_sending()
                response = pb.AttachResponse(events=events, status=status() if status_due else None)
                status_due = False
                await context.write(response)

        def beat() -> None:
            nonlocal status_due
            status_due = True
            self.lifecycle.role.flush_cache_news(link)
            outbox.wake()

        keepalive = Keepalive(beat, lambda: _slowness(link))
        first = pb.AttachResponse(info=self.info, status=status())  # Later changes are events.
        self.exchange.attach(link)
        self.lifecycle.role.attach(link)
        self._outboxes.add(outbox)
        try:
            ticks = every_period(keepalive.tick)
            await first_of(receive(), send(), ticks, keepalive.gone_silent.wait())
        finally:
            self._outboxes.remove(outbox)
            self.exchange.detach(link)
            self.lifecycle.role.detach(link)
            self.lifecycle.role.context.wake()

    async def _refuse_if_shutting_down(self, context: Context) -> None:
        if self.lifecycle.shutting_down:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is shutting down")


def _slowness(link: Link) -> int:
    return 1 if link.attempts else min(link.pace.idle_periods or 1, MOST_IDLE_PERIODS)
