"""An encode worker's kernels, and the thread that owns them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from kvrelay.engine.lending import CoreLending
from kvrelay.engine.loading import take_cores
from kvrelay.engine.side_work import SideWork, run_for
from kvrelay.loader.tower import TowerLoader
from kvrelay.runtime.errors import StartupError
from kvrelay.worker.settings import ServingSettings
from kvrelay_kernels.backends import devices_for, open_kernels
from kvrelay_kernels.errors import BackendUnavailableError
from kvrelay_kernels.kv_layout import KvLayout


class TowerThread:
    """Runs the tower's pieces, and lends the worker's cores to others while there are none."""

    def __init__(self, loader: TowerLoader, settings: ServingSettings, backend: str) -> None:
        sizes = loader.tower.sizes
        layout = KvLayout(1, sizes.num_key_value_heads, sizes.head_dim, 1, torch.float32, True)
        try:
            [device] = devices_for(backend, settings.first_gpu, 1, layout)
        except BackendUnavailableError as error:
            raise StartupError(str(error)) from error
        cores = take_cores(settings, backend)
        self.kernels = open_kernels(backend, cores, device)
        self.busy_seconds = 0.0
        self._turns = 0
        self._lending = CoreLending(self.kernels, cores, 0)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="tower")

    def is_busy(self) -> bool:
        return self._turns > 0

    async def compute(self, pieces: SideWork) -> None:
        """In short turns, so that a cancel takes effect soon."""
        self._thread.submit(self._lending.before_step, has_prompt=True)
        try:
            while not await asyncio.shield(self._start_turn(pieces)):
                pass
        finally:
            self._thread.submit(self._lending.rest)

    def _start_turn(self, pieces: SideWork) -> asyncio.Future[bool]:
        self._turns += 1
        turn = asyncio.wrap_future(self._thread.submit(self._take_turn, pieces))
        turn.add_done_callback(self._end_turn)
        return turn

    def _take_turn(self, pieces: SideWork) -> bool:
        began = time.perf_counter()
        is_done = run_for(pieces)
        self.busy_seconds += time.perf_counter() - began
        return is_done

    def _end_turn(self, _: object) -> None:
        self._turns -= 1
