"""Bounds how many messages gRPC is receiving at once.

Its size is not known until a message has arrived whole, in buffers that we cannot count. A call
that is not being read is held back by HTTP/2's flow control, at WINDOW_BYTES.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from typing import TypeVar

from kvrelay_gateway.errors import ApiError, Problem

T = TypeVar("T")

WINDOW_BYTES = 64 << 10


class ReadGate:
    """Lets `turns` calls be read at once, of which one connection may have half.

    A slow message keeps its turn as long as any others arrive, since those who wait are then being
    served. It loses the turn if nothing has arrived for `seconds` and another connection waits.
    """

    def __init__(
        self, turns: int, most_calls: int, seconds: float, *, refuses: bool = True
    ) -> None:
        """If `refuses` is false, a turn ends after `seconds` and the read goes on without it."""
        self._turns = turns
        self._most_calls = most_calls
        self._seconds = seconds
        self._refuses = refuses
        self._free = asyncio.Semaphore(turns)
        self._of_peer = weakref.WeakValueDictionary[Hashable, asyncio.Semaphore]()
        self._calls = 0  # Those that have a turn, or wait for one.
        self._waiting = 0  # Those that are held up by other connections.
        self._arrivals = 0

    async def read(self, peer: Hashable, receive: Callable[[], Awaitable[T]]) -> T:
        reading = None
        try:
            with self._counted():
                async with self._turn(peer):
                    reading = asyncio.ensure_future(receive())
                    await self._hold_turn(reading)
            return await reading
        finally:
            if reading:
                reading.cancel()

    async def _hold_turn(self, reading: asyncio.Future[T]) -> None:
        while True:
            arrivals = self._arrivals
            await asyncio.wait([reading], timeout=self._seconds)
            if reading.done() or not self._refuses:
                self._arrivals += 1
                return
            if self._waiting and self._arrivals == arrivals:
                complaint = f"took over {self._seconds:g} s to arrive while others waited"
                raise ApiError(Problem.OVERLOADED, f"the request {complaint}")

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if self._calls >= self._most_calls:
            message = f"the gateway is at capacity: {self._calls} calls are waiting to be read"
            raise ApiError(Problem.OVERLOADED, message)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    @contextlib.asynccontextmanager
    async def _turn(self, peer: Hashable) -> AsyncIterator[None]:
        async with self._of_peer.setdefault(peer, asyncio.Semaphore(self._turns // 2)):
            self._waiting += 1
            try:
                await self._free.acquire()
            finally:
                self._waiting -= 1
            try:
                yield
            finally:
                self._free.release()
