"""The adapters of one matrix, each of which adds x @ down.T @ up to some of its columns."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvrelay_kernels.batch import MOST_ADAPTERS
from kvrelay_kernels.checks import require, require_indices, require_tensor


class Factors(NamedTuple):
    down: torch.Tensor
    """[rank, inputs]: LoRA's A."""
    up: torch.Tensor
    """[rank, outputs]: LoRA's B, transposed and scaled."""


class LowRankTable:
    """Kernels find factors by their addresses, so one recording serves any adapters of any ranks.

    A matrix that stacks several projections has a part for each, with factors of its own.
    """

    def __init__(
        self, inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        require(dtype in (torch.float32, torch.bfloat16), f"factors cannot be {dtype}")
        self.inputs, self.widths, self.dtype = inputs, widths, dtype
        self.parts, self.columns = len(widths), sum(widths)
        starts = list(itertools.accumulate(widths, initial=0))
        self.starts = torch.tensor(starts, dtype=torch.int64, device=device)
        """Each part's first column, and then the end."""
        self.entries = torch.zeros(MOST_ADAPTERS, self.parts, 3, dtype=torch.int64, device=device)
        """For each adapter and part: the addresses of its two factors, and its rank."""
        self.held: dict[int, Sequence[Factors | None]] = {}

    def put(self, adapter: int, parts: Sequence[Factors | None]) -> None:
        """Only between steps. A part that is None is not changed by this adapter."""
        require_indices("adapter", [adapter], MOST_ADAPTERS)
        entries = []
        for factors, width in zip(parts, self.widths, strict=True):
            rank = len(factors.down) if factors else 0
            for tensor, size in zip(factors or (), (self.inputs, width), strict=False):
                require_tensor(
                    "a factor", tensor, self.entries.device, rank, size, dtype=self.dtype
                )
            entries.append([*(each.data_ptr() for each in factors), rank] if factors else [0] * 3)
        self.entries[adapter], self.held[adapter] = torch.tensor(entries), parts

    def remove(self, adapter: int) -> None:
        if self.held.pop(adapter, None):
            self.entries[adapter] = 0
