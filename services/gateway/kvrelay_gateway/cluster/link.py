"""Keeps the Attach stream to one worker open, and opens it again whenever it ends."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from kvrelay.runtime import protocol
from kvrelay.runtime.clock import steady_unix_ns
from kvrelay.runtime.keepalive import PERIOD_SECONDS
from kvrelay.runtime.rpc import REFUSED, connection_error, grpc_channel
from kvrelay.runtime.tasks import Keepalive, Outbox, first_of
from kvrelay.runtime.tls import ClusterTls
from kvrelay_gateway.cluster.adapter_files import AdapterFiles
from kvrelay_gateway.cluster.catalog import GatewayCatalog
from kvrelay_gateway.errors import ApiError, Problem, invalid, unexpected
from kvrelay_gateway.requests.dispatcher import Dispatcher
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

RECONNECT_SECONDS, RETRY_SECONDS = 0.1, 2.0
STATUS_TIMEOUT_SECONDS = 2.0
MAX_LOGGED_ERRORS = 10  # In one outage.
COMMANDS_PER_MESSAGE = 64  # Each may hold a whole prompt, and a grammar.
# To size its window, gRPC would follow each keepalive from an idle worker with a ping.
FIXED_WINDOW = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 4 << 20}
_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


class _ConflictError(Exception):
    pass


def run_logging_errors(step: Callable[[], None]) -> None:
    """Logs any exception instead of raising it, so that one bug does not stop the gateway."""
    try:
        step()
    except Exception as error:
        unexpected(error)


class WorkerLink:
    def __init__(
        self,
        worker: Worker,
        dispatcher: Dispatcher,
        catalog: GatewayCatalog,
        adapter_files: AdapterFiles,
        tls: ClusterTls | None,
        on_change: Callable[[], None],
    ) -> None:
        self.worker = worker
        self._dispatcher, self._catalog, self._adapter_files = dispatcher, catalog, adapter_files
        self._tls = tls
        self._on_change = on_change
        self._stub: Any = None
        self._keepalive: Keepalive | None = None
        self._logged: set[str] = set()

    async def run(self) -> None:
        while True:
            # A new channel each time, since a silent connection may look healthy to gRPC.
            async with grpc_channel(self.worker.address, self._tls, FIXED_WINDOW) as channel:
                self._stub, pause = WorkerStub(channel), RECONNECT_SECONDS
                await first_of(channel.channel_ready(), self._report_errors(channel))
                if channel.get_state() is not grpc.ChannelConnectivity.READY:
                    continue
                try:
                    await self._attach()
                except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
                    pass
                except _ConflictError as error:
                    self._report(str(error))
                    pause = RETRY_SECONDS
                except Exception as error:  # Only this link is dropped. Its requests resume.
                    log.error("dropping the link to %s: %s", self.worker.address, unexpected(error))
                    pause = RETRY_SECONDS
                finally:
                    self._detach()
            await asyncio.sleep(pause)

    def tick(self) -> None:
        if self._keepalive:
            self._keepalive.tick()

    async def fresh_status(self) -> pb.WorkerStatus | None:
        answer = await self._call("GetStatus", pb.GetStatusRequest(), STATUS_TIMEOUT_SECONDS)
        return answer.status if isinstance(answer, pb.GetStatusResponse) else None

    async def measure_links(self, seconds: float) -> pb.MeasureLinksResponse | None:
        answer = await self._call("MeasureLinks", pb.MeasureLinksRequest(), seconds)
        return answer if isinstance(answer, pb.MeasureLinksResponse) else None

    async def stage_weights(self, path: str, seconds: float) -> str:
        """Returns their digest, or "" if the worker is lost."""
        answer = await self._call("StageWeights", pb.StageWeightsRequest(path=path), seconds)
        if isinstance(answer, pb.StageWeightsResponse):
            return answer.digest
        if not isinstance(answer, grpc.aio.AioRpcError) or answer.code() in _LOST:
            return ""
        name, why = self.worker.info.id, answer.details()
        if answer.code() is grpc.StatusCode.INVALID_ARGUMENT:
            raise invalid("model_path", f"is {path[:200]!r}, which {name} cannot take: {why}")
        if answer.code() is grpc.StatusCode.UNIMPLEMENTED:
            why = "its release has no such update, so upgrade it"
        raise ApiError(Problem.UNAVAILABLE, f"{name} did not load the weights: {why}")

    async def unstage_weights(self) -> None:
        await self._call("StageWeights", pb.StageWeightsRequest(), None)

    async def take_role(self, role: pb.Role.ValueType) -> None:
        """The call that `kvrelay role` makes. If it fails, the balancer decides again later."""
        await self._call("TakeRole", pb.TakeRoleRequest(role=role), None)

    async def _call(self, method: str, request: object, seconds: float | None) -> object:
        """Returns the answer or the error, or None if the worker is not attached."""
        if not self.worker.attached:
            return None
        asked = getattr(self._stub, method)(request, timeout=seconds)
        # Losing the worker closes the channel, which cancels the call rather than failing it.
        [answer] = await asyncio.gather(asked, return_exceptions=True)
        return answer

    async def _report_errors(self, channel: grpc.aio.Channel) -> None:
        """Returns if the certificates change, since the channel would go on with the old ones."""
        credentials = self._tls and self._tls.channel
        while credentials is (self._tls and self._tls.channel):
            await asyncio.sleep(PERIOD_SECONDS)
            self._report(await connection_error(channel))

    def _report(self, error: str) -> None:
        self.worker.connection_error = error
        quiet = error in ("", REFUSED)  # A worker that is starting refuses.
        if not quiet and error not in self._logged and len(self._logged) < MAX_LOGGED_ERRORS:
            self._logged.add(error)
            log.warning("cannot connect to %s: %s", self.worker.address, error)

    def _detach(self) -> None:
        worker, self._keepalive = self.worker, None
        self._catalog.forget(worker)
        if worker.attached:
            if worker.ready or worker.open_attempts:
                log.warning("lost %s, with %d open attempts", worker.info.id, worker.open_attempts)
            for step in (partial(self._dispatcher.detach, worker), self._on_change):
                run_logging_errors(step)

    def _greet(self, info: pb.WorkerInfo, send: Callable[[pb.Command], None]) -> None:
        if reason := protocol.conflict(info.protocol, info.id, "the gateway"):
            raise _ConflictError(reason)
        log.info("attached to %s at %s", info.id, self.worker.address)
        self.worker.connection_error = ""
        self._logged.clear()
        self._dispatcher.attach(self.worker, info, send)

    def _on_news(self, event: pb.Event) -> None:
        if event.HasField("condition"):
            self._on_change()
        elif event.HasField("catalog"):
            self._catalog.receive(self.worker, event.catalog)
        elif event.HasField("adapter_wanted"):
            self._adapter_files.supply(self.worker, event.adapter_wanted)

    async def _attach(self) -> None:
        call = self._stub.Attach()
        outbox = Outbox[pb.Command]()
        keepalive = self._keepalive = Keepalive(outbox.wake, self.worker.keepalive_periods)

        async def receive() -> None:
            async for response in call:
                keepalive.heard()
                if response.HasField("status"):
                    self.worker.take_status(response.status)
                if response.HasField("info"):
                    self._greet(response.info, outbox.put)
                for event in response.events:
                    self._dispatcher.receive(self.worker, event)
                    if not event.attempt:
                        self._on_news(event)

        async def send() -> None:
            await call.write(pb.AttachRequest(protocol=protocol.OURS))
            while True:
                message = pb.AttachRequest()
                for command in await outbox.take(COMMANDS_PER_MESSAGE):
                    message.commands.add().CopyFrom(command)  # Quicker than `append` for a prompt.
                message.sent_unix_ns = steady_unix_ns()
                await call.write(message)

        await first_of(receive(), send(), keepalive.gone_silent.wait())
