"""Times a matmul's tiles on the device, and remembers the fastest that has the plain one's bits.

Choices are kept in Triton's cache, beside the compiled kernels, so a restart times nothing.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from triton import next_power_of_2
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from kvrelay_kernels import ops
from kvrelay_kernels.cuda import matmul
from kvrelay_kernels.cuda.launch import Step, Tile
from kvrelay_kernels.cuda.signature import signature_of

log = logging.getLogger(__name__)

FILE = "tile.json"


class Tuner:
    def __init__(self, device_name: str, timer: Callable[[Callable[[], None]], float]) -> None:
        """`device_name` stands for all that may change a tile's speed or bits, but our source."""
        sources = sorted(Path(__file__).parent.glob("*.py"))
        self._scope = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + device_name.encode())
        self._timer = timer
        self._best: dict[tuple[str, int], Tile] = {}

    def best_tile(self, op: ops.Matmul, step: Step) -> Tile:
        """For an op with no routes, while its batch is empty."""
        if (key := (signature_of(op), next_power_of_2(step.rows))) not in self._best:
            (digest := self._scope.copy()).update(repr(key).encode())
            cache = get_cache_manager(digest.hexdigest())
            if not (path := cache.get_file(FILE)):
                path = cache.put(json.dumps(self._measure(op, step)), FILE)
            self._best[key] = Tile(*json.loads(Path(path).read_text()))
        return self._best[key]

    def _measure(self, op: ops.Matmul, step: Step) -> Tile:
        tiles, plain, times = matmul.tiles_for(op, step), None, {}
        if len(tiles) == 1:
            return tiles[0]
        op = replace(op, x=torch.randn_like(op.x), out=torch.empty_like(op.out))
        step.batch.counts[0] = step.rows
        for tile in reversed(tiles):  # The last is the plainest.
            run = partial(matmul.run_with_tile, op, step, tile)
            op.out[: step.rows] = 1
            try:
                run()
            except OutOfResources:
                continue
            bits = op.out[: step.rows].view(torch.int32).clone()
            if torch.equal(bits, plain := bits if plain is None else plain):
                times[tile] = self._timer(run)
            else:
                log.warning("a matmul's %s changes its bits on this GPU, and is not used", tile)
        step.batch.counts[0] = 0
        return min(times, key=times.__getitem__)
