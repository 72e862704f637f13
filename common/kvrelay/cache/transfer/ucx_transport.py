"""One-sided reads through NIXL and UCX."""

import asyncio
import contextlib
import importlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvrelay.cache.transfer.lanes import LaneWatch, process_space, restrict_ucx
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.transport import Source, Transport
from kvrelay.runtime.network import is_loopback
from kvrelay_proto.v1.kv_pb2 import Slice, UcxAgent

IDLE_POLL_MICROSECONDS = 100_000  # At NIXL's default of 0, its progress thread spins a whole core.


class UcxTransport(Transport):
    """Raises ImportError where NIXL is not installed."""

    name = "ucx"

    def __init__(
        self, agent_name: str, host: str, *, on_gpu: bool = False, lanes: Sequence[str] = ()
    ) -> None:
        """If `lanes` is not empty, KV may take only those."""
        self._only = restrict_ucx(lanes)
        if on_gpu:  # UCX reads by CUDA IPC only over NVLink unless told to, and falls back to TCP.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # UCX has no authentication, and by default it listens on every interface.
        os.environ.setdefault("UCX_NET_DEVICES", "lo" if is_loopback(host) else "all")
        os.environ.setdefault("UCX_TCP_TX_SEG_SIZE", "512k")
        os.environ.setdefault("UCX_TCP_RX_SEG_SIZE", "512k")
        # The high-level API cannot set the poll delay, and it unpickles descriptors.
        self._nixl: Any = importlib.import_module("nixl_cu13._bindings")
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = IDLE_POLL_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_RW
        self._name = agent_name
        self._agent = self._nixl.nixlAgent(agent_name, config)
        self._agent.createBackend("UCX", {})
        self._peers: dict[tuple[str, int], _Peer] = {}  # By worker and slice.

    def expose(self, memory: torch.Tensor) -> Slice:
        self.register(memory)
        offered = _place_of(memory)
        offered.ucx.agent_name = self._name
        offered.ucx.agent_metadata = self._agent.getLocalMD()
        offered.ucx.process_space = process_space()
        return offered

    def register(self, slot: torch.Tensor) -> None:
        self._agent.registerMem(self._region_of(slot))

    def unregister(self, slot: torch.Tensor) -> None:
        self._agent.deregisterMem(self._region_of(slot))

    def can_register_on(self, device: torch.device) -> bool:
        self._trial = torch.zeros(4096, dtype=torch.uint8, device=device)  # It stays registered.
        try:
            self.register(self._trial)
        except self._nixl.nixlBackendError:
            return False
        return True

    def reaches(self, offered: Slice) -> bool:
        return offered.HasField("ucx")

    def connect(self, source: Source) -> None:
        self._peer(source)

    async def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        peer = self._peer(source)
        await asyncio.wrap_future(peer.thread.submit(peer.read, source, blocks, into))

    def lane(self, source: Source) -> str:
        peer = self._peers.get((source.address, source.index))
        return peer.watch.lane if peer else "unknown"

    def forget(self, address: str) -> None:
        for peer in [self._peers.pop(key) for key in list(self._peers) if key[0] == address]:
            peer.thread.submit(peer.disconnect)
            peer.thread.shutdown(wait=False)

    def _region_of(self, memory: torch.Tensor) -> Any:
        place = _place_of(memory)
        region = (place.address, memory.nbytes, place.gpu, "")
        return self._nixl.nixlRegDList(_segment(self._nixl, place), [region])

    def _peer(self, source: Source) -> "_Peer":
        remote, key = source.slice.ucx, (source.address, source.index)
        if (known := self._peers.get(key)) and known.remote.agent_name != remote.agent_name:
            self.forget(source.address)  # It restarted, so the old endpoints are dead.
        if (peer := self._peers.get(key)) is None:
            peer = self._peers[key] = _Peer(self._nixl, self._agent, remote, self._only)
            peer.thread.submit(peer.connect)  # If this fails, the first read reports the error.
        return peer


class _Peer:
    """Any NIXL call can block, so each peer has one thread that makes all of its calls."""

    def __init__(self, nixl: Any, agent: Any, remote: UcxAgent, only: frozenset[str]) -> None:
        self.remote = remote
        self.watch = LaneWatch(remote.process_space, only)
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="ucx")
        self._nixl = nixl
        self._agent = agent
        self._connected = False

    def connect(self) -> None:
        if not self._connected:
            self._agent.loadRemoteMD(self.remote.agent_metadata)
            self._connected = True
            self._agent.makeConnection(self.remote.agent_name, [])

    def disconnect(self) -> None:
        if self._connected:
            self._connected = False
            with contextlib.suppress(self._nixl.nixlNotFoundError):  # NIXL dropped a dead peer.
                self._agent.invalidateRemoteMD(self.remote.agent_name)

    def read(self, source: Source, blocks: Sequence[int], into: torch.Tensor) -> None:
        """It has no deadline, since UCX cannot cancel a read. Even after its endpoint is closed,
        the bytes land once a frozen peer goes on. A peer that dies fails the read.
        """
        if into.is_cuda:  # Or UCX may take another GPU's context for this thread.
            torch.cuda.set_device(into.device)
        nixl, (offsets, size, stride) = self._nixl, _pieces(source, into.shape[1])

        def descriptors(of: Slice, starts: Iterable[int]) -> Any:
            pieces = [(of.address + start, size, of.gpu) for start in starts]
            return nixl.nixlXferDList(_segment(nixl, of), pieces)

        handle = None
        try:
            self.connect()
            self.watch.before_read()
            ours = descriptors(_place_of(into), range(0, into.nbytes, size))
            theirs = descriptors(source.slice, (b * stride + at for b in blocks for at in offsets))
            handle = self._agent.createXferReq(nixl.NIXL_READ, ours, theirs, self.remote.agent_name)
            started, status = time.monotonic(), self._agent.postXferReq(handle)
            while status == nixl.NIXL_IN_PROG:
                time.sleep(min((time.monotonic() - started) / 16, 0.01))  # Ever less often.
                status = self._agent.getXferStatus(handle)
            self.watch.after_read(into.nbytes)
        except Exception as error:  # NIXL's errors have no common base.
            self.disconnect()
            raise TransferError(f"the UCX read failed: {error}") from error
        finally:
            if handle is not None:
                with contextlib.suppress(Exception):
                    self._agent.releaseXferReq(handle)


def _pieces(source: Source, cut_bytes: int) -> tuple[range, int, int]:
    """Where in a block the cut's contiguous pieces begin, their size, and the block's size."""
    (layers, heads), share = source.cut, source.slice.share
    cell = cut_bytes // (len(layers) * len(heads))
    layer = (share.heads.end - share.heads.start) * cell
    starts = range(layers.start * layer + heads.start * cell, layers.stop * layer, layer)
    if len(heads) * cell == layer:
        return starts[:1], cut_bytes, share.depth * layer
    return starts, len(heads) * cell, share.depth * layer


def _place_of(memory: torch.Tensor) -> Slice:
    return Slice(address=memory.data_ptr(), gpu=memory.device.index if memory.is_cuda else None)


def _segment(nixl: Any, place: Slice) -> Any:
    return nixl.VRAM_SEG if place.HasField("gpu") else nixl.DRAM_SEG
