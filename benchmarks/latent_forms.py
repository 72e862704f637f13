"""Latent attention's two forms, on the heads of DeepSeek V2 Lite. Only the latents are cached."""

import timeit

import torch

from kvrelay.runtime.host import usable_cores
from kvrelay_kernels import ops
from kvrelay_kernels.backends import choose_backend, open_kernels
from kvrelay_kernels.batch import Span
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.matrix import Unpacked
from tests.kernels.runs import batch_of, batch_over

HEADS, LATENT, ROTATED, PLAIN, CONTEXT = 16, 512, 64, 128, 4096


def recorded(kernels, rows, absorbed):
    """Absorbed, the step's own rows are projected. Expanded, every position in the context is."""
    sizes = (1, ROTATED // 2, LATENT // 2) if absorbed else (HEADS, ROTATED + PLAIN, PLAIN)
    layout = KvLayout(1 + absorbed, *sizes[:2], 16, torch.bfloat16, False, sizes[2])
    cache = KvCache.allocate(layout, layout.blocks_for(CONTEXT))
    cache.memory.view(torch.bfloat16).normal_()
    batch, layer = batch_over(cache, rows, CONTEXT), ops.CacheLayer(0, 0, pieces=layout.layers)
    batch.load([Span([0] * rows, CONTEXT - rows, range(cache.block_count))])
    queries, out, latent = (
        torch.randn(rows, HEADS * n * layer.pieces) for n in (*sizes[1:], sizes[2])
    )
    attend = ops.Attend(
        batch, layer, HEADS, queries, 0.07, out, latent_queries=latent if absorbed else None
    )
    projected = batch_of(rows if absorbed else CONTEXT)
    weights = kernels.pack(Unpacked(torch.randn(HEADS * 2 * PLAIN, LATENT).bfloat16()))
    x, y = (torch.randn(projected.rows, n) for n in (weights.inputs, weights.outputs))
    return kernels.record([ops.Matmul(projected, x, weights, y), attend])


async def side_by_side(options):
    kernels = open_kernels(choose_backend(), Cores.exactly(usable_cores()))
    for rows in (1, 256, CONTEXT):
        forms = {
            form: recorded(kernels, rows, form == "absorbed") for form in ("absorbed", "expanded")
        }
        for form, run in list(forms.items()) * (2 * options.rounds + 1):
            figure = f"Latent attention of {rows:,} to 4,096, ms"
            yield form, {figure: 1000 * timeit.timeit(run, number=1)}
