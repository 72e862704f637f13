"""A source and a reader, over real gRPC and real UCX."""

import asyncio
import importlib.util
import secrets
import threading
from types import SimpleNamespace

import pytest
import torch

from kvrelay.cache.leases import Leases
from kvrelay.cache.specs import FULL, CacheSpec
from kvrelay.cache.transfer.grpc_transport import GrpcTransport
from kvrelay.cache.transfer.pull import Pull, TransferError
from kvrelay.cache.transfer.reader import Destination, KvReader
from kvrelay.cache.transfer.source import KvSource
from kvrelay.cache.transfer.ucx_transport import UcxTransport
from kvrelay.runtime.keepalive import LEASE_PERIODS
from kvrelay.runtime.rpc import grpc_server
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1 import kv_pb2_grpc, worker_pb2
from kvrelay_proto.v1.kv_pb2 import Fingerprint, Offer
from tests.support.engines import writer_for
from tests.support.pools import pool_over

MODEL = Fingerprint(weights="w1", config="c", tokenizer="t")
LENGTH, THEIR_BLOCKS = 53, [5, 0, 3, 2]
FIRST = {"end": 1}
ONE_LAYER = {"heads": FIRST, "depth": 1, "runs": [{"layers": FIRST, "slots": FIRST, "period": 1}]}


def layout(block_size=16, dtype=torch.bfloat16):
    return KvLayout(3, 2, 8, block_size, dtype)


@pytest.fixture(params=["ucx", "grpc"])
def new_transport(request):
    if request.param == "grpc":
        return GrpcTransport
    if not importlib.util.find_spec("nixl_cu13"):
        pytest.skip("NIXL is for Linux only")
    return lambda: UcxTransport(secrets.token_hex(8), "127.0.0.1")


@pytest.fixture
def groups():
    return (FULL,)


@pytest.fixture
async def source(new_transport, groups):
    cache, leases, endings = KvCache.allocate(layout(), 6), Leases(16), []
    kv = torch.randn(2, LENGTH, 3, 2, 8).bfloat16()
    cache.write(THEIR_BLOCKS, range(LENGTH), kv)
    server, port = grpc_server("127.0.0.1", 0, "--port")
    transport = new_transport()
    service = KvSource(pool_over(cache, groups, transport)[0], leases, MODEL, "boot")
    kv_pb2_grpc.add_KvSourceServicer_to_server(service, server)
    await server.start()
    lease = leases.grant([THEIR_BLOCKS] * len(groups), LENGTH, endings.append)
    ticket = worker_pb2.Peer(address=f"127.0.0.1:{port}", boot_id="boot"), lease.id
    yield SimpleNamespace(**locals())
    await server.stop(None)


def reader_with(transport, our_layout=None, model=MODEL, around_read=None, groups=(FULL,)):
    if around_read:
        read = transport.read
        transport.read = lambda *arguments: around_read(read(*arguments))
    cache = KvCache.allocate(our_layout or layout(), 60)
    pool, fetcher = pool_over(cache, groups, transport)
    reader = KvReader(Destination(pool, writer_for(60), model), fetcher)
    return reader, cache, list(range(59, 0, -1))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (there is no event to wait on)
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    "ours", [layout(), layout(64), layout(7), layout(4, torch.float32)], ids=str
)
async def test_whole_blocks_travel_before_the_prompt_is_done(source, new_transport, ours):
    reader, cache, blocks = reader_with(new_transport(), ours)
    pull = asyncio.create_task(reader.pull(Pull(*source.ticket, [blocks], range(LENGTH))))
    source.leases.extend(source.lease, 40)
    await until(lambda: reader.bytes_received == 2 * layout().block_bytes)
    assert not source.endings
    source.leases.extend(source.lease, LENGTH)
    await pull
    assert torch.equal(torch.stack(cache.read(blocks, range(LENGTH))), source.kv.to(ours.dtype))
    assert reader.bytes_received == 4 * layout().block_bytes
    assert source.endings == [True]


@pytest.mark.parametrize("ours", [layout(), layout(7), layout(4, torch.float32)], ids=str)
async def test_only_what_is_lacking_travels_or_is_written(source, new_transport, ours):
    reader, cache, blocks = reader_with(new_transport(), ours)
    held = -(-32 // ours.block_size) * ours.block_size
    source.leases.extend(source.lease, LENGTH)
    await reader.pull(Pull(*source.ticket, [blocks], range(held, LENGTH)))
    arrived = torch.stack(cache.read(blocks, range(LENGTH)))
    assert torch.equal(arrived[:, held:], source.kv[:, held:].to(ours.dtype))
    assert not arrived[:, :held].any()
    assert reader.bytes_received == 2 * layout().block_bytes


@pytest.mark.parametrize("groups", [(FULL, CacheSpec(20))])
@pytest.mark.parametrize(
    "ours", [layout(), layout(7), layout(64), layout(4, torch.float32)], ids=str
)
async def test_only_what_a_window_still_sees_travels(source, new_transport, groups, ours):
    reader, cache, blocks = reader_with(new_transport(), ours, groups=groups)
    first = LENGTH + 1 - 20
    holes = first // ours.block_size
    tables = [blocks, [-1] * holes + blocks[30:]]
    source.leases.extend(source.lease, LENGTH)
    await reader.pull(Pull(*source.ticket, tables, range(LENGTH)))
    for table, start in zip((blocks, [0] * holes + blocks[30:]), (0, first), strict=True):
        arrived = torch.stack(cache.read(table, range(start, LENGTH)))
        assert torch.equal(arrived, source.kv[:, start:].to(ours.dtype))
    assert reader.bytes_received == (4 + 2) * layout().block_bytes


async def test_a_worker_that_keeps_other_groups_is_refused(source, new_transport):
    reader, _, blocks = reader_with(new_transport(), groups=(CacheSpec(20),))
    with pytest.raises(TransferError, match="differ in their cache groups"):
        await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))


