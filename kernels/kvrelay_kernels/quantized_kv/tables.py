"""Codebooks and rotations, with the same bits on every machine. Stored KV depends on them."""

import functools
import hashlib
import itertools
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

LLOYD_ROUNDS = 3000  # The five-bit codebook converges after about 2,000.


class Codebook(NamedTuple):
    """A code is a sign bit above the index of a magnitude."""

    magnitudes: torch.Tensor
    """In ascending order, and exact in BF16."""
    bounds: torch.Tensor
    """The thresholds between magnitudes. A number's index is how many of them it reaches."""

    @property
    def bits(self) -> int:
        return len(self.magnitudes).bit_length()

    @property
    def levels(self) -> torch.Tensor:
        return torch.cat([self.magnitudes, -self.magnitudes])


@functools.cache
def lloyd_max(bits: int) -> Codebook:
    """The codebook of least squared error for a standard normal, as rotated coordinates are."""
    normal, count = NormalDist(), 1 << bits - 1
    levels = [(index + 0.5) * 3 / count for index in range(count)]
    for _ in range(LLOYD_ROUNDS):
        edges = [0, *((a + b) / 2 for a, b in itertools.pairwise(levels)), float("inf")]
        cells = itertools.pairwise((normal.pdf(edge), normal.cdf(edge)) for edge in edges)
        levels = [(low[0] - high[0]) / (high[1] - low[1]) for low, high in cells]
    return _nearest_of(torch.tensor(levels).bfloat16().float())


@functools.cache
def e4m3() -> Codebook:
    """FP8's codebook without denormals, so that a shift and an add convert any code to BF16."""
    book = _nearest_of(((torch.arange(128, dtype=torch.int32) + 960) << 20).view(torch.float32))
    book.bounds[:8], book.bounds[-1] = 0, torch.inf
    return book


@functools.cache
def rotation(dims: int, seed: str) -> torch.Tensor:
    """A random orthogonal matrix. LAPACK's would differ from one machine to the next."""
    noise = np.frombuffer(hashlib.shake_256(seed.encode()).digest(12 * dims * dims), np.uint8)
    rows = noise.reshape(dims, dims, 12).sum(-1) - 12 * 127.5  # Nearly normal.
    for index, row in enumerate(rows):  # cumsum adds in a fixed order, and sum does not.
        row /= np.sqrt((row * row).cumsum()[-1])
        later = rows[index + 1 :]
        later -= (later * row).cumsum(1)[:, -1:] * row
    return torch.from_numpy(rows).float()


def _nearest_of(magnitudes: torch.Tensor) -> Codebook:
    return Codebook(magnitudes, (magnitudes[:-1] + magnitudes[1:]) / 2)
