"""Random weights for benchmarks. They are the same on every machine and rank."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from kvrelay.loader.hashes import TensorHashes
from kvrelay.loader.source import TensorSlice

VERSION = 1
WINDOWS = 1 << 20  # Each row is a slice of one random vector, which is much faster than sampling.
_CONFIG_DTYPES = {"float16": torch.float16, "float32": torch.float32}


class RandomWeights:
    def __init__(self, config: dict[str, Any]) -> None:
        named = config.get("dtype") or config.get("torch_dtype")
        self.dtype = _CONFIG_DTYPES.get(str(named), torch.bfloat16)
        self.files: Sequence[Path] = []
        self.hashes = TensorHashes(enabled=False)
        self._vectors: dict[int, torch.Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def check(self, wanted: TensorSlice) -> float | None:
        return None

    def refuse_unchecked(self) -> None:
        pass

    def read(self, wanted: TensorSlice) -> torch.Tensor:
        name, shape, rows, *_ = wanted
        if wanted.indices:
            return torch.arange(shape[-1] * (len(shape) - 1) or 1).expand(shape)
        if not shape:  # The bound of a clamp.
            return torch.tensor([-1e4 if name.endswith("min") else 1e4])
        if len(shape) == 1:
            return torch.full(
                [len(rows)], float(name.endswith(("weight", "scale", "scalar"))), dtype=self.dtype
            )
        starts = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode())).random_raw(shape[0])
        own = torch.from_numpy((starts[wanted.row_index] % WINDOWS).astype(np.int64))
        width = math.prod(shape[1:])
        return self._vector(width).unfold(0, width, 1)[own].view(-1, *shape[1:])

    def finish(self) -> str:
        self._vectors.clear()
        return f"random-{VERSION}"

    def _vector(self, width: int) -> torch.Tensor:
        """The random vector, scaled so that a matmul keeps the variance of its input."""
        if width not in self._vectors:
            noise = np.random.PCG64(VERSION).random_raw(WINDOWS + width).astype(np.int16)
            scaled = torch.from_numpy(noise).float() * ((3 / width) ** 0.5 / 2**15)
            self._vectors[width] = scaled.to(self.dtype)
        return self._vectors[width]
