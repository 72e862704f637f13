"""The layout of a KV block in memory."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from kvrelay_kernels.checks import pair_of, require
from kvrelay_kernels.quantized_kv.code import Code, KvQuant, codes_for

KvDtype = torch.dtype | KvQuant


@dataclass(frozen=True)
class KvLayout:
    """A block holds all of its layers contiguously, as [layer][head][keys, values].

    Keys are [dim / pair][slot][pair] and values [slot / pair][dim][pair], so that a CPU reads both
    as a matmul's right operand. In quantized KV, 16-bit units take the place of dims.
    """

    layers: int
    heads: int
    head_dim: int
    block_size: int
    dtype: KvDtype
    by_token: bool = False
    """Keys and values are both [slot][dim] instead, which is what a GPU reads fastest."""
    value_dim: int = 0
    """How many dims a value has. By default that is `head_dim`, which a key has."""

    def __post_init__(self) -> None:
        pair_of(self.floats)
        object.__setattr__(self, "value_dim", self.value_dim or self.head_dim)
        sizes = (self.layers, self.heads, *self.widths, self.block_size)
        whole_words = self.head_dim % 2 == 0 and sum(self.dims) % 4 == 0
        require(min(sizes) > 0 and whole_words, f"{self} is not a valid layout")

    @property
    def dims(self) -> tuple[int, int]:
        return self.head_dim, self.value_dim

    @property
    def codes(self) -> tuple[Code, ...]:
        """The formats of keys and of values, if the KV is quantized."""
        if not isinstance(self.dtype, KvQuant):
            return ()
        return tuple(codes_for(self.dtype, dims)[half] for half, dims in enumerate(self.dims))

    @property
    def floats(self) -> torch.dtype:
        """The dtype that attention multiplies in."""
        return torch.bfloat16 if isinstance(self.dtype, KvQuant) else self.dtype

    @property
    def element(self) -> torch.dtype:
        return torch.int16 if self.codes else self.floats

    @property
    def widths(self) -> list[int]:
        """How many elements a key has, and a value."""
        return [code.units for code in self.codes] or list(self.dims)

    @property
    def pair(self) -> int:
        return 1 if self.by_token else pair_of(self.floats)

    @property
    def slots(self) -> int:
        """The block size, padded to a whole pair, and to whole words for the checksum."""
        return self.block_size + -self.block_size % (4 if self.codes else self.pair)

    @cached_property
    def block_elements(self) -> int:
        return self.layers * self.heads * self.slots * sum(self.widths)

    @cached_property
    def block_bytes(self) -> int:
        return self.block_elements * self.element.itemsize

    @property
    def layer_floats(self) -> int:
        """How many floats fit in one head of one layer."""
        return self.share_floats // self.layers

    @property
    def share_floats(self) -> int:
        """How many floats of recurrent state fit in one head's bytes of a block."""
        return self.block_bytes // self.heads // 4

    def state_blocks(self, floats: int) -> int:
        """The blocks for a state that has so many floats in each head's share."""
        return -(-floats // self.share_floats)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def with_size(self, layers: int, heads: int) -> "KvLayout":
        same = (layers, heads) == (self.layers, self.heads)
        return self if same else replace(self, layers=layers, heads=heads)
