"""Each Triton kernel is close to the reference, with bits that are free of the batch.

They run on the GPU if there is one, and otherwise in Triton's interpreter.
"""

import math

import numpy as np
import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA, open_kernels
from kvrelay_kernels.batch import Span
from kvrelay_kernels.checksum import host_checksums, reference_checksum
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.matrix import Packing, Unpacked
from kvrelay_kernels.quantized import FP4, INTEGERS, WeightQuant
from kvrelay_kernels.quantized_kv.code import KvQuant
from kvrelay_kernels.reference import backend as reference_backend
from kvrelay_kernels.reference.activations import as_left_of
from tests.kernels import runs
from tests.kernels.adapters import check_adapters, each_dtype, each_form
from tests.kernels.runs import (
    DTYPES,
    assert_close,
    attention,
    columns,
    mixtures,
    products,
    sampler,
    states,
)
from tests.kernels.runs.attention import attend, attend_late
from tests.kernels.runs.products import WEIGHT_DTYPES, matmul
from tests.support.engines import with_shadow

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def cuda():
    """A step that is checked replays no graph, so a GPU's are not checked here."""
    kernels = open_kernels(CUDA, Cores.exactly(1))
    kernels.shadow = None
    return kernels if kernels.stream else with_shadow(kernels)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """Only a CPU rounds a quantized matmul's input to 8 bits, and rotates its weights for that."""
    monkeypatch.setattr(reference_backend, "Packing", lambda *given, rotates: Packing(*given))
    monkeypatch.setattr(reference_backend, "as_input_of", lambda x, m: as_left_of(x, m.dtype))


def rounding_of(dtype):
    """These kernels round the input to the weights' dtype. With codes, they round both to BF16."""
    if isinstance(dtype, WeightQuant):
        return torch.bfloat16, 12
    return dtype, 300 if dtype == torch.float16 else 1


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        *((torch.bfloat16, form) for form in products.FORMS),
        *((each, "gated") for each in WEIGHT_DTYPES[1:]),
    ],
    ids=str,
)
def test_matmul(cuda, reference, dtype, form):
    for shape in [(1, 1, 1), (3, 200, 65), (70, 65, 300)]:
        result = matmul(cuda, dtype, shape, form)
        assert_close(result, matmul(reference, dtype, shape, form), *rounding_of(dtype))
    assert torch.equal(result[-1:], matmul(cuda, dtype, shape, form, only_row=-1))


@pytest.mark.parametrize("coding", INTEGERS, ids=str)
@pytest.mark.parametrize(("group", "inputs"), [(32, 96), (256, 512)])
def test_matmul_by_groups(cuda, coding, group, inputs):
    assert_close(*products.grouped_matmul(cuda, coding, group, inputs), torch.bfloat16, roundings=3)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("forms", products.K_STACKS.values(), ids=products.K_STACKS)
def test_matmul_of_k_quants(cuda, forms):
    assert_close(*products.k_quant_matmul(cuda, forms, 3), torch.bfloat16, roundings=3)


@pytest.mark.parametrize("coding", FP4, ids=str)
def test_matmul_of_4_bit_floats(cuda, coding):
    assert_close(*products.fp4_matmul(cuda, coding, 3, 224), torch.bfloat16, roundings=3)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, WeightQuant.Q4K], ids=str)
def test_every_tile_gives_the_same_bits(cuda, monkeypatch, dtype):
    from kvrelay_kernels.cuda import matmul as module

    results = []
    for tile in module.TILES:
        monkeypatch.setattr(module, "choose_tile", lambda *_, tile=tile: tile)
        results.append(matmul(cuda, dtype, (3, 520, 130), "gated"))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("dtype", "renormalize"), [(torch.bfloat16, True), (WeightQuant.Q4K, False)], ids=str
)
def test_experts(cuda, reference, dtype, renormalize):
    result = mixtures.experts(cuda, dtype, range(40), renormalize)
    assert_close(
        result, mixtures.experts(reference, dtype, range(40), renormalize), *rounding_of(dtype)
    )
    assert torch.equal(result[7:8], mixtures.experts(cuda, dtype, range(7, 8), renormalize))
    assert torch.equal(
        result, mixtures.experts(cuda, dtype, range(40), renormalize, mixtures.SPREAD)
    )


