"""How a model and its KV are divided among ranks, and put together again."""

import asyncio
import itertools
import random
import secrets
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kvrelay.cache.leases import Leases
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.offload.whole_blocks import WholeBlocks
from kvrelay.cache.shard import Shard
from kvrelay.cache.shares import Cut, Share, covers
from kvrelay.cache.specs import FULL, Capacity
from kvrelay.cache.transfer import staging
from kvrelay.cache.transfer.fetcher import Fetcher
from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.pull import Pull, TransferError
from kvrelay.cache.transfer.rank_pool import LocalRankPool
from kvrelay.cache.transfer.rank_service import RankPoolService, RemoteRankPool
from kvrelay.cache.transfer.reader import Destination, KvReader
from kvrelay.cache.transfer.source import KvSource
from kvrelay.cache.transfer.ucx_transport import UcxTransport
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.cache.writer import PoolWriter
from kvrelay.distributed.rank import Rank
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.layers.shape import Shape
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.rpc import grpc_server
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_proto.v1 import kv_pb2_grpc
from kvrelay_proto.v1.kv_pb2 import Fingerprint
from kvrelay_proto.v1.worker_pb2 import Peer
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import load_engine
from tests.support.shapes import SHAPES

TOKENS = 24
CONFIGS = {name: CASES[name].config for name in ("kimi-linear", "deepseek-v4", "nemotron-h")}
CONFIGS |= {"full": lambda: models.tiny_config("llama", num_hidden_layers=5)}
CONFIGS |= {"windows": lambda: models.windowed_model().config}


def shape_with(kv_heads, group):
    return Shape(1, 8, 8, kv_heads * group, kv_heads, 8, 8, 8, 8)


def profile_of(config, **flags):
    settings = EngineSettings(load_format="random", weights_cache="off", **flags)
    return MemoryProfile(Checkpoint(Path(), config), settings, "reference")


class Worker:
    """A pool with one sequence in it. Every rank but the first is called over gRPC."""

    async def start(self, config, new_transport=GrpcTransport, **flags):
        profile, self.servers = profile_of(config, **flags), []
        layout, state = profile.layout, profile.loader.state_floats
        groups, each = (FULL,) * len(profile.groups), TOKENS // layout.block_size
        count = len(groups) * each + profile.state_blocks
        self.cache = CacheManager(Capacity(count, 1, 1, 1, 1, groups, profile.state_blocks))
        random.Random(0).shuffle(self.cache.pool._empty)
        self.blocks = [[self.cache.allocate(g) for _ in range(each)] for g in range(len(groups))]
        self.blocks += [self.cache.allocate_state()] * bool(state)
        whole, ranks, self.shards = (
            Share.whole(layout.heads, layout.layers, len(groups), state),
            [],
            [],
        )
        for share in map(profile.share, profile.ranks):
            own = KvCache.allocate(layout.with_size(share.depth, len(share.heads)), count)
            self.shards.append(Shard.over(share, layout, own.memory))
            fetcher = Fetcher(transport := new_transport(), own)
            rank = LocalRankPool(self.shards[-1], whole, fetcher).expose(transport)
            service = RankPoolService(rank, layout, "secret")
            self.servers.append(await service.start("127.0.0.1"))
            ranks.append(
                RemoteRankPool(rank.offer, whole, "secret", pytest.fail) if ranks else rank
            )
        self.pool = WorkerPool(ranks, layout, count, groups, state, per_node=2, lease_id="secret")
        writer, self.whole = PoolWriter(self.cache, list), WholeBlocks(self.pool, self.cache)
        self.reader = KvReader(Destination(self.pool, writer, Fingerprint()), ranks[0]._fetcher)
        return self

    async def contents(self):
        return [await asyncio.to_thread(self.whole.export_block, b) for b in self.every_block]

    async def load(self, contents):
        await asyncio.to_thread(self.whole.import_blocks, self.every_block, contents)

    @property
    def every_block(self):
        return [*itertools.chain(*self.blocks)]

    async def pull_from(self, other, *, heeds_shares=True):
        leases, (server, port) = (
            Leases(other.pool.layout.block_size),
            grpc_server("127.0.0.1", 0, ""),
        )
        source = KvSource(other.pool, leases, Fingerprint(), "boot")
        if not heeds_shares:  # As a released worker.
            source.offer.heeds_shares, add = False, other.pool.add_checksums
            other.pool.add_checksums = lambda ranges, _: add(ranges, [other.pool.whole])
        kv_pb2_grpc.add_KvSourceServicer_to_server(source, server)
        await server.start()
        self.servers.append(server)
        leases.extend(lease := leases.grant(other.blocks, TOKENS, bool), TOKENS)
        peer = Peer(address=f"127.0.0.1:{port}", boot_id="boot")
        await self.reader.pull(Pull(peer, lease.id, self.blocks, range(TOKENS)))


