"""Runs one op on seeded inputs, on any backend. Results come back on the host."""

import functools
import math
import random

import numpy as np
import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA, cache_type
from kvrelay_kernels.batch import Batch, BlockTables, Span
from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.matrix import Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import FP4, K_QUANTS, KScales, Quantized, WeightQuant, stack
from kvrelay_kernels.sampling import Constraints, SamplingMetadata, TokenCounts, default_params

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WEIGHT_DTYPES = [*DTYPES, WeightQuant.INT8, WeightQuant.FP8, *K_QUANTS]
K_STACKS = {
    "q4k": [(WeightQuant.Q4K, 256)],
    "q5k": [(WeightQuant.Q5K, 128)],
    "q6k": [(WeightQuant.Q6K, 256, False)],
    "q4k-q5k": [(WeightQuant.Q4K, 256), (WeightQuant.Q5K, 256)],
    "q5k-q6k": [(WeightQuant.Q5K, 128), (WeightQuant.Q6K, 128, False)],
}
FORMS = [
    "plain",
    "residual",
    "gated",
    "layer-norm",
    "capped",
    "scaled",
    "gate",
    "squared",
    "clamped",
]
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


def matmul(kernels, dtype, shape, form, only_row=None):
    (rows, inputs, outputs), device = shape, kernels.device
    seed(0)
    gated = form in ("gated", "clamped")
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
        "clamped": {"activation": ops.Activation.QUICK_GELU, "limit": 0.8, "up_offset": 1},
        "capped": {"cap": 1.5},
        "gate": {"activation": ops.Activation.SIGMOID, "multiply": True},
        "squared": {"activation": ops.Activation.SQUARED_RELU, "scale": 0.1},
        "scaled": {"cap": 1.5, "scale": 0.3, "accumulate": True},
    }
    if only_row is not None:
        x, out = x[only_row, None].clone(), out[only_row, None].clone()
    packed = kernels.pack(Unpacked(weight, bias, gated, dtype=dtype))
    batch = batch_of(len(x), device=device)
    kernels.record([ops.Matmul(batch, x, packed, out, **options.get(form, {}))])()
    return out.cpu()


