"""Bounds the memory and the threads that requests take until they are tokenized.

A request waits only as the bytes that arrived, and all of those share one limit. It is parsed,
rendered and tokenized in one job. The jobs' memory is bounded because each range of sizes has a
fixed number of threads, which also keeps a small request from waiting behind large ones.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable
from typing import Self, TypeVar

from kvrelay.runtime.host import return_freed_memory, usable_cores
from kvrelay.runtime.occupancy import Occupancy
from kvrelay.runtime.threads import deep_threads
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.inputs.request import MAX_REQUEST_BYTES
from kvrelay_gateway.tenants.tenant import Tenant

T = TypeVar("T")

WAITING_BODIES = 12  # All that wait may take as much as so many of the largest.
HEADROOM = 3  # A body must leave this many times its size free, so smaller ones still get in.
LARGE_BYTES = 1 << 20
UNPACED_BYTES = 64 << 10  # Of each body. The rest is received in turns.
PIECES_PER_TURN = 8  # Of the event loop, among all bodies.


class _ThreadGroup:
    """A fixed number of threads, whose jobs are started one at a time by the event loop.

    While a thread computes, the loop waits for the GIL after every system call. If threads went
    from job to job on their own, one turn of the loop could be slowed by a whole queue of them.
    """

    def __init__(self, threads: int) -> None:
        self._threads = deep_threads(threads, "input")
        self._count, self._free = threads, asyncio.Semaphore(threads)
        self._turns = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def run(self, job: Callable[[], T], tenant: Tenant) -> T:
        """A tenant's jobs first wait for each other, so that tenants take turns at the threads."""
        own = self._turns.setdefault(tenant.id, asyncio.Semaphore(self._count))
        async with own, self._free:
            return await asyncio.wrap_future(self._threads.submit(job))


class InputPool:
    def __init__(self, most_bytes: int = MAX_REQUEST_BYTES) -> None:
        self.most_bytes = most_bytes
        """Of one body."""
        self.waiting_bytes = Occupancy(WAITING_BODIES * most_bytes)
        # The largest body of each group, and its threads. Large jobs get at most half the cores.
        counts = {16 << 10: 8, 128 << 10: 2, LARGE_BYTES: 1 + min(usable_cores() // 4, 2)}
        counts[sys.maxsize] = 1
        self._lanes = {size: _ThreadGroup(count) for size, count in counts.items()}
        self._for_videos = _ThreadGroup(2)  # Even a small one can take seconds to open.
        self._receiving = asyncio.Semaphore(PIECES_PER_TURN)

    async def pace(self) -> None:
        """Call it after a piece of a body, and before reading the next.

        The loop reads every ready socket in one turn. A hundred uploads would make each turn take
        a tenth of a second, and a streamed token needs several turns.
        """
        async with self._receiving:
            await asyncio.sleep(0)

    async def run(
        self, work: Callable[[], T], size: int, tenant: Tenant, *, has_video: bool = False
    ) -> T:
        """Runs `work` on a thread for bodies of `size` bytes, or on one for videos."""

        def job() -> T | ApiError:
            try:
                return work()
            except ApiError as error:
                return error.copy()  # Its traceback would keep the parsed body alive.
            finally:
                if size > LARGE_BYTES:
                    return_freed_memory()

        lane = next(lane for most, lane in self._lanes.items() if size <= most)
        lane = self._for_videos if has_video else lane
        if isinstance(outcome := await lane.run(job, tenant), ApiError):
            raise outcome.copy()  # This frame refers to `outcome`, which would make a cycle.
        return outcome


class Body:
    """A request's bytes, which count toward the limit until it is closed."""

    def __init__(self, input_pool: InputPool, tenant: Tenant) -> None:
        self.size, self.most_bytes = 0, input_pool.most_bytes
        self._waiting, self._tenant = input_pool.waiting_bytes, tenant
        self._pace = input_pool.pace
        self.data: bytes | bytearray = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def add(self, piece: bytes) -> None:
        """For a body that arrives in pieces."""
        self.count(len(piece))
        self.data += piece
        if self.size > UNPACED_BYTES:
            await self._pace()

    def hold(self, whole: bytes) -> None:
        """For one that arrives whole. Copying it would hold up the event loop."""
        self.count(len(whole))
        self.data = whole

    def count(self, more: int) -> None:
        """Refuses the request if there is no room for so many more bytes."""
        size, tenant = self.size + more, self._tenant
        if not self._waiting.has_room(tenant.id, tenant.weight, more + HEADROOM * size):
            waiting, most = self._waiting.total + more, self._waiting.limit
            message = (
                f"the gateway is at capacity: {waiting >> 20} MiB of requests are waiting to be "
                f"tokenized, and the limit of {most >> 20} leaves no room for this one"
            )
            raise ApiError(Problem.OVERLOADED, message)
        self._waiting.take(tenant.id, tenant.weight, more)
        self.size = size

    def take(self) -> bytes | bytearray:
        """Hands over the bytes and keeps no copy. It may run on any thread."""
        data, self.data = self.data, bytearray()
        return data

    def close(self) -> None:
        self._waiting.give_back(self._tenant.id, self.size)
        self.size, self.data = 0, bytearray()
