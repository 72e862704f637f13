"""Each C tier is close to the reference, and has exactly the portable tier's bits."""

import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch, Span
from kvrelay_kernels.kv_cache import KvCache, KvLayout

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WEIGHT_DTYPES = [*DTYPES, torch.int8]


def batch_of(rows, vocabulary=1, tokens=None):
    cache = KvCache.allocate(KvLayout(1, 1, 2, rows, torch.float32), 1)
    batch = Batch(cache, vocabulary=vocabulary, max_rows=rows, max_spans=1, max_context=rows)
    batch.load([Span(tokens or [0] * rows, 0, [0])])
    return batch


def assert_close(actual, expected, dtype, roundings=1):
    # In BF16 a sum's last float32 bit can tip the next rounding, by one part in 256.
    # Softmax rounds every weight, so several may tip at once.
    tolerance = roundings * {torch.bfloat16: 4e-3, torch.int8: 5e-4}.get(dtype, 2e-5)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def matmul(kernels, dtype, shape, form, only_row=None):
    rows, inputs, outputs = shape
    torch.manual_seed(0)
    gated = form == "gated"
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias = torch.randn(len(weight)) if form != "plain" else None
    x, out = torch.randn(rows, inputs), torch.randn(rows, outputs)
    norm = ops.RmsNorm(torch.randn(inputs), 0.1) if gated else None
    if only_row is not None:
        x, out = x[only_row, None].clone(), out[only_row, None].clone()
    packed = kernels.pack(weight, bias, gated=gated, dtype=dtype)
    kernels.record([ops.Matmul(batch_of(len(x)), x, packed, out, norm, form == "residual")])()
    return out


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("form", ["plain", "residual", "gated"])
def test_matmul(kernels, portable, reference, dtype, form):
    shapes = [(rows, 33, 65) for rows in range(1, 14)]
    for shape in [*shapes, (1, 1, 1), (2, 576, 31), (97, 17, 130), (200, 64, 64)]:
        result = matmul(kernels, dtype, shape, form)
        assert_close(result, matmul(reference, dtype, shape, form), dtype)
        assert torch.equal(result, matmul(portable, dtype, shape, form))
        assert torch.equal(result[-1:], matmul(kernels, dtype, shape, form, only_row=-1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed_returns_the_rows_exactly(kernels, dtype):
    torch.manual_seed(0)
    table = (torch.randn(70, 9) * torch.logspace(-7, 4, 9)).to(dtype)  # FP16 denormals too.
    tokens, out = [0, 69, 15, 16, 64], torch.zeros(5, 9)
    kernels.record([ops.Embed(batch_of(5, 70, tokens), kernels.pack(table), out)])()
    assert torch.equal(out, table[tokens].float())


def test_int8_weights_are_within_half_a_step_of_their_own_run(kernels):
    torch.manual_seed(0)
    table = torch.randn(300, 150)
    table[:, 64:128] *= 1000
    table[7] = 0
    out, packed = torch.ones(300, 150), kernels.pack(table, dtype=torch.int8)
    kernels.record([ops.Embed(batch_of(300, 300, list(range(300))), packed, out)])()
    for exact, rounded in zip(table.split(64, 1), out.split(64, 1), strict=True):
        assert ((exact - rounded).abs() <= exact.abs().amax(1, keepdim=True) / 252).all()


def test_int8_sums_hold_the_extremes_and_pass_on_what_is_not_finite(kernels):
    x = torch.tensor([[-3e30], [0], [1e-20], [1], [1]]).repeat(1, 4096)
    x[3, 5], x[4, 4000] = torch.nan, -torch.inf
    out, packed = torch.zeros(5, 1), kernels.pack(torch.full((1, 4096), 127.0), dtype=torch.int8)
    kernels.record([ops.Matmul(batch_of(5), x, packed, out)])()
    torch.testing.assert_close(out[:3], x[:3, :1] * 127 * 4096, rtol=1e-5, atol=0)
    assert not out[3:].isfinite().any()


def test_select_rows(kernels):
    cache = batch_of(4).cache
    batch = Batch(cache, vocabulary=1, max_rows=2, max_spans=2, max_context=4, max_source_rows=5)
    batch.load([Span([0], 3, [0]), Span([0], 1, [0])], sources=[4, 1])
    x, out = torch.randn(5, 7), torch.zeros(2, 7)
    kernels.record([ops.SelectRows(batch, x, out)])()
    assert torch.equal(out, x[[4, 1]])


LENGTHS = (1, 2, 17, 64, 65, 139)


def attend(kernels, dtype, heads, block_size, chunk):
    """Feeds several sequences through one layer, `chunk` tokens of each at a time."""
    query_heads, kv_heads, dims = heads
    layout = KvLayout(2, kv_heads, dims, block_size, dtype)
    counts = [layout.blocks_for(length) for length in LENGTHS]
    cache = KvCache.allocate(layout, sum(counts))
    cache.memory.fill_(0xFF)  # NaN in every dtype: stale slots must never reach a result.
    torch.manual_seed(0)
    inputs = [torch.randn(length, (query_heads + 2 * kv_heads) * dims) for length in LENGTHS]
    angles = 6 * torch.rand(max(LENGTHS), dims // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1)
    tables = [table.tolist() for table in torch.randperm(sum(counts)).split(counts)]

    rows = sum(LENGTHS)
    batch = Batch(cache, vocabulary=1, max_rows=rows, max_spans=6, max_context=max(LENGTHS))
    qkv, out = torch.zeros(rows, inputs[0].shape[1]), torch.zeros(rows, query_heads * dims)
    step = kernels.record(
        [
            ops.RopeStore(batch, 1, query_heads, qkv, rotations),
            ops.Attend(batch, 1, query_heads, qkv, dims**-0.5, out),
        ]
    )
    results = [[] for _ in LENGTHS]
    for start in range(0, max(LENGTHS), chunk):
        parts = {i: x[start : start + chunk] for i, x in enumerate(inputs) if len(x) > start}
        batch.load([Span([0] * len(part), start, tables[i]) for i, part in parts.items()])
        qkv[: batch.rows] = torch.cat(list(parts.values()))
        step()
        pieces = out[: batch.rows].clone().split([len(part) for part in parts.values()])
        for i, piece in zip(parts, pieces, strict=True):
            results[i].append(piece)
    stored = torch.stack(cache.read(tables[-1], range(LENGTHS[-1]), slice(1, 2)))
    return torch.cat([piece for pieces in results for piece in pieces]), stored


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 6), (2, 1, 80), (26, 1, 16)], ids=str)
def test_attention(kernels, portable, reference, dtype, heads):
    expected, expected_kv = attend(reference, dtype, heads, block_size=5, chunk=200)
    simplest, _ = attend(portable, dtype, heads, block_size=16, chunk=200)
    assert_close(simplest, expected, dtype, roundings=3)
    for block_size, chunk in [(16, 1), (48, 37), (1, 64), (7, 15)]:
        result, kv = attend(kernels, dtype, heads, block_size, chunk)
        assert torch.equal(result, simplest), (block_size, chunk)
        assert torch.equal(kv, expected_kv)


