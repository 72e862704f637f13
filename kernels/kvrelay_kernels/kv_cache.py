"""The memory of a paged KV pool, and reading, writing and converting the tokens in it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.checksum import host_checksums
from kvrelay_kernels.cpu import quantized_kv
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import HOST, resident_zeros
from kvrelay_kernels.quantized_kv.code import Code

ALL = slice(None)


class Region(NamedTuple):
    """Some layers and heads of some tokens in one cache."""

    cache: "KvCache"
    blocks: Sequence[int]
    """The blocks that hold the tokens, in order."""
    offset: int
    """The first token's slot in the first block."""
    layers: slice
    heads: slice


class KvCache:
    """Blocks of one layout, over new memory or over bytes that arrived from another worker."""

    def __init__(self, layout: KvLayout, memory: torch.Tensor, first_head: int = 0) -> None:
        in_bytes = memory.dtype == torch.uint8 and memory.is_contiguous()
        require(in_bytes, "a KV cache lies in contiguous bytes")
        self.layout = layout
        self.heads = range(first_head, first_head + layout.heads)
        """Which of the model's KV heads this cache holds."""
        self.memory = memory.view(-1, layout.block_bytes)
        self.block_count = len(self.memory)

    @classmethod
    def allocate(cls, layout: KvLayout, block_count: int, device: torch.device = HOST) -> Self:
        return cls(layout, resident_zeros((block_count, layout.block_bytes), torch.uint8, device))

    @cached_property
    def halves(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the keys and the values: [block][slot / pair][slot % pair][layer][head][dims].

        The dims take two axes. They are made lazily, since a plain copy of blocks needs neither.
        """
        layout = self.layout
        pair, slots, pairs = layout.pair, layout.slots, layout.slots // layout.pair
        heads = self.memory.view(layout.element).unflatten(1, (layout.layers, layout.heads, -1))
        keys, values = heads.split_with_sizes([slots * width for width in layout.widths], dim=3)

        def by_slot(half: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(half, -1, (pairs, -1, 1, pair)).permute(0, 3, 6, 1, 2, 4, 5)

        def by_dim(half: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(half, -1, (-1, pairs, pair, pair)).permute(0, 4, 5, 1, 2, 3, 6)

        return by_slot(keys) if layout.by_token else by_dim(keys), by_slot(values)

    def checksums(self, blocks: Sequence[int]) -> list[int]:
        require_indices("block", blocks, self.block_count)
        return self._checksums(blocks)

    def cut(self, blocks: Sequence[int], layers: range, heads: range) -> "KvCache":
        """A copy of these layers and heads of some blocks. The heads count from its own first."""
        layout = self.layout
        require_indices("block", blocks, self.block_count)
        require_indices("layer", (layers.start, layers.stop - 1), layout.layers)
        require_indices("head", (heads.start, heads.stop - 1), layout.heads)
        cells = self.memory.view(self.block_count, layout.layers, layout.heads, -1)
        copy = self._gather(cells[:, _slice(layers), _slice(heads)], blocks)
        return type(self)(layout.with_size(len(layers), len(heads)), copy, self.heads[heads.start])

    def read(
        self, blocks: Sequence[int], positions: range, layers: slice = ALL
    ) -> list[torch.Tensor]:
        """Keys and values, each as floats in [token][layer][head][dim]."""
        halves = self._read_elements(blocks, positions, layers)
        return _recoded(halves, self.layout.codes, self._decode)

    def write(
        self,
        blocks: Sequence[int],
        positions: range,
        halves: Sequence[torch.Tensor],
        layers: slice = ALL,
    ) -> None:
        """The inverse of `read`, converting to this cache's dtype."""
        halves = _recoded(halves, self.layout.codes, self._encode)
        self._write_elements(blocks, positions, halves, layers)

    def copy_block(self, source: int, target: int) -> None:
        require_indices("block", (source, target), self.block_count)
        self.memory[target] = self.memory[source]

    def fill(
        self,
        blocks: Sequence[int],
        positions: range,
        source: "KvCache",
        skip: int = 0,
        layers: tuple[range, range] | None = None,
    ) -> None:
        """Stores these positions from `source`, in which the first of them is token `skip`.

        `layers` are the source's and those that they become here, if not all. This is the one place
        where KV changes block size, dtype, order or slice of heads.
        """
        low, high = max(self.heads[0], source.heads[0]), min(self.heads[-1], source.heads[-1])
        if low <= high and positions:
            tokens = range(0, positions[-1] + 1 - positions.start, positions.step)
            theirs, ours = layers or (range(self.layout.layers),) * 2
            arrived, heads = range(source.block_count), range(low, high + 1)
            self._move(
                source._region(arrived, skip, tokens, theirs, heads),
                self._region(blocks, positions.start, tokens, ours, heads),
                tokens,
            )

    def read_state(self, blocks: Sequence[int], floats: range, heads: slice = ALL) -> torch.Tensor:
        """Part of each head's share of the recurrent state in these blocks, as [head][float]."""
        covering, skip = self._state_blocks(blocks, floats)
        shares = self._shares()[covering, :, heads].permute(2, 0, 1, 3).flatten(1)
        return shares[:, skip : skip + len(floats)]

    def write_state(
        self, blocks: Sequence[int], floats: range, new: torch.Tensor, heads: slice = ALL
    ) -> None:
        covering, skip = self._state_blocks(blocks, floats)
        whole = self.read_state(covering, range(len(covering) * self.layout.share_floats), heads)
        whole[:, skip : skip + len(floats)] = new
        by_block = whole.unflatten(1, (len(covering), self.layout.layers, -1))
        self._shares()[covering, :, heads] = by_block.permute(1, 2, 0, 3)

    def fill_state(
        self, blocks: Sequence[int], floats: range, source: "KvCache", skip: int = 0
    ) -> None:
        """Stores this part of a recurrent state, which begins at float `skip` of `source`."""
        low, high = max(self.heads[0], source.heads[0]), min(self.heads[-1], source.heads[-1])
        if low > high or not floats:
            return
        ours, theirs = (slice(low - c.heads[0], high + 1 - c.heads[0]) for c in (self, source))
        each, done = self.layout.share_floats, 0
        alike = (source.layout.share_floats, source.layout.layers) == (each, self.layout.layers)
        if alike and not (skip % each or floats.start % each):
            shares, arrived, done = self._shares(), source._shares(), len(floats) // each * each
            whole = self._state_blocks(blocks, floats[:done])[0]
            for block, content in zip(whole, arrived[skip // each :], strict=False):
                shares[block, :, ours] = content[:, theirs]
        if rest := floats[done:]:
            wanted = range(skip + done, skip + len(floats))
            self.write_state(
                blocks, rest, source.read_state(range(source.block_count), wanted, theirs), ours
            )

    def _shares(self) -> torch.Tensor:
        """The memory as [block][layer][head][float], whatever the dtype of its KV."""
        floats = self.memory.view(torch.float32)
        return torch.unflatten(floats, 1, (self.layout.layers, len(self.heads), -1))

    def _state_blocks(self, blocks: Sequence[int], floats: range) -> tuple[list[int], int]:
        """Those of a state's blocks that hold the floats, and how many floats come before them."""
        first, skip = divmod(floats.start, self.layout.share_floats)
        require((end := self.layout.state_blocks(floats.stop)) <= len(blocks), "too few blocks")
        require_indices("block", covering := list(blocks[first:end]), self.block_count)
        return covering, skip

    def _checksums(self, blocks: Sequence[int]) -> list[int]:
        return host_checksums(self.memory, blocks)

    def _gather(self, cells: torch.Tensor, blocks: Sequence[int]) -> torch.Tensor:
        return torch.stack([cells[block] for block in blocks])

    def _move(self, source: Region, target: Region, tokens: range) -> None:
        """`tokens` count from each region's offset."""
        theirs, layout = source.cache, self.layout
        alike = theirs.layout.with_size(layout.layers, layout.heads) == layout
        if alike and source.offset == target.offset == 0 and tokens.step == 1:
            ours, others = (
                c.memory.numpy().reshape(c.block_count, c.layout.layers, len(c.heads), -1)
                for c in (self, theirs)
            )
            for into, block in zip(target.blocks, source.blocks, strict=True):
                ours[into, target.layers, target.heads] = others[block, source.layers, source.heads]
            return
        self._convert(source, target, tokens)

    def _convert(self, source: Region, target: Region, tokens: range) -> None:
        theirs, ours = source.cache.layout, self.layout
        old, new = (range(r.offset, r.offset + tokens.stop, tokens.step) for r in (source, target))
        halves = source.cache._read_elements(source.blocks, old, source.layers, source.heads)
        if theirs.dtype != ours.dtype:
            floats = _recoded(halves, theirs.codes, self._decode)
            halves = _recoded(floats, ours.codes, self._encode)
        self._write_elements(target.blocks, new, halves, target.layers, target.heads)

    def _encode(self, code: Code, vectors: torch.Tensor) -> torch.Tensor:
        return quantized_kv.encode(code, vectors.float())

    def _decode(self, code: Code, units: torch.Tensor) -> torch.Tensor:
        return quantized_kv.decode(code, units)

    def _read_elements(
        self, blocks: Sequence[int], positions: range, *within: slice
    ) -> list[torch.Tensor]:
        index = self._locate(blocks, positions, *within)
        return [half[index].flatten(-2) for half in self.halves]

    def _write_elements(
        self, blocks: Sequence[int], positions: range, new: Sequence[torch.Tensor], *within: slice
    ) -> None:
        index = self._locate(blocks, positions, *within)
        for target, source in zip(self.halves, new, strict=True):
            target[index] = source.to(target).unflatten(-1, target.shape[-2:])

    def _region(
        self, table: Sequence[int], start: int, tokens: range, layers: range, heads: range
    ) -> Region:
        first, offset = divmod(start, self.layout.block_size)
        end = self.layout.blocks_for(stop := start + tokens.stop)
        require(end <= len(table), f"{stop} tokens need {end} blocks, not {len(table)}")
        require_indices("block", blocks := table[first:end], self.block_count)
        require_indices("layer", (layers.start, layers.stop - 1), self.layout.layers)
        own = slice(heads.start - self.heads[0], heads.stop - self.heads[0])
        return Region(self, blocks, offset, _slice(layers), own)

    def _locate(
        self, blocks: Sequence[int], positions: range, *within: slice
    ) -> tuple[torch.Tensor | slice, ...]:
        require_indices("block", blocks, self.block_count)
        at = torch.arange(positions.start, positions.stop, positions.step)
        slot, pair = at % self.layout.block_size, self.layout.pair
        block = torch.tensor(blocks)[at // self.layout.block_size]
        return block, slot // pair, slot % pair, *within


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _recoded(
    halves: Sequence[torch.Tensor],
    codes: Sequence[Code],
    convert: Callable[[Code, torch.Tensor], torch.Tensor],
) -> list[torch.Tensor]:
    if not codes:
        return list(halves)
    return [
        convert(code, half.flatten(0, -2).contiguous()).view(*half.shape[:-1], -1)
        for code, half in zip(codes, halves, strict=True)
    ]
