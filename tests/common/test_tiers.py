"""The caches below the pool, on real files."""

import asyncio
import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from kvrelay.cache.keys import Chain, root_of
from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.offload import tier as tiers
from kvrelay.cache.offload.disk import HEADER, DiskStore
from kvrelay.cache.offload.store import HostStore
from kvrelay.cache.offload.tier import Tier
from kvrelay.cache.offload.tiers import LowerTiers
from kvrelay.cache.offload.whole_blocks import WholeBlocks
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import until
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from tests.support.engines import load_engine, writer_for
from tests.support.pools import pool_over

SIZE = 8
KEYS = Chain(root_of(b"space", "cpu", "salt"), 2).extend(range(8))
VERSION_1_NAME = "00000001effeb65233c3a81a8a97aa9547771b65cc50b2c9d499d9118a85e469.kv"
VERSION_1_FILE = bytes.fromhex(
    "6b7672656c617900 01000000 00000001effeb65233c3a81a8a97aa9547771b65cc50b2c9d499d9118a85e469"
    "0800000000000000 661dfbb0e002e771 0101010101010101"
)


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(tiers, "MIN_READ_TIMEOUT_SECONDS", 60)


class Rig:
    """A pool whose first four blocks are full of 1 to 4, and whose others are to be loaded."""

    def __init__(self, store, blocks=10):
        cache = KvCache.allocate(KvLayout(1, 1, 2, 1, torch.float16), 8)
        self.store, self.pool, self.landmarks = store, cache.memory.numpy(), Landmarks()
        self.pool[:4] = np.arange(1, 5)[:, None]
        self.writer = writer_for(8)
        whole = WholeBlocks(pool_over(cache)[0], self.writer._cache)
        self.tier = Tier(store, blocks * (SIZE + store.overhead), whole, self.landmarks)

    def cache(self, *blocks):
        for block in blocks or range(4):
            self.tier.on_cached(KEYS[block], block)

    async def settle(self):
        await asyncio.wrap_future(self.tier._writer.submit(list))
        await until(lambda: not self.tier.writes)
        await asyncio.wrap_future(self.tier._writer.submit(list))

    async def load(self, worth=0):
        self.pool[4:] = 0
        count = await self.tier.load(KEYS, range(4, 8), worth, self.writer)
        assert self.pool[4:].tolist() == [[n * (n <= count)] * SIZE for n in range(1, 5)]
        return count

    def hold_up(self, method):
        """Returns an event for when the store's method has been called, and one that lets it go."""
        real, entered, go_on = getattr(self.store, method), threading.Event(), threading.Event()
        setattr(self.store, method, lambda *a: (entered.set(), go_on.wait(), real(*a))[2])
        return entered, go_on


def reopen(store, blocks=10):
    os.close(store._folder)
    return Rig(DiskStore(str(store.path.parent), "prefill"), blocks)


def file_of(store, block):
    return store.path / f"{KEYS[block].hex()}.kv"


@pytest.fixture
def disk(tmp_path):
    return DiskStore(str(tmp_path / "kv"), "prefill")


@pytest.fixture
async def filled(disk):
    (rig := Rig(disk)).cache()
    await rig.settle()
    return rig


@pytest.mark.parametrize("kind", ["host", "disk"])
async def test_a_tier_keeps_its_limit_by_evicting_the_least_recently_used(kind, disk):
    rig = Rig(disk if kind == "disk" else HostStore(), blocks=3)
    rig.cache(2, 1, 0)
    await rig.settle()
    assert await rig.load() == 3
    rig.cache(3)
    await rig.settle()
    assert await rig.load() == 2
    assert (rig.tier.used, len(rig.landmarks.copies)) == (rig.tier.limit, 3)
    assert len(list(disk.path.iterdir())) == 3 * (kind == "disk")


async def test_blocks_outlive_a_restart_and_a_kill_during_a_write(filled):
    (filled.store.path / "unfinished").write_bytes(b"kvrel")
    rig = reopen(filled.store)
    assert (await rig.load(), len(rig.landmarks.copies)) == (4, 4)
    await (rig := reopen(rig.store, blocks=1)).settle()
    assert list(rig.store.path.iterdir()) == [file_of(rig.store, 0)]


async def test_a_file_of_version_1_is_found_and_read(disk):
    (disk.path / VERSION_1_NAME).write_bytes(VERSION_1_FILE)
    assert await reopen(disk).load() == 1


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data, other: data[:-1] + b"x", "is damaged"),
        (lambda data, other: data[:-1], "is damaged"),
        (lambda data, other: data[: HEADER.size // 2], "holds another block"),
        (lambda data, other: b"", "is not a block of KV"),
        (lambda data, other: b"%PDF" * 99, "is not a block of KV"),
        (lambda data, other: other, "holds another block"),
        (lambda data, other: data[:8] + b"\2" + data[9:], "has format version 2"),
        (None, "No such file"),
    ],
)
async def test_a_bad_file_is_a_miss_and_a_log_line_and_is_then_replaced(
    filled, caplog, spoil, said
):
    path, other = file_of(filled.store, 2), file_of(filled.store, 1).read_bytes()
    path.write_bytes(spoil(path.read_bytes(), other)) if spoil else path.unlink()
    assert [await filled.load(), await filled.load()] == [2, 2]
    assert caplog.text.count(said) == 1
    filled.cache(2)
    await filled.settle()
    assert await filled.load() == 4