@pytest.mark.parametrize("dtype", WEIGHT_DTYPES, ids=str)
def test_embed_gives_the_rows_that_its_table_has(cuda, reference, dtype):
    assert_close(
        out := products.embed(cuda, dtype), products.embed(reference, dtype), torch.float32
    )
    assert out.any(dim=1).tolist() == [False, True, True, True, False]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("delta_rule", [False, True])
def test_recurrent_ops_give_one_result_in_any_chunks_and_blocks(cuda, reference, delta_rule):
    def run(kernels, layout, chunk):
        return states.recurrent(kernels, delta_rule, layout, chunk, (1, 5))

    whole = run(cuda, (2, 2, 16, 16, torch.bfloat16), 99)
    assert_close(whole, run(reference, (1, 1, 16, 9, torch.float16), 5), torch.float32, roundings=3)
    assert torch.equal(whole, run(cuda, (3, 4, 6, 3, torch.float32), 2))


@pytest.mark.parametrize(("renormalize", "groups"), [(False, 1), (True, 3)])
def test_routing_by_sigmoid(cuda, reference, renormalize, groups):
    expected = mixtures.route_by_sigmoid(reference, renormalize, groups)
    assert_close(mixtures.route_by_sigmoid(cuda, renormalize, groups), expected, torch.float32)


@pytest.mark.parametrize("scoring", ops.Scoring)
def test_the_lower_group_and_expert_win_a_tie(cuda, scoring):
    assert mixtures.experts_among_equals(cuda, scoring) == [4, 5, 6]


@pytest.mark.parametrize("block_size", [4, 7])
def test_a_state_from_a_cpu_arrives_whole_in_any_blocks(cuda, reference, block_size):
    source = runs.cache_for(reference, 3, 2, 3, 16, 4, torch.float32)
    source.write_state(range(3), range(700), state := torch.randn(3, 700))
    cache = runs.cache_for(cuda, 4, 2, 2, 16, block_size, torch.float32)
    cache = type(cache)(cache.layout, cache.memory, first_head=1)
    cache.fill_state([3, 0, 2], range(700), source)
    assert torch.equal(cache.read_state([3, 0, 2], range(700)).cpu(), state[1:])


def test_select_rows_leaves_the_rows_beyond_the_batch(cuda):
    cache = runs.batch_of(4, device=cuda.device).cache
    batch = runs.batch_over(cache, 4, 4, slots=2, max_source_rows=5)
    batch.load([Span([0], 3, [0]), Span([0, 0], 1, [0])], sources=[4, 1, 2])
    x, out = torch.randn(5, 7, device=cuda.device), torch.zeros(4, 7, device=cuda.device)
    cuda.record([ops.SelectRows(batch, x, out)])()
    assert torch.equal(out[:3], x[[4, 1, 2]])
    assert not out[3].any()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("dtype", "heads"),
    list(zip(DTYPES, [(6, 2, 64), (2, 2, 6), (26, 1, 80)], strict=True)),
    ids=str,
)
def test_attention(cuda, reference, dtype, heads):
    lengths, roundings = (1, 17, 70 if heads[0] < 8 else 19), 150 if dtype == torch.float16 else 3
    expected, expected_kv = attend(reference, dtype, heads, 5, 200, lengths)
    whole, kv = attend(cuda, dtype, heads, 16, 200, lengths)
    assert_close(whole, expected, dtype, roundings)
    assert torch.equal(kv, expected_kv)
    assert torch.equal(attend(cuda, dtype, heads, 7, 23, lengths)[0], whole)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "dims"), [(KvQuant.FP8, 16), (KvQuant.TURBO4, 64), (KvQuant.TURBO3, 48)]
)
def test_attention_over_quantized_kv(cuda, reference, dtype, dims):
    expected, expected_kv = attend(reference, dtype, (4, 2, dims), 5, 200, (2, 35))
    whole, kv = attend(cuda, dtype, (4, 2, dims), 16, 200, (2, 35))
    assert_close(kv, expected_kv, torch.float32)
    assert_close(whole, expected, torch.bfloat16, roundings=6)
    assert torch.equal(attend(cuda, dtype, (4, 2, dims), 7, 23, (2, 35))[0], whole)


