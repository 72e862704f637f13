"""The slots that reads land in: how many there are, and that each comes back."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from kvrelay.cache.transfer import staging
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.staging import Allowance, Staging
from kvrelay.runtime.tasks import until
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout

LAYOUT = KvLayout(1, 1, 8, 16, torch.bfloat16)


class Rig:
    """It is also the transport. A read ends once its peer's gate is open."""

    def __init__(self):
        self.registered, self.reading, self.out_of_memory = set(), 0, False
        self.staging = Staging(self, KvCache.allocate(LAYOUT, 1))

    def register(self, slot):
        if self.out_of_memory:
            raise RuntimeError("cannot pin memory")
        self.registered.add(slot.data_ptr())

    def unregister(self, slot):
        self.registered.remove(slot.data_ptr())

    async def read(self, source, blocks, into):
        self.reading += 1
        await source.gate.wait()
        self.reading -= 1

    async def pull(self, peer, blocks=1):
        async with self.staging.read(self, peer, LAYOUT, range(blocks), peer.allowance) as staged:
            return staged.block_count


def new_peer(stuck=False):
    gate = asyncio.Event()
    if not stuck:
        gate.set()
    return SimpleNamespace(gate=gate, allowance=Allowance())


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(staging, "HOST_SLOT_BYTES", LAYOUT.block_bytes)
    return Rig()


async def test_a_failed_allocation_loses_no_permit(rig):
    peer, rig.out_of_memory = new_peer(), True
    for _ in range(20):
        with pytest.raises(TransferError, match=r"no memory for a read .* cannot pin memory"):
            await rig.pull(peer, blocks=2)
    rig.out_of_memory = False
    assert await rig.pull(peer, blocks=2) == 2


async def test_many_peers_share_a_fixed_number_of_slots(rig):
    peers = [new_peer(stuck=True) for _ in range(20)]
    pulls = [asyncio.create_task(rig.pull(peer)) for peer in peers * 2]
    await until(lambda: rig.reading >= 8)
    pulls.pop().cancel()
    for peer in peers:
        peer.gate.set()
    assert await asyncio.gather(*pulls) == [1] * 39
    assert len(rig.registered) == 8
    for blocks in range(2, 20):  # Each is larger than any slot so far.
        await rig.pull(peers[-1], blocks)
    assert len(rig.registered) == 8


async def test_a_stuck_peer_starves_only_itself(rig, monkeypatch):
    stuck = new_peer(stuck=True)
    with monkeypatch.context() as patch:
        patch.setattr(staging, "TIMEOUT_SECONDS", 0.01)
        failures = await asyncio.gather(*map(rig.pull, [stuck] * 20), return_exceptions=True)
    assert [type(failure) for failure in failures] == [TransferError] * 20
    assert rig.reading == 2
    assert await asyncio.gather(*(rig.pull(new_peer()) for _ in range(20))) == [1] * 20
    stuck.gate.set()
    assert await rig.pull(stuck) == 1


@pytest.mark.parametrize(("peers", "others_go_on"), [(4, True), (8, False)])
async def test_so_do_several_up_to_a_bound_on_their_slots(rig, monkeypatch, peers, others_go_on):
    monkeypatch.setattr(staging, "TIMEOUT_SECONDS", 0.05)
    stuck = [new_peer(stuck=True) for _ in range(peers)]
    for peer in stuck:
        await asyncio.gather(rig.pull(peer), rig.pull(peer), return_exceptions=True)
    [outcome] = await asyncio.gather(rig.pull(new_peer()), return_exceptions=True)
    assert (rig.reading, outcome == 1) == (2 * peers, others_go_on)
    for peer in stuck:
        peer.gate.set()
    await until(lambda: not rig.reading)
    assert await rig.pull(stuck[0]) == 1
    assert len(rig.registered) <= 16
