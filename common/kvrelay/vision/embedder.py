"""Turns a medium's file into its embeddings: decodes it, and runs the tower on each tile."""

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import numpy as np
from numpy.typing import NDArray

from kvrelay.engine.side_work import SideWork
from kvrelay.loader.tower import TowerLoader
from kvrelay.media.decoder import MediaDecoder
from kvrelay.media.format import Tile
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import to_its_end
from kvrelay.scheduler.media import Medium
from kvrelay.vision.runner import TowerRunner
from kvrelay_kernels.ops import Kernels

log = logging.getLogger(__name__)

DECODERS, DECODERS_A_TENANT = 4, 2  # Processes. So one tenant's slow files hold up no other's.
MOST_DECODED = 8  # So many media may be held as pixels, which keeps the tower busy.


class Embedder:
    """The media that have been decoded take turns on the tower, a tile at a time."""

    def __init__(
        self,
        loader: TowerLoader,
        kernels: Kernels,
        compute: Callable[[SideWork], Awaitable[None]],
    ) -> None:
        """`compute` runs pieces on the thread that owns the kernels."""
        self.media_encoded = 0
        self._loader, self._kernels, self._compute = loader, kernels, compute
        self._decoder, self._threads = (
            MediaDecoder(loader.checkpoint.folder),
            ThreadPoolExecutor(DECODERS, "media"),
        )
        self._room, self._tower_turn = asyncio.Semaphore(MOST_DECODED), asyncio.Lock()
        self._lines = weakref.WeakValueDictionary[str, asyncio.Semaphore]()
        self._loading: asyncio.Future[TowerRunner] | None = None

    async def warm_up(self) -> None:
        """Without this, the first medium loads the tower and starts a decoding process."""
        await asyncio.gather(self._runner(), asyncio.to_thread(self._decoder.warm_up))

    async def embed(self, medium: Medium, file: bytes, tenant: str) -> NDArray[np.float32]:
        """`file` is a serialized MediaFile. Raises BadMediaError if that cannot be decoded."""
        loading = self._runner()
        line = self._lines.setdefault(tenant, asyncio.Semaphore(DECODERS_A_TENANT))
        async with AsyncExitStack() as held:
            async with line:
                await held.enter_async_context(self._room)
                tiles = await self._decode(file)
            _check_grids(medium, tiles)
            runner, first = await loading, 0
            embeddings = np.empty((medium.tokens, self._loader.tower.spec.width), np.float32)
            for tile in tiles:
                async with self._tower_turn:  # A long video must not hold up every picture.
                    await self._compute(
                        runner.pieces(tile, embeddings[first : first + tile.grid.tokens])
                    )
                first += tile.grid.tokens
        self.media_encoded += 1
        return embeddings

    async def _decode(self, file: bytes) -> list[Tile]:
        """A thread cannot be stopped, so even a cancelled call lasts until the decoder is free."""
        return await to_its_end(asyncio.wrap_future(self._threads.submit(self._decoder.cut, file)))

    def _runner(self) -> Awaitable[TowerRunner]:
        if not self._loading or (self._loading.done() and self._loading.exception()):
            log.info("loading the vision tower")
            self._loading = asyncio.ensure_future(
                asyncio.to_thread(self._loader.load, self._kernels)
            )
        return asyncio.shield(self._loading)


def _check_grids(medium: Medium, tiles: Sequence[Tile]) -> None:
    if [tile.grid for tile in tiles] != [(tile.rows, tile.columns) for tile in medium.tiles]:
        raise StartupError("the gateway's image processor gives other tiles than this worker's")
