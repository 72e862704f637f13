"""Bounds how many messages gRPC is receiving at once.

Its size is not known until a message has arrived whole, in buffers that we cannot count. A call
that is not being read is held back by HTTP/2's flow control, at WINDOW_BYTES.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from kvrelay_gateway.errors import ApiError, Problem

T = TypeVar("T")

WINDOW_BYTES = 64 << 10


class ReadGate:
    """One connection gets half of the turns. A slow caller loses its turn if another is waiting."""

    def __init__(self, turns: int, seconds: float, *, refuses: bool = True) -> None:
        """Unless it `refuses`, a caller that loses its turn is still read."""
        self._turns = turns
        self._seconds = seconds
        self._refuses = refuses
        self._free = asyncio.Semaphore(turns)
        self._of_peer = weakref.WeakValueDictionary[str, asyncio.Semaphore]()
        self._waiting = 0

    async def read(self, peer: str, receive: Callable[[], Awaitable[T]]) -> T:
        reading = None
        try:
            async with self._turn(peer):
                reading = asyncio.ensure_future(receive())
                while not (await asyncio.wait([reading], timeout=self._seconds))[0]:
                    if not self._refuses:
                        break
                    if self._waiting:
                        complaint = f"took over {self._seconds:g} s to arrive while others waited"
                        raise ApiError(Problem.OVERLOADED, f"the request {complaint}")
            return await reading
        finally:
            if reading:
                reading.cancel()

    @contextlib.asynccontextmanager
    async def _turn(self, peer: str) -> AsyncIterator[None]:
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