def in_8_bits(rows, inputs):
    """Inputs that rounding leaves as they are. The first row's are the largest, for overflows."""
    terms = torch.randint(-127, 128, (rows, inputs)).float()
    terms[0], terms[:, ::16] = 127, 127
    return terms * 2.0 ** torch.randint(-8, -5, (rows, inputs))[:, torch.arange(inputs) // 64]


def multiplied(kernels, x, weight):
    out = torch.zeros(len(x), weight.shape[0], device=kernels.device)
    batch = batch_of(len(x), device=kernels.device)
    kernels.record([ops.Matmul(batch, x.to(kernels.device), kernels.pack(Unpacked(weight)), out)])()
    return out.cpu()


def grouped_matmul(kernels, coding, group, inputs):
    """With zeros and reordered inputs, as from GPTQ. Returns it, and what exact sums would give."""
    seed(0)
    half, groups = 2 ** (coding.bits - 1), -(-inputs // group)
    codes, zeros = (torch.randint(-half, half, (70, n), dtype=torch.int8) for n in (inputs, groups))
    scales, order = (torch.rand(70, groups) / half / inputs**0.5).half(), torch.randperm(inputs)
    codes[0], codes[1] = -half, half - 1
    weight = Quantized.from_groups(coding, codes, group, scales, zeros, order)
    x, own = in_8_bits(7, inputs), torch.arange(inputs) // group
    exact = x @ ((codes.float() - zeros[:, own]) * scales[:, own]).T
    return multiplied(kernels, x[:, order.argsort()], weight), exact


def k_quant(coding, run, mins=True):
    """70 outputs of 512 inputs, and the floats that they stand for."""
    low, size = -32 if coding is WeightQuant.Q6K else 0, K_QUANTS[coding]
    codes = torch.randint(low, low + 2**coding.bits, (70, 512 // run, run), dtype=torch.int8)
    codes[0], codes[1] = low, low + 2**coding.bits - 1
    scales = (torch.rand(2, 70, 512 // run, 1) / 2**coding.bits / 2000).half()  # Denormals too.
    bytes_ = torch.randint(-128, 128, (2, 70, 512 // run, run // size), dtype=torch.int8)
    steps, depths = (scales.double() * bytes_).repeat_interleave(size, dim=-1)
    parts = scales[0, ..., 0], bytes_[0], scales[1, ..., 0], bytes_[1]
    weight = Quantized.from_k_quant(coding, codes, KScales(*parts[: 2 + 2 * mins]), 512)
    return weight, (codes * steps - mins * depths).flatten(1).float()


def k_quant_matmul(kernels, forms, rows):
    """Returns it for a stack of those forms, and what exact sums would give."""
    seed(0)
    weights, floats = zip(*(k_quant(*form) for form in forms), strict=True)
    x = in_8_bits(rows, 512)
    return multiplied(kernels, x, stack(weights)), x @ torch.cat(floats).T


def fp4_matmul(kernels, coding, rows, inputs):
    """Returns it, and what exact sums would give. The first output and row are the largest."""
    seed(0)
    packed = torch.randint(256, (70, inputs // 2), dtype=torch.uint8)
    # For NVFP4 these include zero and denormals.
    bounds = (0, 40) if coding is WeightQuant.NVFP4 else (119, 125)
    scales = torch.randint(*bounds, (70, inputs // FP4[coding]), dtype=torch.uint8)
    x, packed[0], packed[1] = in_8_bits(rows, inputs), 0x77, 0xFF
    halves = zip(packed.chunk(2), scales.chunk(2), (0.3, 0.1), strict=True)
    weight = stack([Quantized.from_fp4(coding, *half) for half in halves])
    return multiplied(kernels, x, weight), x @ weight.floats().T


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


SPREAD = range(2), range(2, 3), range(3, 5)


def experts(kernels, dtype, rows, renormalize, parts=(range(5),)):
    """`rows` are some of the same 40. Each goes to three of five experts, then through a norm.

    Each of `parts` has matrices of its own, as a rank has under expert parallelism.
    """
    seed(0)
    device, count = kernels.device, len(rows)
    ups, downs = torch.randn(5, 2 * 20, 24) / 5, torch.randn(5, 24, 20) / 5
    x, scores = torch.randn(40, 24)[rows].to(device), torch.randn(40, 5).round()[rows].to(device)
    norm, batch = ops.Norm(torch.randn(24).to(device), 0.1), batch_of(count, device=device)
    inner, outputs = (torch.zeros(3 * count, width, device=device) for width in (20, 24))
    routes, mixed = ops.Routes(batch, 5, 3), x.clone()
    step = [ops.Route(batch, scores, routes, renormalize)]
    for part in parts:
        up, down = (
            kernels.pack(Unpacked(each[part].flatten(0, 1), None, each is ups, len(part), dtype))
            for each in (ups, downs)
        )
        own = routes.only_to(part)
        step.append(ops.Matmul(batch, x, up, inner, activation=ops.Activation.SILU, routes=own))
        step.append(ops.Matmul(batch, inner, down, outputs, routes=own))
    step += [ops.Combine(batch, outputs, routes, mixed), ops.AddNormed(batch, mixed, norm, x)]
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


def copy_columns(kernels, normed):
    """Returns the result, and what it should be."""
    seed(0)
    x, out, weight, device = torch.randn(3, 70), torch.randn(3, 50), torch.rand(70), kernels.device
    expected, out = out.clone(), out.to(device)
    expected[:, 5:38] = (torch.rms_norm(x, [70], weight, 0.1) if normed else x)[:, 20:53]
    norm = ops.Norm(weight.to(device), 0.1) if normed else None
    batch = batch_of(3, device=device)
    kernels.record([ops.CopyColumns(batch, x.to(device), out, 20, 33, 5, norm)])()
    return out.cpu(), expected


def sample(kernels, logits, samples):
    """Each sample is a dict of PARAMS' and Constraints' fields, its prompt and its generated."""
    params, constraints = default_params(len(samples)), {}
    counts = TokenCounts(len(samples), logits.shape[1], kernels.device)
    for index, each in enumerate(map(dict, samples)):
        if "prompt" in each:
            params["counts_row"][index] = row = len(samples) - 1 - index
            counts.reset(row, each.pop("prompt"))
            generated = np.array(each.pop("generated", ()), int)
            counts.add(np.full_like(generated, row), generated)
        if own := {name: each.pop(name) for name in Constraints._fields if name in each}:
            constraints[index] = Constraints(**own)
        for name, value in each.items():
            params[name][index] = value
    return kernels.sample(logits.to(kernels.device), SamplingMetadata(params, constraints, counts))


def random_samples(vocabulary, rows, count):
    """Returns logits, and samples from them."""
    rng = random.Random(vocabulary)
    seed(vocabulary)
    logits = 3 * torch.randn(rows, vocabulary)
    logits[0] = logits[0].round()  # Ties.
    return logits, [_random_sample(rng, index % rows, vocabulary) for index in range(count)]


def _random_sample(rng, row, vocabulary):
    mask = bytearray(rng.randbytes(vocabulary // 8 + 1))
    mask[0] |= 1
    prompt, generated = (rng.choices(range(vocabulary), k=vocabulary // 3) for _ in range(2))
    constraints = {
        "allowed": rng.choice([None, None, bytes(mask)]),
        "draft": rng.choices(range(vocabulary), k=rng.choice([0, 4])),
        "logit_bias": {
            token: rng.choice([-math.inf, -2.1, 3])
            for token in rng.sample(range(1, vocabulary), vocabulary // 4)
        },
    }
    return {
        "row": row,
        "given": rng.choice([-1, -1, -1, rng.randrange(vocabulary)]),
        "temperature": (temperature := rng.choice([0, 0.01, 0.7, 1, 30])),
        "processed": row % 2 == 0 and temperature != 0.01,  # There, weights underflow unequally.
        "uniform": rng.random(),
        "top_k": rng.choice([0, 0, 1, 5, vocabulary - 1, vocabulary + 9, 2**32 + 1]),
        "top_p": rng.choice([1, 1, 0, 0.3, 0.95]),
        "min_p": rng.choice([0, 0, 0.1, 1]),
        "repetition_penalty": rng.choice([1, 0.5, 1.7]),
        "frequency_penalty": rng.choice([0, -0.7, 1.1]),
        "presence_penalty": rng.choice([0, -1.3, 0.4]),
        "top_logprobs": rng.choice([-1, 0, 1, min(20, vocabulary)]),
        **rng.choice([{}, constraints, constraints]),
        **rng.choice([{}, *[{"prompt": prompt, "generated": generated}] * 2]),
    }


def assert_same_samples(output, expected):
    assert output.tokens == expected.tokens
    assert output.logprobs.keys() == expected.logprobs.keys()
    for ours, theirs in zip(output.logprobs.values(), expected.logprobs.values(), strict=True):
        assert ours.rank == theirs.rank
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        assert list(dict(ours.top)) == list(dict(theirs.top))
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5)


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


def experts_among_equals(kernels, scoring):
    """Of four groups of three, the last three tie. So do two experts in each."""
    batch = batch_of(1, device=kernels.device)
    scores = torch.tensor([[0.0, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1, 0]], device=kernels.device)
    routes = ops.Routes(batch, 12, 3)
    kernels.record([ops.Route(batch, scores, routes, True, 1, scoring, None, 4, 2)])()
    return routes.chosen.tolist()


def route_by_sigmoid(kernels, renormalize, groups):
    """Returns the sums of each row's chosen vectors, times their weights."""
    seed(0)
    device, batch = kernels.device, batch_of(20, device=kernels.device)
    scores, bias = torch.randn(20, 12).to(device), torch.randn(12).to(device) / 3
    routes, x, out = (
        ops.Routes(batch, 12, 3),
        torch.randn(60, 5).to(device),
        torch.ones(20, 5, device=device),
    )
    route = ops.Route(
        batch,
        scores,
        routes,
        renormalize,
        2.5,
        ops.Scoring.SIGMOID,
        bias,
        groups,
        min(groups, 2),
        0.1,
    )
    kernels.record([route, ops.Combine(batch, x, routes, out, accumulate=False)])()
    return torch.cat([out.cpu(), routes.chosen.view(20, 3).cpu()], 1)


MAPPINGS = [
    {"activation": ops.Activation.EXACT_GELU, "scale": 3.0},
    {"low": -0.5, "high": 0.25, "multiply": True},
    {"accumulate": True, "only": torch.tensor([[1.0], [0], [1]])},
]


def map_columns(kernels, mapping):
    seed(0)
    x, out = (torch.randn(3, width).to(kernels.device) for width in (70, 50))
    options = {k: v.to(x) if torch.is_tensor(v) else v for k, v in MAPPINGS[mapping].items()}
    kernels.record([ops.MapColumns(batch_of(3, device=x.device), x, out, 20, 33, 5, **options)])()
    return out.cpu()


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
