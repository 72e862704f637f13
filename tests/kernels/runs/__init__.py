"""Each function runs one op on seeded inputs, on any backend. Results come back on the host.

This module has what they share.
"""

import functools

import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA, cache_type
from kvrelay_kernels.batch import Batch, BlockTables, Span
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import K_QUANTS, WeightQuant

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FIRST, SECOND = ops.CacheLayer(0, 0), ops.CacheLayer(0, 1)
seed = torch.default_generator.manual_seed  # torch.manual_seed takes milliseconds, to seed GPUs.


@functools.cache
def yardstick(run, kernels, *arguments):
    """What every backend is compared with, computed once for them all."""
    return run(kernels, *arguments)


def cache_for(kernels, blocks, *layout):
    layout = KvLayout(*layout, by_token=kernels.backend == CUDA)
    return cache_type(kernels.backend).allocate(layout, blocks, kernels.device)


def batch_over(cache, max_rows, max_context, slots=1, groups=1, vocabulary=1, **options):
    tables = BlockTables(cache, slots=slots, max_context=max_context, groups=groups)
    return Batch(tables, vocabulary=vocabulary, max_rows=max_rows, **options)


def batch_of(rows, vocabulary=1, tokens=None, device=HOST):
    cache = KvCache.allocate(KvLayout(1, 1, 2, rows, torch.float32), 1, device)
    batch = batch_over(cache, rows, rows, vocabulary=vocabulary)
    batch.load([Span(tokens or [0] * rows, 0, [0])])
    return batch


def assert_close(actual, expected, dtype, roundings=1):
    # In BF16 a sum's last float32 bit can tip the next rounding, by one part in 256.
    # Softmax rounds every weight, so several may tip at once.
    # An input that is rounded to 8 bits can tip in the same way.
    tips = dtype in (torch.bfloat16, WeightQuant.INT8, *K_QUANTS)
    tolerance = roundings * (4e-3 if tips else 2e-5)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