@pytest.fixture
async def new_worker(monkeypatch):
    monkeypatch.setattr(staging, "HOST_SLOT_BYTES", 4096)  # So that a range takes several reads.
    workers = []

    async def new(config, *, filled=False, **options):
        workers.append(worker := await Worker().start(config, **options))
        if filled:
            torch.manual_seed(0)
            worker.shards[0].cache.memory.view(torch.bfloat16).normal_()
        return worker

    yield new
    for server in (each for worker in workers for each in worker.servers):
        await server.stop(None)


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


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(15))
async def test_kv_and_state_pass_through_any_layouts_and_are_stored_the_same(new_worker, seed):
    rng, config = random.Random(seed), list(CONFIGS.values())[seed % len(CONFIGS)]().to_dict()
    over_ucx = seed < len(CONFIGS) and find_spec("nixl_cu13")
    transport = (
        (lambda: UcxTransport(secrets.token_hex(8), "127.0.0.1")) if over_ucx else GrpcTransport
    )

    def layout():
        sizes = {"tensor_parallel": rng.randint(1, 2), "pipeline_parallel": rng.randint(2, 3)}
        return sizes | {"new_transport": transport}

    expected = await (await new_worker(config, filled=True, block_size=4)).contents()
    assert len(set(expected)) == len(expected)
    first = await new_worker(config, block_size=4, **layout())
    await first.load(expected)
    assert await first.contents() == expected
    second = await new_worker(config, block_size=rng.choice([4, 6, 12]), **layout())
    await second.pull_from(first)
    last = await new_worker(config, block_size=4, tensor_parallel=rng.randint(1, 2))
    await last.pull_from(second)
    assert await last.contents() == expected
    for worker in (first, second, last):
        for a, b in itertools.combinations(worker.shards, 2):
            assert a.share != b.share or torch.equal(a.cache.memory, b.cache.memory)


@pytest.mark.parametrize("name", ["llama-3", "deepseek-v3"])
async def test_each_byte_crosses_once_even_if_every_rank_holds_it(new_worker, name):
    config = CASES[name].config().to_dict()
    source = await new_worker(config, filled=True, block_size=4)
    reader = await new_worker(config, block_size=4, tensor_parallel=3, pipeline_parallel=2)
    await reader.pull_from(source)
    assert reader.reader.bytes_received == source.shards[0].cache.memory.nbytes
    assert await reader.contents() == await source.contents()
    assert all(shard.cache.memory.any(dim=1).all() for shard in reader.shards)


async def test_ranks_read_whole_blocks_from_a_source_that_knows_no_shares(new_worker):
    config = CONFIGS["full"]().to_dict()
    source = await new_worker(config, filled=True, block_size=4)
    reader = await new_worker(config, block_size=4, tensor_parallel=2, pipeline_parallel=2)
    await reader.pull_from(source, heeds_shares=False)
    assert await reader.contents() == await source.contents()