@pytest.mark.thorough
def test_attention_with_head_norms_a_window_and_a_cap(cuda, reference):
    def run(kernels, block_size, chunk):
        return attend(kernels, torch.bfloat16, (4, 2, 24), block_size, chunk, (2, 80), gemma=True)[
            0
        ]

    assert_close(whole := run(cuda, 16, 200), run(reference, 5, 200), torch.bfloat16, roundings=3)
    assert torch.equal(run(cuda, 7, 23), whole)


def test_a_step_too_large_for_a_graph_gives_the_same_bits(cuda, monkeypatch):
    from kvrelay_kernels.cuda import backend

    in_a_graph, _ = attend(cuda, torch.bfloat16, (2, 1, 16), 16, 200, (3, 34))
    monkeypatch.setattr(backend, "MOST_ROWS_IN_A_GRAPH", 8)
    assert torch.equal(attend(cuda, torch.bfloat16, (2, 1, 16), 16, 200, (3, 34))[0], in_a_graph)


@pytest.mark.thorough
@pytest.mark.parametrize("window", [0, 500])
def test_segments_give_the_same_bits_in_one_program_or_in_several(cuda, reference, window):
    dtype, together = torch.bfloat16, [range(490, 530), range(1000, 1040)]
    whole = attend_late(cuda, dtype, 16, together, window)
    assert_close(whole, attend_late(reference, dtype, 16, together, window), dtype, roundings=3)
    apart = [range(511, 512), range(512, 513), range(1020, 1040)]
    assert torch.equal(attend_late(cuda, dtype, 7, apart, window), whole[[21, 22, *range(60, 80)]])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "block_size"),
    [
        (torch.bfloat16, 16),
        (torch.float16, 7),
        (torch.float32, 48),
        (KvQuant.FP8, 16),
    ],
    ids=str,
)
def test_what_lies_before_the_window_is_never_used(cuda, dtype, block_size):
    steps = [range(30, 32), range(100, 134)]
    poisoned = attend_late(cuda, dtype, block_size, steps, 9, poison=True)
    assert torch.equal(poisoned, attend_late(cuda, dtype, block_size, steps, 9))


def test_no_rope_table_gives_the_bits_of_zero_angles(cuda, reference):
    for each in (cuda, reference):
        assert attention.store_without_rope(each, False) == attention.store_without_rope(each, True)


def test_each_cache_group_has_its_own_block_table(cuda, reference):
    in_groups, in_one = attention.attend_in_groups(cuda)
    assert torch.equal(in_groups, in_one)
    assert_close(in_groups, attention.attend_in_groups(reference)[0], torch.float32)


@pytest.mark.parametrize("normed", [False, True])
def test_copy_columns(cuda, normed):
    assert_close(*columns.copy_columns(cuda, normed), torch.float32)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("vocabulary", "count"), [(1, 8), (17, 60), (9000, 24), (5, 0)])
def test_samples_equal_the_references(cuda, reference, vocabulary, count):
    inputs = sampler.random_samples(vocabulary, 4, count)
    sampler.assert_same_samples(sampler.sample(cuda, *inputs), sampler.sample(reference, *inputs))


def test_a_step_takes_its_tokens_from_the_samples_of_the_step_before(cuda):
    table, out = torch.randn(4, 8), torch.zeros(3, 8, device=cuda.device)
    batch = runs.batch_of(3, 4, device=cuda.device)
    step = cuda.record([ops.Embed(batch, cuda.pack(Unpacked(table)), out)])
    sampler.sample(cuda, torch.eye(4), [{"row": 3}, {"row": 2}])
    batch.take(np.array([[~1, 1, ~0], [0, 1, 2], *[[0] * 3] * 3], np.int32))
    step()
    assert torch.equal(out.cpu(), table[[2, 1, 3]])


