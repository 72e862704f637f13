"""Keeps the Attach stream to one worker open, and opens it again whenever it ends."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import grpc

from kvrelay.keepalive import PERIOD_SECONDS, SILENT_PERIODS
from kvrelay.rpc import grpc_channel
from kvrelay.tasks import Outbox, first_of
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.1
STATUS_TIMEOUT_SECONDS = 2.0
COMMANDS_PER_MESSAGE = 64  # Each may hold a whole prompt.


class WorkerLink:
    def __init__(self, worker: Worker, on_change: Callable[[], None]) -> None:
        self.worker = worker
        self._on_change = on_change
        self._stub: Any = None

    async def run(self) -> None:
        while True:
            # A new channel each time, since a silent connection may look healthy to gRPC.
            async with grpc_channel(self.worker.address) as channel:
                self._stub = WorkerStub(channel)
                await channel.channel_ready()
                try:
                    await self._attach()
                    reason = "it went silent, or closed its stream"
                except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                    reason = "its stream broke"
            if self.worker.ready:
                log.warning("lost %s: %s", self.worker.info.id, reason)
                self.worker.detach()
                self._on_change()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def fresh_status(self) -> pb.WorkerStatus | None:
        if self.worker.ready:
            with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
                asked = self._stub.GetStatus(pb.GetStatusRequest(), timeout=STATUS_TIMEOUT_SECONDS)
                status: pb.WorkerStatus = (await asked).status
                return status
        return None

    async def _attach(self) -> None:
        call = self._stub.Attach()
        outbox = Outbox[pb.Command]()
        silent_periods = 0

        async def receive() -> None:
            nonlocal silent_periods
            async for response in call:
                silent_periods = 0
                if response.HasField("status"):
                    self.worker.status = response.status
                if response.HasField("info"):
                    log.info("attached to %s at %s", response.info.id, self.worker.address)
                    self.worker.attach(response.info, outbox.put)
                    self._on_change()
                for event in response.events:
                    self.worker.receive(event)

        async def send() -> None:
            while True:
                await call.write(pb.AttachRequest(commands=await outbox.take(COMMANDS_PER_MESSAGE)))

        async def keep_alive() -> None:
            nonlocal silent_periods
            while silent_periods < SILENT_PERIODS:
                await asyncio.sleep(PERIOD_SECONDS)
                silent_periods += 1
                outbox.wake()

        await first_of(receive(), send(), keep_alive())
