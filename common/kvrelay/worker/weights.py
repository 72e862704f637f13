"""Changes a running worker's weights: stages new ones, and takes them when its gateways all ask."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kvrelay.distributed.leader import Leader
from kvrelay.engine.engine import Engine
from kvrelay.engine.staging import Staged, Stager
from kvrelay.runtime import host
from kvrelay.runtime.catalog import is_due
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.keepalive import periods_in
from kvrelay.runtime.tasks import first_of
from kvrelay.worker.exchange import Exchange
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.ranks_pb2 import RankMessage

log = logging.getLogger(__name__)

STAGED_SECONDS = 3600  # Then they are freed, since the gateway that staged them may be gone.
RETRY_SECONDS = 10


@dataclass
class WeightsUpdater:
    engine: Engine
    stager: Stager
    lifecycle: WorkerLifecycle
    exchange: Exchange
    leader: Leader | None
    on_taken: Callable[[], None]
    """Brings the worker's info up to date with the engine's weights."""
    error: str = ""
    """Why the wanted weights failed to load, if they did. `failed_stamp` is their stamp."""
    failed_stamp: int = 0
    _staged: Staged | None = None
    _periods_left: int = 0
    _number: int = 0
    _busy: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def stage(self, path: str) -> str:
        """Returns their digest, or raises StartupError. With no path, it frees the staged ones."""

        async def run() -> str:
            async with self._busy:
                if not path:
                    self._unstage()
                    return ""
                if self._holds_next():
                    raise StartupError("an earlier update is still waiting for requests to finish")
                return await self._stage(path)

        return await asyncio.shield(run())  # The other ranks go on after a cancel.

    def tick(self) -> None:
        self._periods_left -= 1
        if self._staged and self._periods_left < 0 and not self._busy.locked():
            self._unstage()

    async def run(self) -> None:
        changed = asyncio.Event()
        self.exchange.on_weights_wanted = changed.set
        while True:
            await first_of(changed.wait(), *[asyncio.sleep(RETRY_SECONDS)] if self.error else ())
            changed.clear()
            async with self._busy:
                await self._catch_up()

    def _wanted(self) -> pb.Weights | None:
        wanted = self.exchange.weights_wanted()
        return wanted if is_due(wanted, self.lifecycle.role.context.info) else None

    def _holds_next(self) -> bool:
        """Whether the staged weights are in the catalog, and so are sure to be needed."""
        latest = self.exchange.latest_weights
        is_staged = self._staged is not None and self._staged.digest == latest.digest
        return is_staged and is_due(latest, self.lifecycle.role.context.info)

    async def _catch_up(self) -> None:
        while wanted := self._wanted():
            staged = self._staged and self._staged.digest
            if wanted.digest in (self.engine.weights_digest, staged):
                await self._take(wanted)
                continue
            self.lifecycle.lack_weights()  # As after a restart, when it has missed the staging.
            try:
                if await self._stage(wanted.path) != wanted.digest:
                    self._unstage()
                    raise StartupError("its files have changed since the update")
            except StartupError as error:
                known, self.error = self.error, f"cannot load {wanted.path}: {error}"
                self.failed_stamp = wanted.stamp
                if self.error != known:
                    log.error("%s", self.error)
                return
        self.error, self.failed_stamp = "", 0
        self.lifecycle.have_weights()

    async def _stage(self, path: str) -> str:
        self._staged, self._number = None, self._number + 1
        self._tell(stage_weights={"path": path, "number": self._number})
        try:
            self._staged = await asyncio.to_thread(self.stager.stage, path, self._number)
        except StartupError:
            self._unstage()
            raise
        self._periods_left = periods_in(STAGED_SECONDS)
        return self._staged.digest

    def _unstage(self) -> None:
        if not self._holds_next():
            self._staged = None
            self._tell(stage_weights={})

    async def _take(self, wanted: pb.Weights) -> None:
        self.lifecycle.begin_update()
        if self._staged and wanted.digest == self._staged.digest:
            await self.engine.between_steps(self._swap(self._staged))
            self.engine.weights_digest, self._staged = wanted.digest, None
            self.lifecycle.role.scheduler.pool.end_retention()  # Those blocks cannot be hit now.
        self.lifecycle.role.context.info.weights.CopyFrom(wanted)
        self.on_taken()
        self.lifecycle.end_update()
        log.info("it now serves the weights %r, from %r", wanted.version, wanted.path)

    def _swap(self, staged: Staged) -> Iterator[Callable[[], None]]:
        def swap() -> None:
            self._tell(take_weights={})
            self.engine.runner.take_weights(staged.model)

        yield swap
        yield host.return_freed_memory

    def _tell(self, **message: Any) -> None:
        if self.leader:
            self.leader.tell(RankMessage(**message))
