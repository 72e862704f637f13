"""The Worker gRPC service: carries a role's commands and events, and keeps the stream alive."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from kvrelay.clock import GatewayClock
from kvrelay.rpc import Context, quiet_on_hangup
from kvrelay.tasks import Keepalive, Outbox, first_of, until
from kvrelay.worker.attempt import Link
from kvrelay.worker.names import ROLES
from kvrelay.worker.upkeep import Upkeep
from kvrelay_proto.v1 import worker_pb2 as pb

# Taking in a long prompt holds the event loop for milliseconds. A rest after each lets steps,
# tokens and keepalives go on during a burst of them.
LONG_PROMPT_TOKENS, REST_SECONDS = 4096, 0.002


class WorkerService:
    def __init__(
        self, upkeep: Upkeep, info: pb.WorkerInfo, status: Callable[[], pb.WorkerStatus]
    ) -> None:
        self._closing = False
        self._outboxes: set[Outbox[pb.Event]] = set()
        self._upkeep = upkeep
        self._info = info
        self._status = status

    def close(self) -> None:
        """Makes each stream end once it has sent what it holds."""
        self._closing = True
        for outbox in self._outboxes:
            outbox.wake()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> Any:
        return pb.GetStatusResponse(status=self._status())

    async def Cordon(self, request: pb.CordonRequest, context: Context) -> Any:
        await self._refuse_if_shutting_down(context)
        if request.cordoned:
            self._upkeep.cordon()
        else:
            self._upkeep.uncordon()
        return pb.CordonResponse(status=self._status())

    @quiet_on_hangup
    async def TakeRole(self, request: pb.TakeRoleRequest, context: Context) -> Any:
        if request.role not in ROLES:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "role is not prefill or decode")
        await until(lambda: not self._upkeep.switching)
        await self._refuse_if_shutting_down(context)
        if request.role != self._info.role:
            generation = self._info.generation
            self._upkeep.switch()
            await until(lambda: self._info.generation > generation)
        return pb.TakeRoleResponse(info=self._info, status=self._status())

    @quiet_on_hangup
    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        outbox = Outbox[pb.Event]()
        link = Link(outbox.put)
        keepalive = Keepalive()
        clock = GatewayClock()
        status_due = False

        def status() -> pb.WorkerStatus:
            current = self._status()
            current.foreign_attempts = len(self._upkeep.role.attempts) - len(link.attempts)
            return current

        async def receive() -> None:
            async for request in requests:
                keepalive.heard()
                clock.hear(request.sent_unix_ns)
                for command in request.commands:
                    if is_start := command.HasField("start"):
                        command.start.arrival_unix_ns += clock.behind_ns
                    self._upkeep.role.obey(link, command)
                    self._upkeep.role.equipment.wake()
                    if is_start and len(command.start.prompt) > LONG_PROMPT_TOKENS:
                        keepalive.heard()
                        await asyncio.sleep(REST_SECONDS)

        async def send() -> None:
            nonlocal status_due
            await context.write(first)
            while outbox or not self._closing:
                events = await outbox.take(most=4096)
                response = pb.AttachResponse(events=events, status=status() if status_due else None)
                status_due = False
                await context.write(response)

        def beat() -> None:
            nonlocal status_due
            status_due = True
            outbox.wake()

        first = pb.AttachResponse(info=self._info, status=status())  # A later role is an event.
        self._upkeep.role.attach(link)
        self._outboxes.add(outbox)
        try:
            await first_of(receive(), send(), keepalive.run(beat))
        finally:
            self._outboxes.remove(outbox)
            self._upkeep.role.detach(link)
            self._upkeep.role.equipment.wake()

    async def _refuse_if_shutting_down(self, context: Context) -> None:
        if self._upkeep.shutting_down:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is shutting down")