@pytest.mark.parametrize("cancellations", [1, 2, 3])
async def test_a_cancelled_write_holds_its_blocks_until_its_thread_has_ended(cancellations):
    writer, entered, go_on = writer_for(1), threading.Event(), threading.Event()
    writing = asyncio.create_task(writer.write([0], lambda: (entered.set(), go_on.wait())))
    await until(entered.is_set)
    writer._cache.release([0])  # As its request does.
    for _ in range(cancellations):
        writing.cancel()
        await asyncio.sleep(0)
    held, ended_early = writer._cache.pool.held, writing.done()
    go_on.set()
    await asyncio.wait([writing])
    assert (held, writer._cache.pool.held, writing.cancelled()) == (1, 0, True)
    assert not ended_early  # The caller would reuse the buffer that the thread is reading.


async def test_a_reader_without_ucx_pairs_with_any_source(source):
    reader, cache, blocks = reader_with(GrpcTransport())
    source.leases.extend(source.lease, LENGTH)
    await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))
    assert torch.equal(torch.stack(cache.read(blocks, range(LENGTH))), source.kv)


async def test_damaged_bytes_never_reach_the_pool(source, new_transport):
    async def damage_first(read):
        source.cache.memory[3, 100] ^= 1
        await read

    reader, cache, blocks = reader_with(new_transport(), around_read=damage_first)
    source.leases.extend(source.lease, LENGTH)
    with pytest.raises(TransferError, match="checksum"):
        await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))
    assert not cache.memory.any()
    await until(lambda: source.endings == [True])  # It was released, to learn that it had held.


async def test_a_read_that_outlasts_its_lease_fails_even_if_the_bytes_are_intact(
    source, new_transport
):
    async def lapse_after(read):
        await read
        for _ in range(LEASE_PERIODS + 1):
            source.leases.tick()

    reader, _, blocks = reader_with(new_transport(), around_read=lapse_after)
    source.leases.extend(source.lease, LENGTH)
    with pytest.raises(TransferError, match="lease ended"):
        await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))
    assert source.endings == [False]


async def test_a_cancelled_pull_frees_the_source_and_its_late_bytes_go_nowhere(
    source, new_transport
):
    started, go_on, finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def delay(read):
        started.set()
        await go_on.wait()
        try:
            await read
        finally:
            finished.set()

    reader, cache, blocks = reader_with(new_transport(), around_read=delay)
    source.leases.extend(source.lease, LENGTH)
    outcomes = []
    cancel = reader.start_pull(Pull(*source.ticket, [blocks], range(LENGTH)), outcomes.append)
    await started.wait()
    cancel()
    await until(lambda: source.endings == [False])
    go_on.set()
    await finished.wait()
    assert not cache.memory.any()
    assert not outcomes


async def test_a_waiting_reader_renews_its_lease(source, new_transport):
    reader, _, blocks = reader_with(new_transport())
    cancel = reader.start_pull(Pull(*source.ticket, [blocks], range(LENGTH)), print)
    await until(lambda: source.lease.on_change)
    source.leases.tick()
    await until(lambda: source.lease.silent_periods == 0)
    cancel()


async def test_other_weights_are_refused_by_name(source, new_transport):
    other = Fingerprint(weights="w2", config="c", tokenizer="t")
    reader, _, blocks = reader_with(new_transport(), model=other)
    with pytest.raises(TransferError, match=r"differ in weights \(w1 against w2\)$"):
        await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boot_id": "another"}, "not the worker that was paired"),
        ({"generation": 1}, "not the worker that was paired"),
        ({"fingerprint": {"weights": "w2"}}, "differ in weights"),
        ({"lease_ms": 2**31}, "a lease of 2147483648 ms"),
        ({"blocks_total": 5}, "block 5 of a pool of 5"),
        ({"layout": {"block_size": 2**20}}, "cannot convert"),
        ({"layout": {"groups": [{"window": 9}]}}, "differ in their cache groups"),
        ({"slices": [{"heads": 1}]}, "share is no part of the pool"),
        ({"slices": [{"share": {"heads": {"end": 1}, "depth": 4}}]}, "share is no part of"),
        ({"slices": [{"share": ONE_LAYER}]}, "do not hold each head of each layer once"),
        ({"layout": {"block_size": 8}}, "in 4 blocks of 8"),
    ],
)
async def test_nothing_is_read_from_a_source_that_misstates_itself(
    source, new_transport, change, message
):
    source.service.offer.MergeFrom(Offer(**change))
    reader, _, blocks = reader_with(new_transport())
    source.leases.extend(source.lease, LENGTH)
    with pytest.raises(TransferError, match=message):
        await reader.pull(Pull(*source.ticket, [blocks], range(LENGTH)))
    assert reader.bytes_received == 0
