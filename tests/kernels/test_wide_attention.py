"""Attention in large models: wide heads, sinks, chunks, latents and an indexer."""

from typing import NamedTuple

import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA, open_kernels
from kvrelay_kernels.batch import Span
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.quantized_kv.code import KvQuant
from tests.kernels.runs import assert_close, batch_over, cache_for, seed, yardstick


class Form(NamedTuple):
    query_heads: int
    block: tuple[int, int, int]
    """The heads of a block, and the dims of its keys and values."""
    layer: ops.CacheLayer
    chunk: int = 0
    latent: bool = False
    top_k: int = 0


FORMS = {
    "more heads": Form(8, (2, 48, 32), ops.CacheLayer(0, 1, 2), chunk=37),
    "wider heads": Form(4, (2, 16, 16), ops.CacheLayer(0, 1, 1, 3)),
    "latent": Form(70, (1, 16, 80), ops.CacheLayer(0, 1, 1, 2), latent=True),
    "sparse": Form(5, (1, 16, 32), ops.CacheLayer(0, 1, 1, 2), latent=True, top_k=260),
}
DTYPES = torch.bfloat16, torch.float32, KvQuant.FP8, KvQuant.TURBO4


def attend(kernels, form, dtype, block_size, steps):
    """Earlier positions are only stored. The indexer's numbers are small integers, so that its
    sums are exact and many are tied.
    """
    (heads, key_dim, value_dim), device, length = form.block, kernels.device, steps[-1].stop
    sizes = form.layer.span + 1, heads, key_dim, block_size, dtype
    cache = cache_for(kernels, 1, *sizes)
    layout = KvLayout(*sizes, cache.layout.by_token, value_dim)
    cache = type(cache).allocate(layout, layout.blocks_for(length), device)
    cache.memory.fill_(0xFF)
    batch, count, pieces = batch_over(cache, length, length), form.query_heads, form.layer.pieces
    key_dim, value_dim, kv_heads = key_dim * pieces, value_dim * pieces, heads * form.layer.heads
    seed(0)
    inputs = {
        "qkv": torch.randn(length, count * key_dim + kv_heads * (key_dim + value_dim)),
        "latent": torch.randn(length, count * value_dim),
        "index key": torch.randint(2, (length, heads * sum(form.block[1:]))) * 448.0,
        "index queries": torch.randint(-1, 2, (length, 3 * form.block[2])).float(),
        "index weights": torch.randint(-1, 3, (length, 3)).float(),
    }
    qkv, latent, index_key, *index = rows = [each.to(device, copy=True) for each in inputs.values()]
    angles = 6 * torch.rand(length, key_dim // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
    value_norm = ops.Norm(torch.rand(value_dim).to(device), 0.1)
    out, selected = (
        torch.zeros(length, n, device=device) for n in (count * value_dim, form.top_k + 1)
    )
    stores = [ops.RopeStore(batch, form.layer, count, qkv, rotations, value_norm=value_norm)]
    options = {"window": form.chunk, "sinks": 3 * torch.randn(count).to(device)}
    options |= {"sight": ops.Sight.CHUNKED} if form.chunk else {}
    options |= {"query_scales": 1 + torch.rand(length).to(device)}
    options |= {"latent_queries": latent} if form.latent else {}
    reads = [ops.Attend(batch, form.layer, count, qkv, 0.1, out, **options)]
    if form.top_k:
        place, unused = ops.CacheLayer(0, 0), torch.zeros(length, form.block[1], device=device)
        stores.append(ops.RopeStore(batch, place, 0, index_key, unused))
        reads = [
            ops.SelectKeys(batch, place, 3, *index, form.top_k, selected),
            ops.Attend(batch, form.layer, count, qkv, 0.1, out, selected=selected, **options),
        ]
    results = []
    for number, step in enumerate([range(steps[0].start), *steps]):
        batch.load([Span([0] * len(step), step.start, range(cache.block_count)[::-1])])
        for buffer, source in zip(rows, inputs.values(), strict=True):
            buffer[: len(step)] = source[step]
        kernels.record(stores + reads * bool(number))()
        results.append(torch.cat([out, selected], 1)[: len(step)].cpu())
    return torch.cat(results[1:])


def assert_near_the_reference(result, reference, form, dtype, steps):
    if form.top_k and dtype is KvQuant.TURBO4:  # Its rotation breaks ties by rounding.
        form = form._replace(top_k=0)
        expected = attend(reference, form, dtype, 16, steps)
        assert (result[:, : expected.shape[1] - 1] - expected[:, :-1]).std() < expected.std() / 2
        return
    expected = yardstick(attend, reference, form, dtype, 16, steps)
    tolerance = (dtype, 3) if dtype == torch.float32 else (torch.bfloat16, 5)
    assert_close(result[:, : -form.top_k - 1], expected[:, : -form.top_k - 1], *tolerance)
    if form.top_k:
        assert torch.equal(result[-1, -form.top_k :], expected[-1, -form.top_k :])


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_one_result_in_any_steps_and_blocks(kernels, portable, reference, name, dtype):
    form, together = FORMS[name], (range(250, 300),)
    result = attend(kernels, form, dtype, 16, together)
    assert_near_the_reference(result, reference, form, dtype, together)
    apart = range(250, 251), range(251, 262), range(262, 299), range(299, 300)
    for other in (
        attend(kernels, form, dtype, 32, apart),
        yardstick(attend, portable, form, dtype, 7, apart),
    ):
        assert torch.equal(result[:, : -form.top_k - 1], other[:, : -form.top_k - 1])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("more heads", torch.bfloat16),
        ("sparse", torch.float32),
        *(pytest.param(name, KvQuant.TURBO4, marks=pytest.mark.thorough) for name in FORMS),
        pytest.param("wider heads", torch.bfloat16, marks=pytest.mark.thorough),
        pytest.param("latent", torch.bfloat16, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_on_triton(reference, name, dtype):
    pytest.importorskip("triton")
    cuda, form = open_kernels(CUDA, Cores.exactly(1)), FORMS[name]
    form, steps = form._replace(top_k=min(form.top_k, 30)), (range(35, 39),)
    result = attend(cuda, form, dtype, 16, steps)
    assert_near_the_reference(result, reference, form, dtype, steps)
    assert torch.equal(result, attend(cuda, form, dtype, 7, (range(35, 36), range(36, 39))))


def assert_groups_start_after_position_0(kernels, dtype):
    """A step may end after any token, and touches no block before its own."""
    rate, length, dims, device = 4, 19, 32, kernels.device
    cache = cache_for(kernels, 5, 1, 1, dims, rate, dtype)
    batch, place = batch_over(cache, length, length), ops.CacheLayer(0, 0, rate=rate, lead=rate - 1)
    keys, out = (torch.zeros(length, n, device=device) for n in (2 * dims, 4 * rate))
    queries, weights = (torch.ones(length, n, device=device) for n in (dims, 1))
    select = ops.SelectKeys(batch, place, 1, queries, weights, 3, out, True, True)
    run = kernels.record([ops.RopeStore(batch, place, 0, keys, None), select])
    scores = torch.full([length, 1], 100.0)
    scores[::rate, 0] = torch.tensor([1.0, 16, 2, 8, 4])
    for step in (range(1), range(1, 4), range(4, 14), range(14, 16), range(16, length)):
        batch.load([Span([0] * len(step), step.start, range(5))])
        keys[: len(step)], before = scores[step], cache.memory[: step.start // rate].clone()
        run()
        assert torch.equal(cache.memory[: len(before)], before)
        for position, (count, *listed) in zip(step, out.long().tolist(), strict=False):
            left_out = (
                range(5, 9) if position >= 12 else (),
                range(13, 17) if position >= 16 else (),
            )
            assert listed[:count] == sorted(set(range(position + 1)).difference(*left_out))


@pytest.mark.parametrize("dtype", [torch.float32, KvQuant.FP8], ids=str)
def test_groups_that_start_after_position_0(kernels, reference, dtype):
    for each in (kernels, reference):
        assert_groups_start_after_position_0(each, dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, KvQuant.FP8], ids=str)
def test_groups_that_start_after_position_0_on_triton(dtype):
    pytest.importorskip("triton")
    assert_groups_start_after_position_0(open_kernels(CUDA, Cores.exactly(1)), dtype)
