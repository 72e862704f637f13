"""How tokens lie in a block of KV."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from kvrelay_kernels.checks import pair_of, require
from kvrelay_kernels.compact.code import Code, Compact, codes_for

KvDtype = torch.dtype | Compact


@dataclass(frozen=True)
class KvLayout:
    """A block holds every layer contiguously, as [layer][head][keys, values].

    Keys are [dim / pair][slot][pair] and values [slot / pair][dim][pair], so that a CPU reads
    both as the right side of a matmul, with no shuffling. In a compact dtype, units stand for dims.
    """

    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: KvDtype
    by_token: bool = False
    """Keys and values are both [slot][dim] instead, which is what a GPU reads fastest."""

    def __post_init__(self) -> None:
        pair_of(self.floats)
        sizes = (self.layers, self.heads, *self.widths, self.block_size)
        require(min(sizes) > 0 and self.head_dim % 2 == 0, f"{self} is not a valid layout")

    @property
    def codes(self) -> tuple[Code, ...]:
        """For keys and for values, if the dtype is compact."""
        return codes_for(self.dtype, self.head_dim) if isinstance(self.dtype, Compact) else ()

    @property
    def floats(self) -> torch.dtype:
        """What attention multiplies in."""
        return torch.bfloat16 if isinstance(self.dtype, Compact) else self.dtype

    @property
    def element(self) -> torch.dtype:
        return torch.int16 if self.codes else self.floats

    @property
    def widths(self) -> list[int]:
        """The elements of a key, and of a value."""
        return [code.units for code in self.codes] or [self.head_dim] * 2

    @property
    def pair(self) -> int:
        return 1 if self.by_token else pair_of(self.floats)

    @property
    def slots(self) -> int:
        """The block size, padded to a whole pair, and to whole words for the checksum."""
        return self.block_size + -self.block_size % (4 if self.codes else self.pair)

    @cached_property
    def block_bytes(self) -> int:
        return self.layers * self.heads * self.slots * sum(self.widths) * self.element.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def with_heads(self, heads: int) -> "KvLayout":
        return self if heads == self.heads else replace(self, heads=heads)