def attend_late(kernels, dtype, block_size, steps):
    """The last rows of a long sequence, each step being a range of positions."""
    layout = KvLayout(1, 2, 32, block_size, dtype)
    cache = KvCache.allocate(layout, layout.blocks_for(800))
    blocks = range(cache.block_count)[::-1]
    torch.manual_seed(0)
    cache.write(blocks, range(800), *torch.randn(2, 800, 1, 2, 32))
    queries, qkv, out = (
        3 * torch.randn(800, 14 * 32),
        torch.zeros(20, 14 * 32),
        torch.zeros(20, 320),
    )
    batch = Batch(cache, vocabulary=1, max_rows=20, max_spans=1, max_context=800)
    run, results = kernels.record([ops.Attend(batch, 0, 10, qkv, 32**-0.5, out)]), []
    for step in steps:
        batch.load([Span([0] * len(step), step.start, blocks)])
        qkv[: len(step)] = queries[step]
        run()
        results.append(out[: len(step)].clone())
    return torch.cat(results)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_over_several_segments(kernels, portable, reference, dtype):
    """Rows in ones and twos have their segments shared among threads. Twenty at once do not."""
    together = [range(246, 266), range(759, 779)]
    simplest = attend_late(portable, dtype, 16, together)
    assert_close(simplest, attend_late(reference, dtype, 16, together), dtype, roundings=3)
    for block_size, rows in [(48, 20), (7, 20), (16, 1), (7, 2)]:
        steps = [step[first : first + rows] for step in together for first in range(0, 20, rows)]
        assert torch.equal(attend_late(kernels, dtype, block_size, steps), simplest)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_kv_is_rounded_as_torch_rounds_at_the_edges_of_the_range(kernels, dtype):
    values = torch.tensor([0, 2**-25, 1.5 * 2**-24, 6.1e-5, 1 + 2**-11, -1 - 2**-8, 65519, 65520])
    cache = KvCache.allocate(KvLayout(1, 1, 8, 1, dtype), 1)
    batch = Batch(cache, vocabulary=1, max_rows=1, max_spans=1, max_context=1)
    batch.load([Span([0], 0, [0])])
    kernels.record([ops.RopeStore(batch, 0, 1, values.repeat(1, 3), torch.zeros(1, 8))])()
    assert torch.equal(cache.read([0], range(1))[1].flatten(), values.to(dtype))


def test_progress_rises_and_the_callers_float_mode_is_restored(kernels):
    before = kernels.progress()
    matmul(kernels, torch.float32, (1, 1, 1), "plain")
    assert kernels.progress() > before
    assert torch.tensor(1e-38) / 10 > 0
