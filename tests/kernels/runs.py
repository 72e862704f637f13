"""Runs one op on seeded inputs, on any back end. Results come back on the host."""

import functools
import math

import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch, Span
from kvrelay_kernels.draw import Draw
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.matrix import Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import Coding, Quantized
from kvrelay_kernels.tiers import CUDA, cache_type

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WEIGHT_DTYPES = [*DTYPES, *Coding]
FORMS = ["plain", "residual", "gated", "layer-norm", "capped"]

seed = torch.default_generator.manual_seed  # torch.manual_seed takes milliseconds, to seed GPUs.


@functools.cache
def yardstick(run, kernels, *arguments):
    """What every tier is compared with, computed once for them all."""
    return run(kernels, *arguments)


def cache_for(kernels, blocks, *layout):
    layout = KvLayout(*layout, by_token=kernels.tier == CUDA)
    return cache_type(kernels.tier).allocate(layout, blocks, kernels.device)


def batch_of(rows, vocabulary=1, tokens=None, device=HOST):
    cache = KvCache.allocate(KvLayout(1, 1, 2, rows, torch.float32), 1, device)
    batch = Batch(cache, vocabulary=vocabulary, max_rows=rows, max_spans=1, max_context=rows)
    batch.load([Span(tokens or [0] * rows, 0, [0])])
    return batch


