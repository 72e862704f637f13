"""Each C backend is close to the reference, and has exactly the portable backend's bits."""

import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Span
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.matrix import Unpacked
from kvrelay_kernels.quantized import FP4, INTEGERS, WeightQuant
from kvrelay_kernels.quantized_kv.code import KvQuant
from kvrelay_kernels.quantizing import quantize
from tests.kernels import runs
from tests.kernels.runs import (
    DTYPES,
    assert_close,
    attention,
    batch_of,
    columns,
    mixtures,
    products,
    states,
    yardstick,
)
from tests.kernels.runs.attention import attend, attend_late
from tests.kernels.runs.products import WEIGHT_DTYPES, matmul


@pytest.mark.quick_cases(16)
@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
@pytest.mark.parametrize("form", products.FORMS)
def test_matmul(kernels, portable, reference, dtype, form):
    shapes = [(rows, 33, 65) for rows in range(1, 14)]
    for shape in [*shapes, (1, 1, 1), (2, 576, 31), (97, 17, 130), (200, 64, 64)]:
        result = matmul(kernels, dtype, shape, form)
        assert_close(result, yardstick(matmul, reference, dtype, shape, form), dtype)
        assert torch.equal(result, yardstick(matmul, portable, dtype, shape, form))
        assert torch.equal(result[-1:], matmul(kernels, dtype, shape, form, only_row=-1))


@pytest.mark.parametrize("coding", INTEGERS, ids=str)
@pytest.mark.parametrize(("group", "inputs"), [(32, 96), (64, 200), (256, 512), (999, 130)])
def test_matmul_by_groups(kernels, portable, coding, group, inputs):
    result, exact = products.grouped_matmul(kernels, coding, group, inputs)
    assert_close(result, exact, torch.float32)
    assert torch.equal(result, products.grouped_matmul(portable, coding, group, inputs)[0])


@pytest.mark.parametrize("forms", products.K_STACKS.values(), ids=products.K_STACKS)
def test_matmul_of_k_quants(kernels, portable, reference, forms):
    for rows in (1, 2, 13):
        result, exact = products.k_quant_matmul(kernels, forms, rows)
        assert_close(result, exact, torch.float32)
        assert_close(products.k_quant_matmul(reference, forms, rows)[0], exact, torch.float32)
        assert torch.equal(result, products.k_quant_matmul(portable, forms, rows)[0])


@pytest.mark.parametrize("coding", [WeightQuant.INT8, WeightQuant.Q4K], ids=str)
def test_an_outlier_coarsens_only_its_neighbours(kernels, coding):
    torch.manual_seed(0)
    x, weight = torch.randn(4, 1024), torch.randn(70, 1024)
    x[:, 5], weight[:, :256] = 1e4, 0
    rounded = quantize(weight, coding)
    exact = x @ rounded.floats().T
    assert (products.multiplied(kernels, x, rounded) - exact).norm() < exact.norm() / 120


@pytest.mark.parametrize("shift", [0, 5], ids=["outliers", "and a large mean"])
def test_weights_that_are_quantized_at_load_lose_little_to_outliers_in_every_span(kernels, shift):
    torch.manual_seed(0)
    x, weight, out = torch.randn(4, 1000) + shift, torch.randn(70, 1000), torch.zeros(4, 70)
    x[:, 5::64] = 60
    packed = kernels.pack(Unpacked(weight, dtype=WeightQuant.INT8))
    kernels.record([ops.Matmul(batch_of(4), x, packed, out)])()
    assert (out - x @ weight.T).norm() < (x @ weight.T).norm() / 130


@pytest.mark.parametrize("coding", FP4, ids=str)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 32), (3, 224), (13, 256)])
def test_matmul_of_4_bit_floats(kernels, portable, coding, rows, inputs):
    result, exact = products.fp4_matmul(kernels, coding, rows, inputs)
    assert_close(result, exact, torch.float32)
    assert torch.equal(result, products.fp4_matmul(portable, coding, rows, inputs)[0])


