"""fp8 and TurboQuant: their error, their size, and attention over them on each C backend."""

import hashlib
from dataclasses import replace

import pytest
import torch

from kvrelay_kernels.cpu import quantized_kv
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.quantized_kv.code import Code, KvQuant, Scaling, codes_for
from kvrelay_kernels.quantized_kv.tables import lloyd_max, rotation
from tests.kernels.runs import assert_close, yardstick
from tests.kernels.runs.attention import attend, attend_late

each_dtype = pytest.mark.parametrize("dtype", KvQuant, ids=lambda dtype: dtype.name)


def round_trip(code, vectors):
    return quantized_kv.decode(code, quantized_kv.encode(code, vectors))


def lopsided(count, dims):
    """Unit vectors, with a few outlier channels that only a rotation makes harmless."""
    torch.manual_seed(0)
    return torch.nn.functional.normalize(torch.randn(count, dims) * torch.randn(count, dims).exp())


@pytest.mark.parametrize(("bits", "papers"), [(1, 0.36), (2, 0.117), (3, 0.03), (4, 0.009)])
def test_the_error_on_unit_vectors_is_the_papers(bits, papers):
    vectors, code = (
        lopsided(2000, 128),
        Code(128, [lloyd_max(bits)], 8, Scaling.RMS, rotation(128, "")),
    )
    error = (round_trip(code, vectors) - vectors).square().sum(1).mean()
    print(f"{bits} bits: {error:.4f}")
    assert error == pytest.approx(papers, abs=0.0049 if bits < 4 else 0.0005)  # As it rounds them.


@pytest.mark.parametrize("dtype", [KvQuant.TURBO4, KvQuant.TURBO3])
def test_keys_give_unbiased_inner_products_where_values_would_shrink_them(dtype):
    keys = lopsided(4000, 64)
    queries = keys + torch.randn_like(keys) / 8
    as_keys, as_values = (
        (round_trip(code, keys) * queries).sum() / (keys * queries).sum()
        for code in codes_for(dtype, 64)
    )
    assert as_keys == pytest.approx(1, abs=0.002)
    assert as_values < 0.995


def test_fp8_is_e4m3_under_a_scale():
    vectors, code = lopsided(500, 64), codes_for(KvQuant.FP8, 64)[1]
    units = quantized_kv.encode(code, vectors)
    scales, stored = units[:, 32:].view(torch.bfloat16).float(), units[:, :32].contiguous()
    stored = stored.view(torch.float8_e4m3fn).view(-1, 32, 2).transpose(1, 2).flatten(1).float()
    expected = (vectors / scales).to(torch.float8_e4m3fn).float()
    normal = expected.abs() >= 2**-6
    assert torch.equal(stored[normal], expected[normal])
    assert torch.equal(quantized_kv.decode(code, units), stored * scales)


@pytest.mark.parametrize("dims", [64, 80, 128, 256])
def test_the_same_memory_holds_more_tokens(dims):
    plain = KvLayout(30, 3, dims, 16, torch.bfloat16)
    gains = [plain.block_bytes / replace(plain, dtype=dtype).block_bytes for dtype in KvQuant]
    assert all(gain >= least for gain, least in zip(gains, (1.9, 3.4, 4.3), strict=True)), gains


@each_dtype
@pytest.mark.parametrize("dims", [16, 80, 256])
def test_c_and_torch_agree(dtype, dims):
    vectors = lopsided(200, dims) * torch.logspace(-8, 8, 200)[:, None]
    vectors[0] = 0
    for code in codes_for(dtype, dims):
        units = quantized_kv.encode(code, vectors)
        assert (units != code.encode(vectors)).any(1).sum() <= 2  # One may lie on a bound.
        assert torch.equal(units[7:8], quantized_kv.encode(code, vectors[7:8]))
        apart = (quantized_kv.decode(code, units) - code.decode(units)).norm(dim=1)
        assert (apart <= 1e-5 * vectors.norm(dim=1) + 1e-12).all()


@each_dtype
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_what_is_not_finite_stays_so(dtype, bad):
    vectors = torch.ones(2, 64)
    vectors[1, 40] = bad
    for code in codes_for(dtype, 64):
        assert round_trip(code, vectors).isfinite().all(1).tolist() == [True, False]


def test_the_codes_are_those_that_disks_and_peers_have():
    """If this changes, the dtype needs a new name."""
    vectors = (torch.arange(9 * 64) * 7919 % 201 - 100).view(9, 64) / 8
    units = [
        quantized_kv.encode(code, vectors) for dtype in KvQuant for code in codes_for(dtype, 64)
    ]
    assert hashlib.sha256(torch.cat(units, 1).numpy()).hexdigest()[:16] == "705139d96d442d3f"


@each_dtype
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 1, 80), (14, 7, 16)], ids=str)
def test_attention(kernels, portable, reference, dtype, heads):
    lengths = 1, 17, 83
    expected, expected_kv = yardstick(attend, reference, dtype, heads, 5, 200, lengths)
    simplest, _ = yardstick(attend, portable, dtype, heads, 16, 200, lengths)
    assert_close(simplest, expected, torch.bfloat16, roundings=6)
    for block_size, chunk in [(16, 1), (48, 37), (7, 15)]:
        result, kv = attend(kernels, dtype, heads, block_size, chunk, lengths)
        assert torch.equal(result, simplest), (block_size, chunk)
        assert torch.equal(kv, expected_kv)


@each_dtype
def test_attention_over_several_segments(kernels, reference, dtype):
    together = attend_late(kernels, dtype, 16, [range(505, 525)])
    expected = attend_late(reference, dtype, 16, [range(505, 525)])
    assert_close(together, expected, torch.bfloat16, roundings=20)
    apart = [range(first, first + 2) for first in range(505, 525, 2)]
    assert torch.equal(attend_late(kernels, dtype, 7, apart), together)


@each_dtype
@pytest.mark.parametrize("by_token", [False, True])
def test_kv_of_one_dtype_moves_unchanged_and_of_another_is_recoded(dtype, by_token):
    def cache(kind, block_size, by_token=False):
        return KvCache.allocate(KvLayout(2, 3, 32, block_size, kind, by_token), 4)

    def moved(source, target):
        target.fill(range(4), range(14), source)
        return target

    def content(cache):
        return torch.stack(cache.read(range(4), range(14)))

    exact, small = cache(torch.float32, 4), cache(dtype, 7, by_token)
    for each in (exact, small):
        each.write(range(4), range(14), lopsided(168, 32).view(2, 14, 2, 3, 32))
    assert torch.equal(content(moved(exact, cache(dtype, 5))), content(small))
    assert torch.equal(content(moved(small, cache(dtype, 16))), content(small))
    assert torch.equal(content(moved(small, cache(torch.float32, 5))), content(small))
    assert 0 < (content(small) - content(exact)).norm() < 0.3 * content(exact).norm()
