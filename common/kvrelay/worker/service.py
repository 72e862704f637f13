"""The Worker gRPC service: carries a role's commands and events, and keeps the stream alive."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from kvrelay.rpc import Context, quiet_on_hangup
from kvrelay.tasks import Keepalive, Outbox, first_of
from kvrelay.worker.role import Link, Role
from kvrelay.worker.upkeep import Upkeep
from kvrelay_proto.v1 import worker_pb2 as pb


class WorkerService:
    def __init__(
        self, role: Role, upkeep: Upkeep, info: pb.WorkerInfo, status: Callable[[], pb.WorkerStatus]
    ) -> None:
        self.closing = False
        """Makes each stream end once it has sent what it holds."""
        self._role = role
        self._upkeep = upkeep
        self._info = info
        self._status = status

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> Any:
        return pb.GetStatusResponse(status=self._status())

    async def Cordon(self, request: pb.CordonRequest, context: Context) -> Any:
        if self._upkeep.shutting_down:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is shutting down")
        if request.cordoned:
            self._upkeep.cordon()
        else:
            self._upkeep.uncordon()
        return pb.CordonResponse(status=self._status())

    @quiet_on_hangup
    async def Attach(self, requests: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        outbox = Outbox[pb.Event]()
        link = Link(outbox.put)
        keepalive = Keepalive()
        status_due = False

        def status() -> pb.WorkerStatus:
            current = self._status()
            current.foreign_attempts = len(self._role.attempts) - len(link.attempts)
            return current

        async def receive() -> None:
            async for request in requests:
                keepalive.heard()
                for command in request.commands:
                    self._role.obey(link, command)
                if request.commands:
                    self._role.equipment.wake()

        async def send() -> None:
            nonlocal status_due
            await context.write(pb.AttachResponse(info=self._info, status=status()))
            while outbox or not self.closing:
                events = await outbox.take(most=4096)
                response = pb.AttachResponse(events=events, status=status() if status_due else None)
                status_due = False
                await context.write(response)

        def beat() -> None:
            nonlocal status_due
            status_due = True
            outbox.wake()

        self._role.attach(link)
        try:
            await first_of(receive(), send(), keepalive.run(beat))
        finally:
            self._role.detach(link)
            self._role.equipment.wake()