@pytest.mark.parametrize(
    ("dtype", "renormalize"), [(torch.float32, True), (WeightQuant.Q4K, False)], ids=str
)
def test_experts(kernels, portable, reference, dtype, renormalize):
    result = mixtures.experts(kernels, dtype, range(40), renormalize)
    assert_close(result, mixtures.experts(reference, dtype, range(40), renormalize), dtype)
    assert torch.equal(result[7:8], mixtures.experts(portable, dtype, range(7, 8), renormalize))
    assert torch.equal(
        result, mixtures.experts(kernels, dtype, range(40), renormalize, mixtures.SPREAD)
    )
    assert_close(
        result, mixtures.experts(reference, dtype, range(40), renormalize, mixtures.SPREAD), dtype
    )


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_embed_scales_and_adds_positions(kernels, reference, dtype):
    assert_close(products.embed(kernels, dtype), products.embed(reference, dtype), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed_returns_the_rows_exactly(kernels, dtype):
    torch.manual_seed(0)
    table = (torch.randn(70, 9) * torch.logspace(-7, 4, 9)).to(dtype)  # FP16 denormals too.
    tokens, out = [0, 69, 15, 16, 64], torch.zeros(5, 9)
    kernels.record([ops.Embed(batch_of(5, 70, tokens), kernels.pack(Unpacked(table)), out)])()
    assert torch.equal(out, table[tokens].float())


@pytest.mark.parametrize("delta_rule", [False, True])
@pytest.mark.parametrize("dims", [(12, 40), (1, 2), (128, 64)])
def test_recurrent_ops_give_one_result_in_any_chunks_and_blocks(
    kernels, portable, reference, delta_rule, dims
):
    def run(kernels, layout, chunk):
        return yardstick(states.recurrent, kernels, delta_rule, layout, chunk, (1, 2, 23), dims)

    whole = run(kernels, (2, 2, 16, 16, torch.bfloat16), 99)
    assert_close(whole, run(reference, (3, 4, 16, 9, torch.float16), 5), torch.float32, roundings=3)
    assert torch.equal(whole, run(kernels, (1, 1, 6, 3, torch.float32), 1))
    assert torch.equal(whole, run(portable, (3, 4, 16, 9, torch.float16), 5))


@pytest.mark.parametrize(("renormalize", "groups"), [(False, 1), (True, 4)])
def test_routing_by_sigmoid(kernels, portable, reference, renormalize, groups):
    result = mixtures.route_by_sigmoid(kernels, renormalize, groups)
    assert_close(result, mixtures.route_by_sigmoid(reference, renormalize, groups), torch.float32)
    assert torch.equal(result, mixtures.route_by_sigmoid(portable, renormalize, groups))


@pytest.mark.parametrize("scoring", ops.Scoring)
def test_the_lower_group_and_expert_win_a_tie(kernels, reference, scoring):
    for each in (kernels, reference):
        assert mixtures.experts_among_equals(each, scoring) == [4, 5, 6]


def test_int8_weights_are_rounded_within_their_own_run(kernels):
    torch.manual_seed(0)
    table = torch.randn(300, 150)
    table[:, 64:128] *= 1000
    table[7] = 0
    out, packed = torch.ones(300, 150), kernels.pack(Unpacked(table, dtype=WeightQuant.INT8))
    kernels.record([ops.Embed(batch_of(300, 300, list(range(300))), packed, out)])()
    for exact, rounded in zip(table.split(64, 1), out.split(64, 1), strict=True):
        assert ((exact - rounded).norm(dim=1) <= exact.norm(dim=1) / 100).all()


def test_int8_sums_hold_the_extremes_and_pass_on_what_is_not_finite(kernels):
    x = torch.tensor([[-3e30], [0], [1e-20], [1], [1]]).repeat(1, 4096)
    x[3, 5], x[4, 4000] = torch.nan, -torch.inf
    out, packed = (
        torch.zeros(5, 1),
        kernels.pack(Unpacked(torch.full((1, 4096), 127.0), dtype=WeightQuant.INT8)),
    )
    kernels.record([ops.Matmul(batch_of(5), x, packed, out)])()
    torch.testing.assert_close(out[:3], x[:3, :1] * 127 * 4096, rtol=1e-5, atol=0)
    assert not out[3:].isfinite().any()


def test_select_rows(kernels):
    cache = batch_of(4).cache
    batch = runs.batch_over(cache, 2, 4, slots=2, max_source_rows=5)
    batch.load([Span([0], 3, [0]), Span([0], 1, [0])], sources=[4, 1])
    x, out = torch.randn(5, 7), torch.zeros(2, 7)
    kernels.record([ops.SelectRows(batch, x, out)])()
    assert torch.equal(out, x[[4, 1]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 6), (2, 1, 80), (26, 1, 16)], ids=str)
def test_attention(kernels, portable, reference, dtype, heads):
    expected, expected_kv = yardstick(attend, reference, dtype, heads, 5, 200)
    simplest, _ = yardstick(attend, portable, dtype, heads, 16, 200)
    assert_close(simplest, expected, dtype, roundings=3)
    for block_size, chunk in [(16, 1), (48, 37), (1, 64), (7, 15)]:
        result, kv = attend(kernels, dtype, heads, block_size, chunk)
        assert torch.equal(result, simplest), (block_size, chunk)
        assert torch.equal(kv, expected_kv)


