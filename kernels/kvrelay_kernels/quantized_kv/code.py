"""How one key or value is quantized to 16-bit units, which a block stores as it would BF16 numbers.

A vector is rotated, and cut into sections. Each section is divided by its own scale, and each
number is rounded to the nearest code. The codes are packed into interleaved bit streams, so that
one vector instruction unpacks many: dim i goes to stream i % streams, in every streams-th unit.
"""

import functools
import math
from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

import torch

from kvrelay_kernels.quantized_kv.tables import Codebook, e4m3, lloyd_max, rotation

DIMS_STEP, MAX_DIMS = 16, 256
TINY = 1e-30  # Keeps a vector of zeros from dividing by zero.


class KvQuant(Enum):
    """A quantized KV dtype. Its value is the bits for each number."""

    FP8 = 8
    TURBO4 = 4
    TURBO3 = 3


class Scaling(IntEnum):
    LARGEST = 0
    """The largest number becomes 448."""
    RMS = 1
    """TurboQuant's own scale: the least squared error, but it shrinks inner products."""
    UNBIASED = 2
    """The same codes, scaled so that the vector's inner product with itself is kept."""


class Section(NamedTuple):
    book: Codebook
    first_dim: int
    dims: int
    first_unit: int


class Code:
    def __init__(
        self,
        dims: int,
        books: Sequence[Codebook],
        streams: int,
        scaling: Scaling,
        rotation: torch.Tensor | None = None,
    ) -> None:
        """Each codebook makes one section. The sections' BF16 scales follow all of the codes."""
        self.dims, self.streams, self.scaling, self.rotation = dims, streams, scaling, rotation
        self.inverse_rotation = None if rotation is None else rotation.T.contiguous()
        self.sections: list[Section] = []
        each, units = dims // len(books), 0
        for index, book in enumerate(books):
            self.sections.append(Section(book, index * each, each, units))
            units += -(-each // streams * book.bits // 16) * streams
        self.first_scale, self.units = units, units + len(books)
        self.levels = torch.cat([book.levels for book in books])
        self.places = torch.tensor(self._places(), dtype=torch.int32).T.contiguous()
        """For each dim: the unit of its code, the unit that the code spills into, its shift, its
        mask, where its codebook starts in `levels`, and the unit of its scale."""

    def _places(self) -> Sequence[tuple[int, ...]]:
        places, first_level = [], 0
        for scale, (book, _, dims, first_unit) in enumerate(self.sections, self.first_scale):
            for dim in range(dims):
                row, shift = divmod(dim // self.streams * book.bits, 16)
                unit = first_unit + row * self.streams + dim % self.streams
                spill = unit + self.streams * (shift + book.bits > 16)
                places.append((unit, spill, shift, (1 << book.bits) - 1, first_level, scale))
            first_level += 1 << book.bits
        return places

    def encode(self, vectors: torch.Tensor) -> torch.Tensor:
        """The fallback in plain torch, whose bits may depend on the batch."""
        rotated = vectors if self.rotation is None else vectors @ self.rotation
        parts = rotated.chunk(len(self.sections), dim=1)
        codes, scales = zip(*map(self._quantize, self.sections, parts), strict=True)
        unit, spill, shift = self.places[:3]
        shifted = torch.cat(codes, dim=1) << shift
        units = shifted.new_zeros(len(vectors), self.first_scale)
        units.index_add_(1, unit, shifted & 0xFFFF).index_add_(1, spill, shifted >> 16)
        return torch.cat([units.short(), *(scale.view(torch.int16) for scale in scales)], dim=1)

    def unpack(self, units: torch.Tensor) -> torch.Tensor:
        """Dequantizes without rotating back. This is exact on any device."""
        unit, spill, shift, mask, first_level, scale = self.places.to(units.device)
        bits = units[:, unit].int() & 0xFFFF | units[:, spill].int() << 16
        levels = self.levels.to(units.device)[first_level + (bits >> shift & mask)]
        return levels * units[:, scale].view(torch.bfloat16)

    def decode(self, units: torch.Tensor) -> torch.Tensor:
        rotated = self.unpack(units)
        return rotated if self.inverse_rotation is None else rotated @ self.inverse_rotation

    def _quantize(self, section: Section, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        book, sizes, squares = section.book, x.abs(), x.square().sum(1, keepdim=True)
        if self.scaling is Scaling.LARGEST:
            scale = (sizes.amax(1, keepdim=True) / 448 + TINY).bfloat16()
        else:
            scale = (squares / section.dims + TINY).sqrt().bfloat16()
        index = torch.bucketize(sizes / scale, book.bounds, right=True, out_int32=True)
        if self.scaling is Scaling.UNBIASED:
            overlap = (sizes * book.magnitudes[index]).sum(1, keepdim=True)
            scale = (squares / (overlap + TINY)).bfloat16()
        return index | (x < 0).int() << book.bits - 1, scale


def is_codable(dims: int) -> bool:
    return dims % DIMS_STEP == 0 and dims <= MAX_DIMS


@functools.cache
def codes_for(dtype: KvQuant, dims: int) -> tuple[Code, Code]:
    """The format of keys, and that of values."""
    if not is_codable(dims):
        raise ValueError(
            f"{dtype.name.lower()} needs a head_dim that is a multiple of {DIMS_STEP} "
            f"up to {MAX_DIMS}, not {dims}"
        )
    bits = dtype.value
    streams = dims * math.gcd(bits, 16) // 16  # The most streams that leave no bit unused.
    if dtype is KvQuant.FP8:
        largest = Scaling.LARGEST
        return Code(dims, [e4m3()] * 2, 2, largest), Code(dims, [e4m3()], streams, largest)
    key_books = lloyd_max(bits - 1), lloyd_max(bits + 1)
    return (
        Code(dims, key_books, 2, Scaling.UNBIASED, _by_rope_speed(dims)),
        Code(dims, [lloyd_max(bits)], streams, Scaling.RMS, rotation(dims, "values")),
    )


def _by_rope_speed(dims: int) -> torch.Tensor:
    """Rotates RoPE's high-frequency dims apart from its low-frequency ones, which have outliers."""
    both = torch.block_diag(rotation(dims // 2, "quick"), rotation(dims // 2, "slow"))
    quick, quick_partners, slow, slow_partners = both.chunk(4)
    return torch.cat([quick, slow, quick_partners, slow_partners])