async def test_a_state_is_not_stored_once_another_of_its_blocks_has_been_reused(new_worker):
    worker = await new_worker(CONFIGS["kimi-linear"]().to_dict(), block_size=4)
    first, *_, last = worker.blocks[-1]
    worker.cache.release([last])
    assert worker.whole.export_block(first)
    assert worker.cache.allocate(0) == last
    assert worker.whole.export_block(first) is None
    assert worker.whole.touched_by([first]) == worker.blocks[-1]


async def test_only_its_own_worker_may_call_a_rank(new_worker):
    worker = await new_worker(CONFIGS["full"]().to_dict(), block_size=4, tensor_parallel=2)
    reasons = []
    stranger = RemoteRankPool(
        worker.pool.ranks[1].offer, worker.pool.whole, "guess", reasons.append
    )
    assert await asyncio.to_thread(stranger.read, [0], Cut(range(1), range(1))) is None
    assert reasons == ["a call to it failed: only its own worker may call"]


async def test_an_error_on_another_rank_fails_only_that_call(new_worker):
    worker = await new_worker(CONFIGS["full"]().to_dict(), block_size=4, tensor_parallel=2)
    with pytest.raises(TransferError, match="a rank failed"):
        await asyncio.to_thread(worker.pool.ranks[1].read, [9999], Cut(range(1), range(1)))


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("8b", {"pipeline_parallel": 4, "tensor_parallel": 2}),
        ("gpt-oss-20b", {"pipeline_parallel": 2, "tensor_parallel": 4, "expert_parallel": 2}),
        ("deepseek-v2-lite", {"pipeline_parallel": 3, "expert_parallel": 2}),
    ],
)
def test_a_rank_holds_about_its_share_of_the_weights_and_of_a_blocks_layers(shape, flags):
    profile = profile_of(SHAPES[shape], **flags)
    whole, ranks = profile.loader.size(Rank()).bytes, profile.ranks
    assert max(profile.loader.size(rank).bytes for rank in ranks) <= 1.2 * whole / len(ranks)
    shares = tuple(dict.fromkeys(map(profile.share, ranks)))
    assert covers(shares, profile.share(Rank()))
    assert max(s.depth for s in shares) <= 1.2 * profile.layout.layers / flags["pipeline_parallel"]


def test_a_stage_has_its_part_of_every_group_of_windows():
    profile = profile_of(SHAPES["gemma-1b"], pipeline_parallel=2)
    assert [profile.share(rank).depth for rank in profile.ranks] == [profile.layout.layers // 2] * 2


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("mixtral", {"pipeline_parallel": 3}, "is 3, but the model's 2 layers allow at most 2"),
        ("gemma4", {"pipeline_parallel": 2}, "share their KV, allow at most 1"),
        ("granite-hybrid", {"expert_parallel": 6}, "is 6, above the model's 5 experts"),
        ("mixtral", {"expert_parallel": 2, "tensor_parallel": 3}, "one must divide the other"),
        ("mixtral", {"nnodes": 2}, "make 1 rank, which --nnodes 2 does not divide"),
        ("mixtral", {"nnodes": 2, "expert_parallel": 2}, "--nnodes 2 needs --dist-address"),
        ("mixtral", {"node_rank": 1}, "--node-rank is 1, not below --nnodes 1"),
        ("mixtral", {"dist_address": "first"}, "is 'first', not HOST:PORT"),
        ("mixtral", {"dist_address": "a:1", "dist_port": 2}, "both give the port"),
        ("mixtral", {"dist_address": "[::1]:5"}, r"is \[::1\]:5, but .* make 1 rank"),
        ("mixtral", {"tensor_parallel": 64, "pipeline_parallel": 5}, "above the limit of 256"),
    ],
)
def test_a_layout_that_cannot_work_is_named(name, flags, message):
    with pytest.raises(StartupError, match=message):
        profile_of(CASES[name].config().to_dict(), **flags)