def test_attention_with_head_norms_a_window_and_a_cap(kernels, portable, reference):
    def run(each, block_size, chunk):
        return attend(each, torch.float32, (4, 2, 24), block_size, chunk, gemma=True)[0]

    assert_close(simplest := run(portable, 16, 200), run(reference, 5, 200), torch.float32)
    for block_size, chunk in [(16, 1), (7, 15)]:
        assert torch.equal(run(kernels, block_size, chunk), simplest)


@pytest.mark.parametrize("window", [0, 9, 260])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_over_several_segments(kernels, portable, reference, dtype, window):
    """Rows in ones and twos have their segments shared among threads. Twenty at once do not."""
    together = range(246, 266), range(759, 779)
    simplest = yardstick(attend_late, portable, dtype, 16, together, window)
    expected = yardstick(attend_late, reference, dtype, 16, together, window)
    assert_close(simplest, expected, dtype, roundings=3)
    for block_size, rows in [(48, 20), (7, 20), (16, 1), (7, 2)]:
        steps = [step[first : first + rows] for step in together for first in range(0, 20, rows)]
        assert torch.equal(attend_late(kernels, dtype, block_size, steps, window), simplest)


@pytest.mark.parametrize("dtype", [*DTYPES, *KvQuant], ids=str)
@pytest.mark.parametrize(("window", "block_size"), [(1, 16), (9, 48), (40, 7), (260, 16), (9, 1)])
def test_what_lies_before_the_window_is_never_used(kernels, reference, dtype, window, block_size):
    steps = [
        range(5, 6),
        range(30, 50),
        *(range(n, n + 1) for n in (263, 264, 267)),
        range(300, 303),
    ]
    for backend in (kernels, reference)[: 1 + (kernels.backend == "portable")]:
        poisoned = attend_late(backend, dtype, block_size, steps, window, poison=True)
        assert torch.equal(poisoned, attend_late(backend, dtype, block_size, steps, window))


def test_each_cache_group_has_its_own_block_table(kernels, reference):
    assert torch.equal(*attention.attend_in_groups(kernels))
    assert torch.equal(*attention.attend_in_groups(reference))


@pytest.mark.parametrize("mapping", range(len(columns.MAPPINGS)))
def test_map_columns(kernels, portable, reference, mapping):
    ours = columns.map_columns(kernels, mapping)
    assert torch.equal(ours, columns.map_columns(portable, mapping))
    torch.testing.assert_close(ours, columns.map_columns(reference, mapping), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [0, 9])
def test_rows_that_see_ahead(kernels, portable, reference, dtype, window):
    simplest = yardstick(attention.attend_ahead, portable, dtype, window, attention.WHOLE_STEPS)
    expected = yardstick(attention.attend_ahead, reference, dtype, window, attention.WHOLE_STEPS)
    assert_close(simplest, expected, dtype, roundings=3)
    for steps in (attention.WHOLE_STEPS, attention.CUT_STEPS):
        assert torch.equal(attention.attend_ahead(kernels, dtype, window, steps), simplest)


@pytest.mark.parametrize("normed", [False, True])
def test_copy_columns(kernels, reference, normed):
    assert_close(*columns.copy_columns(kernels, normed), torch.float32)
    assert_close(*columns.copy_columns(reference, normed), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_kv_is_rounded_as_torch_rounds_at_the_edges_of_the_range(kernels, dtype):
    values = torch.tensor([0, 2**-25, 1.5 * 2**-24, 6.1e-5, 1 + 2**-11, -1 - 2**-8, 65519, 65520])
    cache = KvCache.allocate(KvLayout(1, 1, 8, 1, dtype), 1)
    batch = runs.batch_over(cache, 1, 1)
    batch.load([Span([0], 0, [0])])
    kernels.record([ops.RopeStore(batch, runs.FIRST, 1, values.repeat(1, 3), torch.zeros(1, 8))])()
    assert torch.equal(cache.read([0], range(1))[1].flatten(), values.to(dtype))


def test_progress_rises_and_the_callers_float_mode_is_restored(kernels):
    before = kernels.progress()
    matmul(kernels, torch.float32, (1, 1, 1), "plain")
    assert kernels.progress() > before
    assert torch.tensor(1e-38) / 10 > 0


def test_no_rope_table_gives_the_bits_of_zero_angles(kernels, reference):
    for each in (kernels, reference):
        assert attention.store_without_rope(each, False) == attention.store_without_rope(each, True)
