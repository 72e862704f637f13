"""What the cores can do at best: multiply-adds and reads per second."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.tiers import open_kernels

READ_BYTES = 256 << 20  # Far beyond any cache, for each core.


class Limits:
    def __init__(self, tier, cores):
        self._kernels = open_kernels(tier, Cores.exactly(1))
        self._shares = resident_zeros((cores, READ_BYTES), torch.uint8)
        self._threads = ThreadPoolExecutor(cores)

    def operations(self, integers=False):
        def probe(_):
            return self._kernels.probe_multiply_add(5_000_000, integers)

        return max(self._rate(probe) for _ in range(3))

    def bytes(self):
        return max(self._rate(partial(self._kernels.probe_read, streams=n)) for n in (1, 2, 4, 8))

    def _rate(self, probe):
        started = time.perf_counter()
        return sum(self._threads.map(probe, self._shares)) / (time.perf_counter() - started)


def weights_in_a_step(shape):
    attention = 2 * (shape.query_heads + shape.kv_heads) * shape.head_dim
    return shape.hidden * (shape.layers * (attention + 3 * shape.intermediate) + shape.vocabulary)


def prefill_operations(shape, tokens):
    """Only work that is done counts: the last layer goes past its KV for the final token alone."""
    queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = shape.hidden * (queries + 2 * keys)
    rest = shape.hidden * (queries + 3 * shape.intermediate)
    full = shape.layers - 1
    matmuls = tokens * (shape.layers * qkv + full * rest) + rest + shape.hidden * shape.vocabulary
    attention = 2 * queries * (full * tokens * (tokens + 1) / 2 + tokens)
    return 2 * (matmuls + attention)
