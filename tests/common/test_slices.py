"""How a model and its KV are divided among ranks, and put together again."""

import itertools
import random

import pytest
import torch

from kvrelay.distributed.rank import Rank
from kvrelay.layers.shape import Shape
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.sharded_cache import ShardedKvCache
from tests.support.engines import load_engine


def shape_with(kv_heads, group):
    return Shape(1, 8, 8, kv_heads * group, kv_heads, 8, 8, 8, 8)


def sliced(ranks, layout, blocks):
    heads = [rank.heads(shape_with(layout.heads, 4)).kv for rank in Rank(0, ranks).all()]
    empty = [KvCache.allocate(layout.with_heads(len(own)), blocks) for own in heads]
    parts = zip(empty, heads, strict=True)
    return ShardedKvCache([KvCache(part.layout, part.memory, own.start) for part, own in parts])


def test_each_query_head_has_one_rank_which_holds_its_kv():
    for kv_heads, group in itertools.product(range(1, 9), range(1, 8)):
        for ranks in range(1, kv_heads * group + 1):
            heads = [rank.heads(shape_with(kv_heads, group)) for rank in Rank(0, ranks).all()]
            assert [head for each in heads for head in each.query] == [*range(kv_heads * group)]
            for query, kv in heads:
                assert query
                assert {head // group for head in query} == set(kv)


def test_more_ranks_than_heads_are_refused(tiny_model):
    with pytest.raises(StartupError, match="is 7, above the model's num_attention_heads of 6"):
        load_engine(tiny_model, tensor_parallel=7)


@pytest.mark.parametrize("seed", range(30))
def test_kv_moves_between_any_two_pools(seed):
    rng, tokens = random.Random(seed), 21
    torch.manual_seed(seed)
    kv = torch.randn(2, tokens, 2, 3, 8).bfloat16()

    def random_pool():
        dtype = rng.choice([torch.bfloat16, torch.float32])
        layout = KvLayout(2, 3, 8, rng.choice([1, 4, 4, 7]), dtype, by_token=rng.random() < 0.3)
        return sliced(rng.randint(1, 7), layout, tokens)

    theirs, ours, table = random_pool(), random_pool(), rng.sample(range(tokens), tokens)
    for part in theirs.parts:
        part.write(range(tokens), range(tokens), kv[:, :, :, part.heads])
    wanted = range(rng.choice([0, 4, 5]), tokens)
    for each in theirs.slices:
        ours.fill(table, wanted, each, skip=wanted.start)
    kv[:, : wanted.start] = 0
    for part in ours.parts:
        stored = torch.stack(part.read(table, range(tokens))).bfloat16()
        assert torch.equal(stored, kv[:, :, :, part.heads])


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_block_is_stored_the_same_by_any_number_of_ranks(ranks):
    whole, divided = (
        sliced(count, KvLayout(2, 3, 8, 4, torch.bfloat16), 2) for count in (1, ranks)
    )
    whole.parts[0].write([1], range(4), torch.randn(2, 4, 2, 3, 8))
    divided.import_block(0, whole.export_block(1))
    assert divided.export_block(0) == whole.export_block(1)
    expected = torch.stack(whole.parts[0].read([1], range(4)))
    for part in divided.parts:
        assert torch.equal(torch.stack(part.read([0], range(4))), expected[:, :, :, part.heads])
