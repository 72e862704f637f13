"""Runs a tower on the kernels, one tile at a time."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.distributed.rank import Rank
from kvrelay.engine.side_work import SideWork
from kvrelay.layers.layer import AHEAD, CachePlaces, Forward
from kvrelay.layers.rope import Rotations
from kvrelay.layers.weights import LoadedWeights
from kvrelay.media.format import MediaFormat, Tile
from kvrelay.vision.positions import AxialRope, patch_places
from kvrelay.vision.tower import Tower
from kvrelay_kernels.backends import CUDA, cache_type
from kvrelay_kernels.batch import FIELDS, Batch, BlockTables
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import upload
from kvrelay_kernels.ops import CacheLayer, Kernels

BLOCK_SIZE = 16


class TowerRunner:
    """A tile is a step of its own, so its embeddings cannot depend on any other."""

    def __init__(
        self,
        tower: Tower,
        form: MediaFormat,
        weights: LoadedWeights,
        kernels: Kernels,
        floats: torch.dtype,
    ) -> None:
        self._parts = tower, weights, kernels, floats
        self._form = form
        self._recording: _Recording | None = None

    def pieces(self, tile: Tile, out: NDArray[np.float32]) -> SideWork:
        """The work that fills `out`, with which no other tile's may be mixed."""
        yield partial(self._begin, tile)
        assert self._recording
        yield from self._recording.pieces
        yield partial(self._recording.read, out)

    def _begin(self, tile: Tile) -> None:
        tokens = tile.grid.tokens
        if not self._recording or self._recording.most_tokens < tokens:
            self._recording = None  # First, so that both are never in memory.
            step = 1 << max(tokens.bit_length() - 3, 0)
            self._recording = _Recording(*self._parts, -(-tokens // step) * step)
        self._recording.load(tile, self._normalized(tile.patches))

    def _normalized(self, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
        shape, axis = ((-1, 3), 2) if self._form.channels_last else ((3, -1), 1)
        colours = np.moveaxis(patches.reshape(len(patches), *shape), axis, 0)
        levels = [own[bytes_] for own, bytes_ in zip(self._form.levels, colours, strict=True)]
        return np.stack(levels, axis).reshape(patches.shape)


class _Recording:
    """A tower's ops and buffers, for tiles of up to so many tokens."""

    def __init__(
        self,
        tower: Tower,
        weights: LoadedWeights,
        kernels: Kernels,
        floats: torch.dtype,
        most_tokens: int,
    ) -> None:
        self._tower, self.most_tokens, self._device = tower, most_tokens, kernels.device
        sizes, rows, on_gpu = tower.sizes, most_tokens * tower.merge**2, kernels.backend == CUDA
        # Nothing reads a layer's KV after the layer, so all of them use the same memory.
        layout = KvLayout(1, sizes.num_key_value_heads, sizes.head_dim, BLOCK_SIZE, floats, on_gpu)
        blocks = np.arange(layout.blocks_for(rows), dtype=np.int32)
        cache = cache_type(kernels.backend).allocate(layout, len(blocks), kernels.device)
        tables = BlockTables(cache, slots=1, max_context=rows)
        tables.update(blocks, blocks)
        places = CachePlaces(dict.fromkeys(tower.layers, CacheLayer(0, 0)), {}, None)
        self._rotations = Rotations(0, 0, False, kernels.device, spare=rows)

        def forward(max_rows: int) -> Forward:
            batch = Batch(tables, vocabulary=1, max_rows=max_rows)
            return Forward(
                Rank(), weights, self._rotations, places, batch, batch, sizes.hidden_size
            )

        patches, tokens = self._patches, self._tokens = forward(rows), forward(most_tokens)
        patches.kept[AHEAD] = patches.buffer(AHEAD, 1)
        self._pixels = patches.buffer("pixels", tower.patches.inputs)
        self._outs = [
            tokens.buffer(f"depth {n}", tower.spec.hidden) for n in range(tower.spec.depths)
        ]
        ops = list(tower.ops(patches, tokens, self._pixels, self._outs))
        # A GPU is quick enough to take a tile whole, and each recording has a scratch space there.
        self.pieces = [kernels.record(ops)] if on_gpu else [kernels.record([op]) for op in ops]

    def load(self, tile: Tile, pixels: NDArray[np.float32]) -> None:
        tower, patches, count, device = self._tower, self._patches, len(pixels), self._device
        for forward, length in ((patches, count), (self._tokens, tile.grid.tokens)):
            fields = np.zeros((FIELDS, length), np.int32)
            fields[1:3] = np.arange(length)  # Positions, and the rows of their rotations.
            forward.batch.take(fields)
        self._pixels[:count] = upload(pixels, device)
        patches.kept[AHEAD][:count, 0] = torch.arange(count - 1, -1, -1)
        rows, columns = patch_places(tile.grid, tower.merge)
        if positions := tower.positions:
            table = patches.weights.tensors[positions.table]
            patches.hidden.whole[:count] = positions.embed(
                table, rows.to(device), columns.to(device)
            )
        for (rope, head_dim), table in self._rotations.tables.items():
            assert isinstance(rope, AxialRope)
            table[:count] = rope.rotations(head_dim, rows, columns)

    def read(self, out: NDArray[np.float32]) -> None:
        out[:] = torch.cat([each[: len(out)] for each in self._outs], dim=1).cpu().numpy()
