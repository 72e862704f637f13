"""Which lane a read is said to have taken, and what UCX is allowed to use."""

import os
import secrets
import subprocess
import sys

import pytest
import torch

from kvrelay.cache.transfer import lanes, ucx_transport
from kvrelay.runtime.errors import StartupError
from kvrelay.worker import transports
from kvrelay.worker.settings import WorkerSettings

pytest.importorskip("nixl_cu13")

# Each of two agents reads from the other. UCX reads its variables once, hence a new process.
BOTH_WAYS = """
import asyncio, os, torch
from kvrelay.cache.shares import Cut
from kvrelay.cache.transfer.transport import Source
from kvrelay.cache.transfer.ucx_transport import UcxTransport

ends = []
for name in "ab":
    transport = UcxTransport(name, "127.0.0.1")
    offered = transport.expose(memory := torch.zeros(1, 1 << 20, dtype=torch.uint8))
    offered.ucx.process_space = "another host/another namespace"
    offered.share.heads.end = offered.share.depth = 1
    ends.append((transport, memory, Source(name, None, "", 0, offered, Cut(range(1), range(1)))))
for (transport, memory, _), (_, _, source) in (ends, ends[::-1]):
    asyncio.run(transport.read(source, [0], memory))
    print(transport.lane(source), flush=True)
os._exit(0)
"""

# The source is a child process, which is frozen until a read from it has timed out.
FROM_A_FROZEN_PEER = """
import asyncio, os, signal, torch
from kvrelay.cache.shares import Cut
from kvrelay.cache.transfer import staging
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.transport import Source
from kvrelay.cache.transfer.ucx_transport import UcxTransport
from kvrelay.runtime.tasks import until
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1.kv_pb2 import Slice

torch.set_num_threads(1)  # Its threads would not survive the fork.
layout, (ours, theirs) = KvLayout(1, 1, 64, 1024, torch.bfloat16), os.pipe()
pool = KvCache.allocate(layout, 1)
if not (child := os.fork()):
    offered = (kept := UcxTransport("source", "127.0.0.1")).expose(pool.memory.fill_(7))
    offered.share.heads.end = offered.share.depth = 1
    os.write(theirs, offered.SerializeToString())
    signal.pause()

async def main():
    offered = Slice.FromString(os.read(ours, 1 << 16))
    source = Source("a", None, "", 0, offered, Cut(range(1), range(1)))
    slots = staging.Staging(transport := UcxTransport("reader", "127.0.0.1"), pool)
    reading = lambda: slots.read(transport, source, layout, [0], staging.Allowance())
    async with reading() as staged:
        staged.memory.zero_()
    os.kill(child, signal.SIGSTOP)
    os.waitpid(child, os.WUNTRACED)
    try:
        async with reading():
            pass
    except TransferError:
        print("failed", flush=True)
    spare = list(slots._spare)
    os.kill(child, signal.SIGCONT)
    await asyncio.wait_for(until(staged.memory.all), 60)
    print("landed in", "a spare slot" if any(map(torch.any, spare)) else "its own", flush=True)

try:
    asyncio.run(main())
finally:
    os.kill(child, signal.SIGKILL)
os._exit(0)
"""


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for name in ("UCX_TLS", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"):
        os.environ.pop(name, None)


def test_tcp_is_seen_on_a_connection_that_the_peer_opened():
    command, env = [sys.executable, "-c", BOTH_WAYS], os.environ | {"UCX_TLS": "tcp"}
    assert subprocess.check_output(command, env=env, text=True).split() == ["tcp", "tcp"]


def test_a_read_that_timed_out_keeps_its_slot_until_its_bytes_have_landed():
    command, env = [sys.executable, "-c", FROM_A_FROZEN_PEER], os.environ | {"UCX_TLS": "tcp"}
    said = subprocess.check_output(command, env=env, text=True, timeout=200)
    assert said == "failed\nlanded in its own\n"


@pytest.mark.skipif(bool(lanes.rdma_devices()), reason="its RDMA device may work")
def test_a_device_that_ucx_cannot_use_does_not_meet_the_requirement(monkeypatch):
    monkeypatch.undo()  # UCX must see the real environment.
    monkeypatch.setenv("UCX_TLS", "all")
    monkeypatch.setattr(lanes, "rdma_devices", lambda: ["efa0"])
    settings = WorkerSettings(require_lane=("rdma",))
    with pytest.raises(StartupError, match=r"UCX did not start .* --require-lane rdma needs"):
        transports.open_transport(settings, secrets.token_hex(8), "portable")


@pytest.mark.parametrize(
    ("required", "chosen", "given"),
    [
        ("rdma", None, "ib,self,cuda_copy"),
        ("rdma,grpc", "rc,cuda_copy", "rc,cuda_copy"),
        ("rdma", "rc,cuda", "ib,self,cuda_copy"),
        ("rdma", "^sm", "ib,self,cuda_copy"),
        ("shm,rdma", "rc,tcp", "ib,self,cuda_copy,sm,cuda_ipc"),
        ("rdma,tcp", None, None),
        ("shm", None, None),
    ],
)
def test_ucx_gets_only_the_required_transports(monkeypatch, required, chosen, given):
    monkeypatch.setattr(lanes, "rdma_devices", lambda: ["mlx5_0"])
    os.environ.update({"UCX_TLS": chosen} if chosen else {})
    lanes.restrict_ucx(required.split(","))
    assert os.environ.get("UCX_TLS") == given


@pytest.mark.parametrize(
    ("peer", "devices", "only", "lane"),
    [
        ("here/ours", [], (), "shm"),
        ("here/another pod", [], (), "shm"),
        ("here/another pod", ["mlx5_0"], (), "unknown"),
        ("here/another pod", ["mlx5_0"], ("rdma",), "rdma"),
        ("here/another pod", ["mlx5_0"], ("rdma", "shm"), "shm"),
        ("there/theirs", ["mlx5_0"], (), "rdma"),
        ("there/theirs", [], (), "unknown"),
    ],
)
def test_a_read_that_no_socket_saw_is_not_taken_for_rdma(monkeypatch, peer, devices, only, lane):
    monkeypatch.setattr(lanes, "process_space", lambda: "here/ours")
    monkeypatch.setattr(lanes, "rdma_devices", lambda: devices)
    monkeypatch.setattr(lanes, "_tcp_bytes_received", lambda: {1: 99})
    watch = lanes.LaneWatch(peer, *[only] * bool(only))
    watch.before_read()
    watch.after_read(1000)
    assert watch.lane == lane


@pytest.mark.parametrize(
    ("tier", "chosen", "given"),
    [("cuda", None, "on"), ("cuda", "off", "off"), ("avx2", None, None)],
)
def test_a_gpu_worker_turns_cuda_ipc_reads_on(monkeypatch, tier, chosen, given):
    name = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
    os.environ.update({name: chosen} if chosen else {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(ucx_transport.UcxTransport, "can_register_on", lambda *_: True)
    transports.open_transport(WorkerSettings(), secrets.token_hex(8), tier)
    assert os.environ.get(name) == given


def test_ucx_forgets_a_slot_that_is_replaced():
    transport = ucx_transport.UcxTransport(secrets.token_hex(8), "127.0.0.1")
    transport.register(slot := torch.zeros(4096, dtype=torch.uint8))
    transport.unregister(slot)
    with pytest.raises(transport._nixl.nixlNotFoundError):
        transport.unregister(slot)
