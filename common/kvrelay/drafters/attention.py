"""A trained drafter's attention. It is cached in the model's blocks, whatever shape those have.

Where its heads are no multiple of a block's, as beside latent attention, each head's key and value
lie side by side in one cached value. The layer then attends as latent attention does: a query is
padded with zeros so that it meets only the key, and the result is read from the value's place.
"""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.attention import Attention, window_of
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.rope import Rope
from kvrelay.layers.shape import Shape, kv_heads_of
from kvrelay_kernels.ops import Attend, CopyColumns, GatherColumns, Op, RopeStore, Rotate
from kvrelay_kernels.ops.operands import MOST_PIECES


def window_in(config: Any, number: int) -> int:
    return window_of(config, number) if getattr(config, "layer_types", None) else 0


class DrafterAttention(Attention):
    def __init__(self, config: Any, pool: Shape, **options: Any) -> None:
        """`pool` is the shape of the model."""
        kv, rope = kv_heads_of(config), Rope.from_config(config, partial=True)
        dims = self._dims = kv.key_dim
        self._packed = pool.head_dim != pool.value_dim or bool(dims % pool.head_dim)
        heads = pool._replace(head_dim=dims, value_dim=dims) if self._packed else pool
        super().__init__(config, rope, blocks_of=heads, bias=config.attention_bias, **options)
        if self._packed:
            pieces = -(-2 * dims // pool.value_dim)
            self.cache_multiples = self.cache_multiples[0], pieces
            self._key_width, self._width = pieces * pool.head_dim, pieces * pool.value_dim
            padded = self._key_width + 2 * self._width
            self.floats_per_row += (config.num_attention_heads + kv.total) * (dims + padded)
        if self.cache_multiples[1] > MOST_PIECES:
            raise ValueError(f"its heads of {dims} dims are too wide for the model's cache")

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        if not self._packed:
            yield from super().store(forward, residual)
            return
        batch, qkv, dims = forward.batch, self._qkv(forward), self._dims
        queries, keys = map(len, self._heads(forward.rank))
        norms = map(forward.weights.norm, self.head_norms or (None, None))
        yield from self._project(forward, residual, qkv)
        for first, count, norm in zip((0, queries), (queries, keys), norms, strict=True):
            x = forward.buffer("to rotate", count * dims)
            yield CopyColumns(batch, qkv, x, first * dims, count * dims, 0)
            yield Rotate(batch, x, dims, forward.rotations.table(self.rope, dims), norm)
            yield CopyColumns(batch, x, qkv, 0, count * dims, first * dims)
        pairs = torch.arange(queries * dims, qkv.shape[1]).view(2, keys, dims).transpose(0, 1)
        sources = torch.cat([torch.full([keys * self._key_width], -1), self._padded(pairs)])
        stored = forward.buffer("to store", len(sources))
        yield _gather(forward, qkv, sources, stored)
        yield RopeStore(batch, forward.places.kv[self], 0, stored, None)

    def _attend(
        self, forward: Forward, residual: ResidualLayer, queries: torch.Tensor, source: Layer
    ) -> Iterator[Op]:
        if not self._packed:
            yield from super()._attend(forward, residual, queries, source)
            return
        heads, dims = len(self._heads(forward.rank).query), self._dims
        padded, both = (forward.buffer(n, heads * self._width) for n in ("padded", "both attended"))
        sources = self._padded(torch.arange(heads * dims).view(heads, dims))
        yield _gather(forward, queries, sources, padded)
        yield Attend(
            forward.batch,
            forward.places.kv[self],
            heads,
            forward.buffer("zero queries", heads * self._key_width),
            self._scale,
            both,
            skips_first=self.skips_first,
            latent_queries=padded,
            **self._options,
        )
        values = torch.arange(both.shape[1]).view(heads, -1)[:, dims : 2 * dims]
        attended = forward.sharded("attended", self._output_dims)
        yield _gather(forward, both, values.flatten(), attended.own)
        yield from forward.add_output(attended, self.out, residual)

    def _padded(self, columns: torch.Tensor) -> torch.Tensor:
        """Fills each head's columns up to a cached value's width, with -1 for a zero."""
        columns = columns.flatten(1)
        padding = 0, self._width - columns.shape[1]
        return torch.nn.functional.pad(columns, padding, value=-1).flatten()


def _gather(forward: Forward, x: torch.Tensor, sources: torch.Tensor, out: torch.Tensor) -> Op:
    return GatherColumns(forward.batch, x, sources.to(x.device, torch.float32), out, 0)
