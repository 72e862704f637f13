"""Recurrent layers, step by step."""

import numpy as np
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch, BlockTables
from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import HOST
from tests.kernels.runs import cache_for, seed


def recurrent(kernels, delta_rule, layout, chunk, lengths=(1, 2, 23), dims=(12, 40)):
    """Feeds several sequences through a convolution, a scan and a norm, `chunk` tokens at a time.

    Each step reads one cell and writes another. It overruns by a row, as a rejected draft does.
    """
    (key_dim, value_dim), device, heads = dims, kernels.device, 6
    width = 2 * 2 * key_dim + heads * value_dim
    of_conv, of_scan = -(-width // layout[1]), -(-heads // layout[1])
    floats = 3 * of_conv + of_scan * ops.Scan.head_floats(*dims)
    each, rows = KvLayout(*layout).state_blocks(floats), sum(lengths) + len(lengths)
    cache = cache_for(kernels, 3 * len(lengths) * each, *layout)
    cache.memory.fill_(0xFF)
    tables = BlockTables(cache, slots=len(lengths), max_context=99, state_blocks=each)
    seed(0)
    inputs = [torch.randn(length + 1, width + 2 * heads) for length in lengths]
    weights, bias, norm = (
        torch.randn(*shape).to(device) for shape in ((4, width), (width,), (value_dim,))
    )
    log_rates, step_bias, skip = torch.randn(3, heads).to(device)
    cells = [(2 * s + 1) * tables.width + i for s in range(len(lengths)) for i in range(3 * each)]
    tables.update(*np.array([cells, torch.randperm(len(cells)).tolist()], np.int32))

    batch = Batch(tables, vocabulary=1, max_rows=rows)
    widths = width, width, heads * (1 + delta_rule), heads * value_dim, heads * value_dim
    x, convolved, gates, scanned, out = (torch.zeros(rows, n, device=device) for n in widths)
    sizes = 0, 2 * key_dim, 4 * key_dim, key_dim, value_dim, 3, 0
    rest = (True,) if delta_rule else (False, skip, 0.2, 1.5)
    step = kernels.record(
        [
            ops.Convolve(
                batch, ops.StateLayer(0, of_conv), x, weights, convolved, bias, ops.Activation.SILU
            ),
            ops.Scan(
                batch,
                ops.StateLayer(3 * of_conv, of_scan),
                convolved,
                *sizes,
                gates,
                log_rates - 2,
                step_bias,
                scanned,
                *rest,
            ),
            ops.NormGroups(batch, scanned, ops.Norm(norm, 0.1), value_dim // 2, out),
        ]
    )
    results = [[] for _ in lengths]
    for turn, start in enumerate(range(0, max(lengths), chunk)):
        counts = {slot: min(chunk, n - start) for slot, n in enumerate(lengths) if n > start}
        fields, by_row = [], []
        for slot, count in counts.items():
            fields += [(0, start + i, 0, slot, 0) for i in range(count + 1)]
            sources = [(turn + 1) % 2 if start else NO_CELL] + [SAME_SEQUENCE] * count
            by_row += zip(sources, [*[NO_CELL] * (count - 1), turn % 2, 2], strict=True)
        batch.take(np.array(fields, np.int32).T)
        batch.take_cells(np.array(by_row, np.int32).T)
        taken = torch.cat([inputs[slot][start : start + n + 1] for slot, n in counts.items()])
        x[: batch.rows], gates[: batch.rows] = taken[:, :width], taken[:, -gates.shape[1] :]
        step()
        pieces = out[: batch.rows].to(HOST, copy=True).split([n + 1 for n in counts.values()])
        for slot, piece in zip(counts, pieces, strict=True):
            results[slot].append(piece[:-1])
    return torch.cat([piece for pieces in results for piece in pieces])
