"""Storing KV, and attending to it."""

import numpy as np
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Span
from kvrelay_kernels.memory import HOST
from tests.kernels.runs import FIRST, SECOND, batch_over, cache_for, seed


def attend(kernels, dtype, heads, block_size, chunk, lengths=(1, 2, 17, 64, 65, 139), gemma=False):
    """Feeds several sequences through one layer, `chunk` tokens of each at a time."""
    (query_heads, kv_heads, dims), device = heads, kernels.device
    counts = [-(-length // block_size) for length in lengths]
    cache = cache_for(kernels, sum(counts), 2, kv_heads, dims, block_size, dtype)
    cache.memory.fill_(0xFF)  # NaN in every dtype: stale slots must never reach a result.
    seed(0)
    inputs = [torch.randn(length, (query_heads + 2 * kv_heads) * dims) for length in lengths]
    angles = 6 * torch.rand(max(lengths), dims // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    norms = tuple(ops.Norm(each.to(device), 0.1) for each in 2 * torch.rand(2, dims))
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]

    rows = sum(lengths)
    batch = batch_over(cache, rows, max(lengths), slots=6)
    qkv = torch.zeros(rows, inputs[0].shape[1], device=device)
    out = torch.zeros(rows, query_heads * dims, device=device)
    step = kernels.record(
        [
            ops.RopeStore(batch, SECOND, query_heads, qkv, rotations, norms if gemma else None),
            ops.Attend(batch, SECOND, query_heads, qkv, dims**-0.5, out, *(11, 1.5) * gemma),
        ]
    )
    results = [[] for _ in lengths]
    for start in range(0, max(lengths), chunk):
        parts = {i: x[start : start + chunk] for i, x in enumerate(inputs) if len(x) > start}
        batch.load([Span([0] * len(part), start, tables[i]) for i, part in parts.items()])
        qkv[: batch.rows] = torch.cat(list(parts.values()))
        step()
        pieces = out[: batch.rows].to(HOST, copy=True).split(list(map(len, parts.values())))
        for i, piece in zip(parts, pieces, strict=True):
            results[i].append(piece)
    stored = torch.stack(cache.read(tables[-1], range(lengths[-1]), slice(1, 2)))
    return torch.cat([piece for pieces in results for piece in pieces]), stored.cpu()


def store_without_rope(kernels, with_table):
    """The bits of the queries and of the cache, with a table of zero angles or with none."""
    cache = cache_for(kernels, 1, 1, 2, 16, 16, torch.bfloat16)
    batch = batch_over(cache, 9, 16)
    batch.load([Span([0] * 9, 0, [0])])
    seed(0)
    qkv = torch.randn(9, 8 * 16)
    qkv[:, ::5] = -0.0
    qkv = qkv.to(kernels.device)
    table = torch.tensor([[1.0] * 8 + [0.0] * 8] * 16).to(kernels.device) if with_table else None
    kernels.record([ops.RopeStore(batch, FIRST, 4, qkv, table)])()
    return qkv[:, : 4 * 16].cpu().numpy().tobytes(), cache.memory.cpu().numpy().tobytes()


def attend_late(kernels, dtype, block_size, steps, window=0, poison=False):
    """The last rows of a long sequence, each step being a range of positions.

    With `poison`, all that a step cannot see is NaN, and blocks behind the window are given back.
    """
    length, rows = max(step.stop for step in steps), max(map(len, steps))
    cache = cache_for(kernels, -(-length // block_size) + 1, 1, 2, 32, block_size, dtype)
    blocks = list(range(1, cache.block_count))[::-1]
    seed(0)
    cache.write(blocks, range(length), torch.randn(2, length, 1, 2, 32))
    whole = type(cache)(cache.layout, cache.memory.clone())
    queries = 3 * torch.randn(length, 14 * 32)
    qkv, out = (torch.zeros(rows, heads * 32, device=kernels.device) for heads in (14, 10))
    batch = batch_over(cache, rows, length)
    run, results = kernels.record([ops.Attend(batch, FIRST, 10, qkv, 32**-0.5, out, window)]), []
    for step in steps:
        if poison:
            oldest = max(step.start - window + 1, 0)
            cache.memory.fill_(0xFF)
            block, slot = divmod(step.stop - 1, block_size)
            if cache.layout.pair == 2 and slot % 2 == 0:  # RopeStore clears the rest of a pair.
                cache.halves[1][blocks[block], slot // 2, 1] = 0
            at = cache._locate(blocks, range(oldest, step.stop))
            for target, source in zip(cache.halves, whole.halves, strict=True):
                target[at] = source[at]
            blocks[: oldest // block_size] = [0] * (oldest // block_size)
        batch.load([Span([0] * len(step), step.start, blocks)])
        qkv[: len(step)] = queries[step]
        run()
        results.append(out[: len(step)].to(HOST, copy=True))
    return torch.cat(results)


def attend_in_groups(kernels):
    """Two layers use one place in a block through different tables, which change between steps.

    Returns their results, and those of the same layers in two places of one table's blocks.
    """
    device, results = kernels.device, []
    for layers in ([ops.CacheLayer(0, 0), ops.CacheLayer(1, 0)], [FIRST, SECOND]):
        batch = batch_over(cache_for(kernels, 12, 2, 1, 16, 4, torch.float32), 8, 12, 3, 2)
        qkv, out = torch.zeros(2, 8, 48, device=device), torch.zeros(2, 8, 16, device=device)
        seed(0)
        rotations, outputs = torch.rand(12, 16).to(device), []
        stores = [ops.RopeStore(batch, layers[i], 1, qkv[i], rotations) for i in (0, 1)]
        attends = [ops.Attend(batch, layers[i], 1, qkv[i], 0.25, out[i]) for i in (0, 1)]
        step = kernels.record(stores + attends)
        for i in range(3):
            entries = [(slot * 2 + group) * 3 + i for slot in (2, 0) for group in (0, 1)]
            blocks = [11, *range(4 * i, 4 * i + 4)]  # The later of two writes is kept.
            batch.tables.update(*np.array([[entries[0], *entries], blocks], np.int32))
            positions, zeros = [*range(4 * i, 4 * i + 4)] * 2, [0] * 8
            batch.take(np.array([zeros, positions, positions, [2] * 4 + [0] * 4, zeros], np.int32))
            qkv[:] = torch.randn(2, 8, 48)
            step()
            outputs.append(out.to(HOST, copy=True))
        results.append(torch.stack(outputs))
    return results


def attend_ahead(kernels, dtype, window, steps):
    """Positions 250 to 262 see each other, across a segment's end, and so do 505 to 515."""
    cache = cache_for(kernels, 34, 1, 2, 24, 16, dtype)
    blocks, device, results = list(range(34)), kernels.device, []
    seed(0)
    cache.write(blocks, range(530), torch.randn(2, 530, 1, 2, 24))
    queries, ahead = 3 * torch.randn(530, 48), torch.zeros(530, 1)
    for tile in (range(250, 263), range(505, 516)):
        ahead[tile, 0] = torch.arange(len(tile) - 1.0, -1, -1)
    for step in steps:
        batch, out = batch_over(cache, len(step), 530), torch.zeros(len(step), 48, device=device)
        batch.load([Span([0] * len(step), step.start, blocks)])
        own, sees = queries[step].to(device), ahead[step].to(device)
        kernels.record([ops.Attend(batch, FIRST, 2, own, 0.2, out, window, ahead=sees)])()
        results.append(out.cpu())
    return torch.cat(results)


WHOLE_STEPS = range(244, 270), range(500, 520)
CUT_STEPS = range(244, 250), range(250, 263), range(263, 270), range(500, 505), range(505, 520)