def assert_close(actual, expected, dtype, roundings=1):
    # In BF16 a sum's last float32 bit can tip the next rounding, by one part in 256.
    # Softmax rounds every weight, so several may tip at once.
    tolerance = roundings * {torch.bfloat16: 4e-3, Coding.INT8: 5e-4, Coding.INT4: 5e-4}.get(
        dtype, 2e-5
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def matmul(kernels, dtype, shape, form, only_row=None):
    (rows, inputs, outputs), device = shape, kernels.device
    seed(0)
    gated = form == "gated"
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias = torch.randn(len(weight)) if form != "plain" else None
    x, out = torch.randn(rows, inputs).to(device), torch.randn(rows, outputs).to(device)
    norm_weight, norm_bias = torch.randn(2, inputs).to(device)
    options = {
        "residual": {"accumulate": True},
        "gated": {"norm": ops.Norm(norm_weight, 0.1), "activation": ops.Activation.SILU},
        "layer-norm": {
            "norm": ops.Norm(norm_weight, 0.1, norm_bias),
            "activation": ops.Activation.GELU,
        },
        "capped": {"cap": 1.5},
    }
    if only_row is not None:
        x, out = x[only_row, None].clone(), out[only_row, None].clone()
    packed = kernels.pack(Unpacked(weight, bias, gated, dtype=dtype))
    batch = batch_of(len(x), device=device)
    kernels.record([ops.Matmul(batch, x, packed, out, **options.get(form, {}))])()
    return out.cpu()


def grouped_matmul(kernels, coding, group, inputs):
    """With zeros and reordered inputs, as from GPTQ. Returns it, and what exact sums would give."""
    seed(0)
    half, groups = 2 ** (coding.bits - 1), -(-inputs // group)
    codes, zeros = (torch.randint(-half, half, (70, n), dtype=torch.int8) for n in (inputs, groups))
    scales, order = (torch.rand(70, groups) / half / inputs**0.5).half(), torch.randperm(inputs)
    weight = Quantized.from_groups(coding, codes, group, scales, zeros, order)
    x, out = torch.randn(3, inputs), torch.zeros(3, 70, device=kernels.device)
    batch = batch_of(3, device=kernels.device)
    kernels.record([ops.Matmul(batch, x.to(kernels.device), kernels.pack(Unpacked(weight)), out)])()
    own = torch.arange(inputs) // group
    return out.cpu(), x[:, order] @ ((codes.float() - zeros[:, own]) * scales[:, own]).T


def embed(kernels, dtype):
    seed(0)
    table = kernels.pack(Unpacked(torch.randn(70, 130), dtype=dtype))
    out, positions = (
        torch.ones(5, 130, device=kernels.device),
        torch.randn(5, 130).to(kernels.device),
    )
    batch = batch_of(5, 90, [9, 10, 33, 79, 80], kernels.device)
    kernels.record([ops.Embed(batch, table, out, 10, 1.5, positions)])()
    return out.cpu()


def experts(kernels, dtype, rows, among_picks):
    """`rows` are some of the same 40. Each goes to three of five experts, then through a norm."""
    seed(0)
    device, count = kernels.device, len(rows)
    up = kernels.pack(Unpacked(torch.randn(5 * 2 * 20, 24) / 5, None, True, 5, dtype))
    down = kernels.pack(Unpacked(torch.randn(5 * 24, 20) / 5, None, False, 5, dtype))
    x, scores = torch.randn(40, 24)[rows].to(device), torch.randn(40, 5).round()[rows].to(device)
    norm, batch = ops.Norm(torch.randn(24).to(device), 0.1), batch_of(count, device=device)
    inner, outputs = (torch.zeros(3 * count, width, device=device) for width in (20, 24))
    routes, mixed = ops.Routes(batch, 5, 3), x.clone()
    step = [
        ops.Route(batch, scores, routes, among_picks),
        ops.Matmul(batch, x, up, inner, activation=ops.Activation.SILU, routes=routes),
        ops.Matmul(batch, inner, down, outputs, routes=routes),
        ops.Combine(batch, outputs, routes, mixed),
        ops.AddNormed(batch, mixed, norm, x),
    ]
    kernels.record(step)()
    return x.cpu()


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
    batch = Batch(cache, vocabulary=1, max_rows=rows, max_spans=6, max_context=max(lengths))
    qkv = torch.zeros(rows, inputs[0].shape[1], device=device)
    out = torch.zeros(rows, query_heads * dims, device=device)
    step = kernels.record(
        [
            ops.RopeStore(batch, 1, query_heads, qkv, rotations, norms if gemma else None),
            ops.Attend(batch, 1, query_heads, qkv, dims**-0.5, out, *(11, 1.5) * gemma),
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


def attend_late(kernels, dtype, block_size, steps, window=0):
    """The last rows of a long sequence, each step being a range of positions."""
    length, rows = max(step.stop for step in steps), max(map(len, steps))
    cache = cache_for(kernels, -(-length // block_size), 1, 2, 32, block_size, dtype)
    blocks = range(cache.block_count)[::-1]
    seed(0)
    cache.write(blocks, range(length), torch.randn(2, length, 1, 2, 32))
    queries = 3 * torch.randn(length, 14 * 32)
    qkv, out = (torch.zeros(rows, heads * 32, device=kernels.device) for heads in (14, 10))
    batch = Batch(cache, vocabulary=1, max_rows=rows, max_spans=1, max_context=length)
    run, results = kernels.record([ops.Attend(batch, 0, 10, qkv, 32**-0.5, out, window)]), []
    for step in steps:
        batch.load([Span([0] * len(step), step.start, blocks)])
        qkv[: len(step)] = queries[step]
        run()
        results.append(out[: len(step)].to(HOST, copy=True))
    return torch.cat(results)


def random_draw(rng, row, vocabulary):
    mask = bytearray(rng.randbytes(vocabulary // 8 + 1))
    mask[0] |= 1
    return Draw(
        row,
        allowed=rng.choice([None, None, bytes(mask)]),
        given=rng.choice([None, None, None, rng.randrange(vocabulary)]),
        temperature=rng.choice([0, 0.01, 0.7, 1, 30]),
        uniform=rng.random(),
        top_k=rng.choice([0, 0, 1, 5, vocabulary - 1, vocabulary + 9]),
        top_p=rng.choice([1, 1, 0, 0.3, 0.95]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        repetition_penalty=rng.choice([1, 0.5, 1.7]),
        penalized=rng.choices(range(vocabulary), k=vocabulary // 3),
        shifts={
            t: rng.choice([-math.inf, -2, 3])
            for t in rng.sample(range(1, vocabulary), vocabulary // 4)
        },
        top_logprobs=rng.choice([None, 0, 1, min(20, vocabulary)]),
    )


def assert_same_picks(picks, expected_picks):
    for pick, expected in zip(picks, expected_picks, strict=True):
        assert (pick.token, pick.rank) == (expected.token, expected.rank)
        assert pick.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert list(dict(pick.top)) == list(dict(expected.top))
        assert dict(pick.top) == pytest.approx(dict(expected.top), abs=1e-5)
