"""The memory behind a paged KV pool, and how tokens lie in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from kvrelay_kernels.checks import pair_of, require, require_indices
from kvrelay_kernels.memory import resident_zeros


@dataclass(frozen=True)
class KvLayout:
    """A block holds every layer contiguously, as [layer][head][keys, values].

    Keys are [dim / pair][slot][pair] and values [slot / pair][dim][pair], so that attention reads
    both as the right side of a matmul, with no shuffling.
    """

    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        pair_of(self.dtype)
        sizes = (self.layers, self.heads, self.head_dim, self.block_size)
        require(min(sizes) > 0 and self.head_dim % 2 == 0, f"{self} is not a valid layout")

    @property
    def slots(self) -> int:
        """The block size, padded to a whole pair."""
        return self.block_size + -self.block_size % pair_of(self.dtype)

    @property
    def block_bytes(self) -> int:
        return self.layers * self.heads * 2 * self.slots * self.head_dim * self.dtype.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class KvCache:
    """Blocks of one layout, over new memory or over bytes that arrived from another worker."""

    def __init__(self, layout: KvLayout, memory: torch.Tensor) -> None:
        require(
            memory.dtype == torch.uint8 and memory.is_cpu and memory.is_contiguous(),
            "a KV cache lies in contiguous host bytes",
        )
        self.layout = layout
        self.memory = memory.view(-1, layout.block_bytes)
        self.block_count = len(self.memory)
        self.bytes = self.memory.numpy()

    @cached_property
    def _halves(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys, values: [block][slot / pair][slot % pair][layer][head][dim / pair][dim % pair].

        Made on demand, since a transfer between equal layouts would wait for them and not use them.
        """
        layout = self.layout
        pair, slots, dims = pair_of(layout.dtype), layout.slots, layout.head_dim
        halves = self.memory.view(layout.dtype).unflatten(1, (layout.layers, layout.heads, 2, -1))
        keys = halves[:, :, :, 0].unflatten(-1, (dims // pair, slots // pair, pair, pair))
        values = halves[:, :, :, 1].unflatten(-1, (slots // pair, dims // pair, pair, pair))
        return keys.permute(0, 4, 5, 1, 2, 3, 6), values.permute(0, 3, 6, 1, 2, 4, 5)

    @classmethod
    def allocate(cls, layout: KvLayout, block_count: int) -> "KvCache":
        return cls(layout, resident_zeros((block_count, layout.block_bytes), torch.uint8))

    def copy_block(self, source: int, target: int) -> None:
        require_indices("block", (source, target), self.block_count)
        self.bytes[target] = self.bytes[source]

    def read(
        self, blocks: Sequence[int], positions: range, layers: slice = slice(None)
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values, each as [token][layer][head][dim]."""
        index = self._locate(blocks, positions, layers)
        keys, values = self._halves
        return keys[index].flatten(-2), values[index].flatten(-2)

    def write(
        self,
        blocks: Sequence[int],
        positions: range,
        keys: torch.Tensor,
        values: torch.Tensor,
        layers: slice = slice(None),
    ) -> None:
        """The inverse of `read`, converting to this cache's dtype."""
        index = self._locate(blocks, positions, layers)
        for target, source in zip(self._halves, (keys, values), strict=True):
            target[index] = source.to(self.layout.dtype).unflatten(-1, target.shape[-2:])

    def fill(
        self, blocks: Sequence[int], positions: range, source: "KvCache", skip: int = 0
    ) -> None:
        """Stores these positions from `source`, in which the first of them is token `skip`.

        This is the one place where KV changes block size or dtype.
        """
        first, offset = divmod(positions.start, self.layout.block_size)
        if source.layout == self.layout and offset == skip == 0:
            targets = blocks[first : self.layout.blocks_for(positions.stop)]
            require_indices("block", targets, self.block_count)
            for index, target in enumerate(targets):
                self.bytes[target] = source.bytes[index]
        else:
            arrived = source.read(range(source.block_count), range(skip, skip + len(positions)))
            self.write(blocks, positions, *arrived)

    def _locate(
        self, blocks: Sequence[int], positions: range, layers: slice
    ) -> tuple[torch.Tensor | slice, ...]:
        require_indices("block", blocks, self.block_count)
        at = torch.arange(positions.start, positions.stop)
        slot, pair = at % self.layout.block_size, pair_of(self.layout.dtype)
        return torch.tensor(blocks)[at // self.layout.block_size], slot // pair, slot % pair, layers
