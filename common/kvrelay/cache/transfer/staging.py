"""Staging buffers (slots), which receive reads so that they are verified before they are used.

A read cannot be cancelled, so it never targets the pool: late bytes would overwrite the KV of
whichever request owned those blocks by then.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

import torch

from kvrelay.cache.transfer.pull import TransferError
from kvrelay.cache.transfer.transport import READ_TIMEOUT_SECONDS, Source, Transport
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import resident_zeros

HOST_SLOT_BYTES, GPU_SLOT_BYTES = 8 << 20, 64 << 20
MAX_SLOTS = 8
SLOTS_PER_PEER = 2  # So a peer whose reads are stuck leaves the other slots to the other peers.
# So many slots that hold a timed-out read do not count toward MAX_SLOTS. A read from a host that
# has vanished lasts until TCP gives up, and several hosts may vanish together.
MAX_STUCK_SLOTS = 8
TIMEOUT_SECONDS = READ_TIMEOUT_SECONDS + 1  # Longer, so that a transport's own error comes first.


class Allowance:
    """A limit on the slots in use. Each peer has one, and all peers together have another."""

    def __init__(self, slots: int = SLOTS_PER_PEER, whose: str = "that worker") -> None:
        self.slots = asyncio.Semaphore(slots)
        self.reads_done = 0
        self._whose = whose

    async def take_slot(self) -> None:
        """Waits for a permit. Fails if no read that holds one succeeds within the timeout."""
        while True:
            before = self.reads_done
            try:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self.slots.acquire()
                return
            except TimeoutError:
                if self.reads_done == before:
                    raise TransferError(f"earlier reads from {self._whose} are stuck") from None


class Staging:
    def __init__(self, transport: Transport, pool: KvCache) -> None:
        """The slots are on the pool's device, so that checksums are computed without a copy."""
        self.slot_bytes = HOST_SLOT_BYTES if pool.memory.is_cpu else GPU_SLOT_BYTES
        self._transport = transport
        self._pool = pool
        self._everyone = Allowance(MAX_SLOTS, "several workers")
        self._stuck: set[asyncio.Future[None]] = set()
        self._spare = [self._new_slot(pool.layout.block_bytes) for _ in range(SLOTS_PER_PEER)]

    @asynccontextmanager
    async def read(
        self,
        transport: Transport,
        source: Source,
        layout: KvLayout,
        blocks: Sequence[int],
        allowance: Allowance,
        first_head: int = 0,
    ) -> AsyncIterator[KvCache]:
        """Reads blocks into a slot, held until the context exits. `layout` is that of the cut."""
        size = len(blocks) * layout.block_bytes
        with ExitStack() as taken:
            await allowance.take_slot()
            taken.callback(allowance.slots.release)
            await self._everyone.take_slot()
            shared_permit = taken.enter_context(ExitStack())
            shared_permit.callback(self._everyone.slots.release)
            slot = self._take_spare(size)
            taken.callback(self._spare.append, slot)
            staged = type(self._pool)(layout, slot[:size], first_head)
            reading = asyncio.ensure_future(transport.read(source, blocks, staged.memory))
            held = taken.pop_all()

        def release_slot(_: object = None) -> None:
            if not reading.cancelled():
                reading.exception()  # Keeps asyncio from logging an abandoned read's failure.
            self._stuck.discard(reading)
            held.close()

        def on_timeout() -> None:
            if not reading.done() and len(self._stuck) < MAX_STUCK_SLOTS:
                self._stuck.add(reading)
                shared_permit.close()

        loop = asyncio.get_running_loop()
        deadline = loop.time() + TIMEOUT_SECONDS
        try:
            if not (await asyncio.wait([reading], timeout=TIMEOUT_SECONDS))[0]:
                raise TransferError(f"a read did not end in {TIMEOUT_SECONDS:g} s")
            reading.result()
            allowance.reads_done += 1
            self._everyone.reads_done += 1
            yield staged
        finally:
            if reading.done():
                release_slot()
            else:  # The slot is not reused while the read may still write to it.
                reading.add_done_callback(release_slot)
                loop.call_at(deadline, on_timeout)

    def _take_spare(self, size: int) -> torch.Tensor:
        """A slot is added only if none is spare, so there are no more than were ever in use."""
        if fitting := [index for index, slot in enumerate(self._spare) if len(slot) >= size]:
            return self._spare.pop(fitting[-1])
        try:
            if self._spare:  # It is too small for one of this peer's blocks, so it is replaced.
                self._transport.unregister(self._spare[-1])
                self._spare.pop()
            return self._new_slot(size)
        except Exception as error:  # Those of torch and of NIXL have no common base.
            raise TransferError(f"no memory for a read of {size} bytes: {error}") from error

    def _new_slot(self, size: int) -> torch.Tensor:
        slot = resident_zeros((max(size, self.slot_bytes),), torch.uint8, self._pool.memory.device)
        slot[-1].item()  # A GPU must have finished zeroing it before a read can land.
        self._transport.register(slot)
        return slot
