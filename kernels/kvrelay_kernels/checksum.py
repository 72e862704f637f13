"""The checksum of a block of KV. It is a sum, so that a GPU can take its terms in any order.

Word i of the block adds mix(word + (i + 1) * STEP), modulo 2^64. `mix` is a bijection, so damage
within one word always shows. cpu/csrc/checksum.h and cuda/kv.py compute the same.
"""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from kvrelay_kernels.cpu.library import installed_library, pointer

STEP, MULTIPLIER = 0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9


def host_checksums(memory: torch.Tensor, blocks: Sequence[int]) -> list[int]:
    """`memory` has a row of bytes for each block."""
    if (library := installed_library()) is None:
        return [reference_checksum(memory[block]) for block in blocks]
    start, size = memory.data_ptr(), memory.shape[1]
    sums = array("Q", [start + block * size for block in blocks])
    library.kvk_checksums(pointer(sums), len(sums), size)
    return sums.tolist()


def reference_checksum(block: torch.Tensor) -> int:
    words = block.numpy().view("<u8")
    mixed = words + np.arange(1, len(words) + 1, dtype=np.uint64) * STEP
    mixed = (mixed ^ mixed >> 32) * MULTIPLIER
    return int((mixed ^ mixed >> 32).sum())