def test_rows_that_are_not_finite_or_allow_nothing_give_no_token(cuda):
    logits = torch.tensor([[1, math.nan, 2], [1, math.inf, 2], [-math.inf, 1, 2], [1, 3, 2]])
    samples = [{"row": row} for row in range(4)] + [{"row": 3, "allowed": bytes(1)}]
    assert sampler.sample(cuda, logits, samples).tokens == [-1, -1, -1, 1, -1]


def test_checksums_agree_everywhere_and_see_a_bit_or_a_swap(cuda):
    cache = runs.cache_for(cuda, 3, 3, 3, 66, 15, torch.bfloat16)
    memory = torch.randint(256, cache.memory.shape[1:], dtype=torch.uint8).repeat(3, 1)
    memory[1, -1] ^= 0x80
    memory[2, :16] = memory[2, :16].roll(8)
    cache.memory.copy_(memory)
    sums = cache.checksums([2, 0, 1])
    assert sums == host_checksums(memory, [2, 0, 1])
    assert sums == [reference_checksum(memory[block]) for block in (2, 0, 1)]
    assert len(set(sums)) == 3


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("ours", [*DTYPES, KvQuant.TURBO3], ids=str)
@pytest.mark.parametrize("theirs", [*DTYPES[::2], KvQuant.TURBO3], ids=str)
def test_kv_from_a_cpu_is_scattered_as_a_cpu_would(cuda, reference, ours, theirs):
    source = runs.cache_for(reference, 2, 2, 3, 16, 7, theirs)
    torch.manual_seed(0)
    source.write([0, 1], range(14), torch.randn(2, 14, 2, 3, 16))
    results = []
    for kernels in (cuda, reference):
        cache = runs.cache_for(kernels, 4, 2, 2, 16, 4, ours)
        cache = type(cache)(cache.layout, cache.memory, first_head=1)
        cache.fill([3, 0, 2], range(3, 9), source, skip=4)
        results.append(torch.stack(cache.read([3, 0, 2, 1], range(16))).cpu())
    assert_close(*results, torch.float32, roundings=KvQuant.TURBO3 in (ours, theirs))
    assert results[0].any(dim=(0, 2, 3, 4)).nonzero().flatten().tolist() == list(range(3, 9))


@pytest.mark.parametrize("step", [1, 3])
def test_some_layers_and_slots_of_a_cut_are_stored_as_on_a_cpu(cuda, reference, step):
    results = []
    for kernels in (cuda, reference):
        source, cache = (runs.cache_for(kernels, 3, 4, 3, 16, n, torch.bfloat16) for n in (7, 4))
        torch.manual_seed(0)
        source.write([2, 0], range(14), torch.randn(2, 14, 4, 3, 16))
        cut = source.cut([2, 0], range(1, 4), range(1, 3))
        cache.fill([1, 0, 2], range(3, 12, step), cut, 4, (range(1, 3), range(2)))
        results.append(torch.stack(cache.read([1, 0, 2], range(12))).cpu())
        expected = torch.zeros_like(results[-1])
        sent = torch.stack(source.read([2, 0], range(4, 13, step)))
        expected[:, 3::step, :2, 1:] = sent[:, :, 2:, 1:]
        assert torch.equal(results[-1], expected)


@pytest.mark.parametrize("mapping", range(len(columns.MAPPINGS)))
def test_map_columns(cuda, reference, mapping):
    assert_close(*(columns.map_columns(each, mapping) for each in (cuda, reference)), torch.float32)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("window", [0, 9])
def test_rows_that_see_ahead(cuda, reference, window):
    whole, expected = (
        attention.attend_ahead(each, torch.bfloat16, window, attention.WHOLE_STEPS)
        for each in (cuda, reference)
    )
    assert_close(whole, expected, torch.bfloat16, roundings=3)
    assert torch.equal(
        attention.attend_ahead(cuda, torch.bfloat16, window, attention.CUT_STEPS), whole
    )


@pytest.mark.quick_cases(2)
@each_dtype
@each_form
def test_each_row_gets_its_own_adapter(cuda, dtype, form):
    check_adapters(cuda, dtype, form)
