"""The memory behind a paged KV pool, and how tokens lie in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from kvrelay_kernels.checks import pair_of, require, require_indices
from kvrelay_kernels.checksum import host_checksums
from kvrelay_kernels.memory import HOST, resident_zeros


@dataclass(frozen=True)
class KvLayout:
    """A block holds every layer contiguously, as [layer][head][keys, values].

    Keys are [dim / pair][slot][pair] and values [slot / pair][dim][pair], so that a CPU reads
    both as the right side of a matmul, with no shuffling.
    """

    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype
    by_token: bool = False
    """Keys and values are both [slot][dim] instead, which is what a GPU reads fastest."""

    def __post_init__(self) -> None:
        pair_of(self.dtype)
        sizes = (self.layers, self.heads, self.head_dim, self.block_size)
        require(min(sizes) > 0 and self.head_dim % 2 == 0, f"{self} is not a valid layout")

    @property
    def pair(self) -> int:
        return 1 if self.by_token else pair_of(self.dtype)

    @property
    def slots(self) -> int:
        """The block size, padded to a whole pair."""
        return self.block_size + -self.block_size % self.pair

    @property
    def block_bytes(self) -> int:
        return self.layers * self.heads * 2 * self.slots * self.head_dim * self.dtype.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def with_heads(self, heads: int) -> "KvLayout":
        return self if heads == self.heads else replace(self, heads=heads)


class Region(NamedTuple):
    """Some heads of some tokens in one cache."""

    cache: "KvCache"
    blocks: Sequence[int]
    """Those that hold the tokens, in order."""
    offset: int
    """Of the first token in the first block."""
    heads: slice


class KvCache:
    """Blocks of one layout, over new memory or over bytes that arrived from another worker."""

    def __init__(self, layout: KvLayout, memory: torch.Tensor, first_head: int = 0) -> None:
        in_bytes = memory.dtype == torch.uint8 and memory.is_contiguous()
        require(in_bytes, "a KV cache lies in contiguous bytes")
        self.layout = layout
        self.heads = range(first_head, first_head + layout.heads)
        """Which of the model's it holds."""
        self.memory = memory.view(-1, layout.block_bytes)
        self.block_count = len(self.memory)

    @classmethod
    def allocate(cls, layout: KvLayout, block_count: int, device: torch.device = HOST) -> Self:
        return cls(layout, resident_zeros((block_count, layout.block_bytes), torch.uint8, device))

    @cached_property
    def halves(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys, values: [block][slot / pair][slot % pair][layer][head][dim / pair][dim % pair].

        Made on demand, since a transfer between equal layouts would wait for them and not use them.
        """
        layout = self.layout
        pair, slots, dims = layout.pair, layout.slots, layout.head_dim
        halves = self.memory.view(layout.dtype).unflatten(1, (layout.layers, layout.heads, 2, -1))
        keys, values = halves.unbind(3)

        def by_slot(half: torch.Tensor) -> torch.Tensor:
            half = half.unflatten(-1, (slots // pair, dims // pair, pair, pair))
            return half.permute(0, 3, 6, 1, 2, 4, 5)

        def by_dim(half: torch.Tensor) -> torch.Tensor:
            half = half.unflatten(-1, (dims // pair, slots // pair, pair, pair))
            return half.permute(0, 4, 5, 1, 2, 3, 6)

        return by_slot(keys) if layout.by_token else by_dim(keys), by_slot(values)

    def checksums(self, blocks: Sequence[int]) -> list[int]:
        require_indices("block", blocks, self.block_count)
        return self._checksums(blocks)

    def read(
        self, blocks: Sequence[int], positions: range, layers: slice = slice(None)
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, each as [token][layer][head][dim]."""
        index = self._locate(blocks, positions, layers)
        keys, values = self.halves
        return keys[index].flatten(-2), values[index].flatten(-2)

    def write(
        self,
        blocks: Sequence[int],
        positions: range,
        keys: torch.Tensor,
        values: torch.Tensor,
        layers: slice = slice(None),
        heads: slice = slice(None),
    ) -> None:
        """The inverse of `read`, converting to this cache's dtype."""
        index = self._locate(blocks, positions, layers, heads)
        for target, source in zip(self.halves, (keys, values), strict=True):
            target[index] = source.to(target).unflatten(-1, target.shape[-2:])

    def copy_block(self, source: int, target: int) -> None:
        require_indices("block", (source, target), self.block_count)
        self.memory[target] = self.memory[source]

    def fill(
        self, blocks: Sequence[int], positions: range, source: "KvCache", skip: int = 0
    ) -> None:
        """Stores these positions from `source`, in which the first of them is token `skip`.

        This is the one place where KV changes block size, dtype, order or slice of heads.
        """
        low, high = max(self.heads[0], source.heads[0]), min(self.heads[-1], source.heads[-1])
        if low <= high and positions:
            arrived = range(skip, skip + len(positions))
            self._move(
                source._region(range(source.block_count), arrived, low, high + 1),
                self._region(blocks, positions, low, high + 1),
                len(positions),
            )

    def _checksums(self, blocks: Sequence[int]) -> list[int]:
        return host_checksums(self.memory, blocks)

    def _move(self, source: Region, target: Region, tokens: int) -> None:
        theirs, layout = source.cache, self.layout
        if theirs.layout.with_heads(layout.heads) == layout and source.offset == target.offset == 0:
            ours, others = (
                each.memory.numpy().reshape(each.block_count, layout.layers, len(each.heads), -1)
                for each in (self, theirs)
            )
            for into, block in zip(target.blocks, source.blocks, strict=True):
                ours[into, :, target.heads] = others[block, :, source.heads]
            return
        arrived = theirs.read(source.blocks, range(source.offset, source.offset + tokens))
        keys, values = (half[:, :, source.heads] for half in arrived)
        positions = range(target.offset, target.offset + tokens)
        self.write(target.blocks, positions, keys, values, heads=target.heads)

    def _region(self, table: Sequence[int], positions: range, low: int, high: int) -> Region:
        first, offset = divmod(positions.start, self.layout.block_size)
        end = self.layout.blocks_for(positions.stop)
        require(end <= len(table), f"{positions.stop} tokens need {end} blocks, not {len(table)}")
        require_indices("block", blocks := table[first:end], self.block_count)
        return Region(self, blocks, offset, slice(low - self.heads[0], high - self.heads[0]))

    def _locate(
        self, blocks: Sequence[int], positions: range, *within: slice
    ) -> tuple[torch.Tensor | slice, ...]:
        require_indices("block", blocks, self.block_count)
        at = torch.arange(positions.start, positions.stop)
        slot, pair = at % self.layout.block_size, self.layout.pair
        return (
            torch.tensor(blocks)[at // self.layout.block_size],
            slot // pair,
            slot % pair,
            *within,
        )
