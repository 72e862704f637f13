"""Pages adapters into a worker: fetches each from a gateway, and evicts the least recently used.

The scheduler admits only requests whose adapters fit together. So there is always one to evict.
"""

import asyncio
import hashlib
import logging
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import IO

from kvrelay.cache.keys import adapter_key
from kvrelay.cache.landmarks import Landmarks
from kvrelay.distributed.leader import Leader
from kvrelay.engine.adapters import ResidentAdapters
from kvrelay.engine.engine import Engine
from kvrelay.loader.factors import Share
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import path_of
from kvrelay.runtime.tasks import spawn
from kvrelay.scheduler.request import Adapter, EngineRequest
from kvrelay.worker.context import OnAdapter
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.ranks_pb2 import RankMessage

log = logging.getLogger(__name__)

PIECE_BYTES = 1 << 20


class AdapterCache:
    def __init__(
        self,
        engine: Engine,
        resident: ResidentAdapters,
        landmarks: Landmarks,
        leader: Leader | None,
    ) -> None:
        self.in_use: Callable[[], Collection[Adapter]] = tuple
        """Those of the running requests."""
        self.held = OrderedDict[Adapter, None]()
        """The least recently used first."""
        self._engine, self._resident, self._landmarks = engine, resident, landmarks
        self._leader = leader
        # One adapter loads at a time. A load first takes its tenant's lock, so tenants take turns.
        self._loading = asyncio.Lock()
        self._lines = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._awaited: dict[tuple[bytes, int], asyncio.Future[bytes]] = {}
        self._installing: asyncio.Task[str] | None = None
        self._stale: list[bytes] = []
        """Those that are not held, but that a failed install may have left on some rank."""

    @property
    def held_bytes(self) -> int:
        return sum(each.parameters for each in self.held) * self._resident.reader.dtype.itemsize

    def holds(self, adapter: Adapter) -> bool:
        """It counts as a use."""
        if adapter in self.held:
            self.held.move_to_end(adapter)
        return adapter in self.held

    def start_load(
        self, request: EngineRequest, ask: Callable[[pb.Event], None], done: OnAdapter
    ) -> Callable[[], object]:
        """Returns a function that cancels."""
        adapter, line = request.adapter, self._lines.setdefault(request.tenant, asyncio.Lock())
        assert adapter

        async def run() -> None:
            try:
                async with line, self._loading:
                    fault = await self._load(adapter, ask)
            except Exception as error:  # `done` must be called in any case, or the request hangs.
                log.exception("an adapter failed to load")
                # The adapter is not at fault, so another worker may serve the request.
                detail = f"it met an unexpected {type(error).__name__} while loading an adapter"
                done(pb.Ended(reason=pb.Ended.REASON_REFUSED, detail=detail))
            else:
                done(pb.Ended(reason=pb.Ended.REASON_BAD_ADAPTER, detail=fault) if fault else None)

        return spawn(run())

    def receive(self, piece: pb.Command.AdapterPiece) -> None:
        awaited = self._awaited.get((piece.digest, piece.offset))
        if awaited and not awaited.done():
            awaited.set_result(piece.data)

    async def _load(self, adapter: Adapter, ask: Callable[[pb.Event], None]) -> str:
        if self._installing:  # Its request was cancelled, which does not stop it.
            await asyncio.wait([self._installing])
        if self.holds(adapter):
            return ""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (`_install` outlives a cancel, and closes it)
        try:
            await self._fetch(adapter, ask, file)
        except BaseException as error:
            file.close()
            if isinstance(error, StartupError):
                return str(error)
            raise
        self._installing = asyncio.create_task(self._install(adapter, file))
        return await asyncio.shield(self._installing)

    async def _fetch(
        self, adapter: Adapter, ask: Callable[[pb.Event], None], file: IO[bytes]
    ) -> None:
        digest = hashlib.sha256(adapter.config.encode())
        while (offset := file.tell()) < adapter.file_bytes:
            awaited = asyncio.get_running_loop().create_future()
            self._awaited = {(adapter.digest, offset): awaited}
            ask(
                pb.Event(
                    adapter_wanted=pb.Event.AdapterWanted(digest=adapter.digest, offset=offset)
                )
            )
            if not (piece := await awaited):
                break
            digest.update(piece)
            await asyncio.to_thread(file.write, piece)
        self._awaited = {}
        file.flush()
        if digest.digest() != adapter.digest:
            raise StartupError("its file has changed or gone since it was loaded: load it again")

    async def _install(self, adapter: Adapter, file: IO[bytes]) -> str:
        with file:
            reader = self._resident.reader
            try:
                share = await asyncio.to_thread(reader.read, adapter.config, path_of(file))
            except StartupError as error:
                return str(error)
            if adapter in self.in_use():  # Otherwise no room is kept for it.
                evicted = [*self._stale, *self._make_room(adapter)]
                self._stale = list({*evicted, adapter.digest})
                await self._engine.between_steps(self._put(adapter, share, evicted, file))
                self._stale = []
                self.held[adapter] = None
                self._landmarks.add(adapter_key(adapter.digest))
        return ""

    def _make_room(self, adapter: Adapter) -> list[bytes]:
        options, in_use, evicted = self._engine.context.options, self.in_use(), list[bytes]()
        excess = sum(each.parameters for each in (*self.held, adapter)) - options.adapter_parameters
        for unused in [each for each in self.held if each not in in_use]:
            if excess > 0 or len(self.held) >= options.adapters:
                del self.held[unused]
                self._landmarks.remove(adapter_key(unused.digest))
                excess -= unused.parameters
                evicted.append(unused.digest)
        return evicted

    def _put(
        self, adapter: Adapter, share: Share, evicted: list[bytes], file: IO[bytes]
    ) -> Iterator[Callable[[], None]]:
        if self._leader:
            file.seek(0)
            while piece := file.read(PIECE_BYTES):
                yield partial(
                    self._leader.tell, RankMessage(adapter=RankMessage.Adapter(piece=piece))
                )
            last = RankMessage.Adapter(
                is_last_piece=True, digest=adapter.digest, config=adapter.config, evicted=evicted
            )
            yield partial(self._leader.tell, RankMessage(adapter=last))
        yield partial(self._resident.put, adapter.digest, share, evicted)