async def test_one_pass_mends_every_bad_file_and_writes_no_other(filled):
    good = file_of(filled.store, 2).stat().st_ino
    for block in (0, 1, 3):
        file_of(filled.store, block).write_bytes(b"torn")
    assert await filled.load() == 0
    filled.cache()  # As the request computes what it could not load.
    await filled.settle()
    assert await filled.load() == 4
    assert (filled.tier.blocks_written, file_of(filled.store, 2).stat().st_ino) == (4 + 3, good)


@pytest.mark.parametrize("how", ["deleted", "deleted with its parent", "moved", "taken"])
async def test_a_folder_that_has_gone_is_made_again(disk, caplog, how):
    disk.label(b"model")
    (rig := Rig(disk)).cache(0, 1, 2)
    await rig.settle()
    parent = disk.path.parent
    if how == "moved":
        disk.path.rename(parent / "trash")
    else:
        shutil.rmtree(parent if "parent" in how else disk.path)
    others = [DiskStore(str(parent), "prefill")] if how == "taken" else []
    rig.cache(3)
    await rig.settle()
    assert disk.path.name == f"prefill-{len(others)}"
    assert set(disk.path.iterdir()) == {file_of(disk, 3), disk.path / "space"}
    assert (rig.tier.used, len(rig.landmarks.copies)) == (SIZE + HEADER.size, 1)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (parent, disk.path)} == {0o700}
    assert DiskStore(str(parent), "prefill").path != disk.path  # It holds the lock.
    rig.cache()
    await rig.settle()
    assert await rig.load() == 4
    assert caplog.text.count("has gone") == 1


async def test_other_files_are_left_alone_and_another_models_blocks_are_mentioned(filled, caplog):
    filled.store.label(b"one model")
    (notes := filled.store.path / "notes.txt").write_text("mine")
    await (rig := reopen(filled.store, blocks=1)).settle()
    rig.store.label(b"one other")
    assert notes.read_text() == "mine"
    assert "1 files that are not blocks" in caplog.text
    assert caplog.text.count("blocks of another model") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
async def test_a_full_disk_is_a_miss_and_one_log_line(disk, caplog, monkeypatch):
    rig = Rig(disk)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "_open", lambda *_: os.open("/dev/full", os.O_WRONLY))
        rig.cache()
        await rig.settle()
    assert (await rig.load(), rig.tier.used, rig.landmarks.copies) == (0, 0, {})
    assert caplog.text.count("No space left") == 1
    rig.cache()
    await rig.settle()
    assert await rig.load() == 4


async def test_the_folder_is_private_and_has_one_worker(filled):
    path = filled.store.path
    modes = {stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path, *path.iterdir())}
    assert modes == {0o700, 0o600}
    assert DiskStore(str(path.parent), "prefill").path.name == "prefill-1"
    with pytest.raises(StartupError, match=r"cannot use --kv-disk-dir .*: File exists"):
        DiskStore(str(file_of(filled.store, 0)), "prefill")


def test_a_folder_that_cannot_be_ours_is_refused(tmp_path, monkeypatch):
    with pytest.raises(StartupError, match="~nobody-at-all/kv: no such user"):
        DiskStore("~nobody-at-all/kv", "prefill")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StartupError, match="new folders there belong to another user"):
        DiskStore(str(tmp_path), "prefill")
    assert not list(tmp_path.iterdir())


def test_a_size_that_adds_no_room_or_does_not_fit_is_named(tiny_model, disk, caplog):
    engine = load_engine(tiny_model, "portable")
    pool_gib, (pool, _) = engine.runner.cache.memory.nbytes / 2**30, pool_over(engine.runner.cache)
    for gib, said in [(1e-9, "below one block"), (pool_gib, "copy of the pool"), (1e6, "is free")]:
        with pytest.raises(StartupError, match=f"--kv-host-gib is .*{said}"):
            LowerTiers(engine, pool, Landmarks(), {HostStore(): gib})
    LowerTiers(engine, pool, Landmarks(), {HostStore(): 2 * pool_gib, disk: pool_gib})
    assert caplog.text.count("helps only after a restart") == 1


async def test_a_write_whose_block_is_given_away_is_finished_or_dropped():
    rig = Rig(HostStore())
    entered, go_on = rig.hold_up("write")
    rig.cache(0, 1)
    await until(entered.is_set)
    for block in (0, 1):
        rig.tier.on_evicted(KEYS[block])
        rig.pool[block] = 99
    go_on.set()
    await rig.settle()
    assert await rig.load() == 1
    assert (rig.pool[:2] == 99).all()


async def test_the_queue_of_writes_is_bounded(monkeypatch):
    monkeypatch.setattr(tiers, "MAX_QUEUED_WRITES", 2)
    (rig := Rig(HostStore())).cache()
    await rig.settle()
    assert await rig.load() == 2


async def test_a_cancelled_load_never_lands_in_the_blocks_next_owner(filled):
    entered, go_on = filled.hold_up("read")
    loading = asyncio.create_task(filled.load())
    await until(entered.is_set)
    loading.cancel()
    go_on.set()
    await asyncio.wrap_future(filled.tier._reader.submit(list))
    assert loading.cancelled()
    assert not filled.pool[4:].any()


async def test_a_tier_that_is_slower_than_computing_or_hangs_is_not_waited_for(filled, monkeypatch):
    assert await filled.load(worth=60) == 4
    assert await filled.load(worth=1e-9) == 0
    monkeypatch.setattr(tiers, "MIN_READ_TIMEOUT_SECONDS", 0.01)
    _, go_on = filled.hold_up("read")
    assert await filled.load() == 0
    go_on.set()
