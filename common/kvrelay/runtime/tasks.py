"""Small asyncio patterns that every service needs."""

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from kvrelay.runtime.keepalive import MOST_IDLE_PERIODS, PERIOD_SECONDS, SILENT_PERIODS

T = TypeVar("T")

_spawned: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


async def first_of(*awaitables: Awaitable[object]) -> None:
    """Runs them until one ends, then cancels the rest. Raises what that one raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def to_its_end(work: Awaitable[T]) -> T:
    """For work that cannot be stopped, such as a thread's. A cancel takes effect once it ends."""
    working = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(working)
    finally:
        while not working.done():
            with suppress(asyncio.CancelledError):  # The first one is already propagating.
                await asyncio.wait([working])
        if not working.cancelled():
            working.exception()  # After a cancel nobody wants it, and asyncio would log it.
        del working, work  # They hold any error, whose traceback holds this frame.


def spawn(work: Coroutine[Any, Any, None]) -> Callable[[], object]:
    """Runs it in the background. Returns a function that cancels it."""
    _spawned.add(task := asyncio.create_task(work))
    task.add_done_callback(_spawned.discard)
    return task.cancel


async def every_period(*ticks: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(PERIOD_SECONDS)
        for tick in ticks:
            tick()


class StopSignals:
    """SIGTERM asks for a drain. SIGINT, or a second signal, cuts it short."""

    def __init__(self) -> None:
        self.drain = asyncio.Event()
        self.hurry = asyncio.Event()
        self._signalled = False

    def listen(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        return self

    def ask(self, hurry: bool) -> None:
        self.drain.set()
        if hurry:
            self.hurry.set()

    def _on_signal(self, number: int) -> None:
        self.ask(hurry=number == signal.SIGINT or self._signalled)
        self._signalled = True


async def until(condition: Callable[[], object]) -> None:
    """Polls. For waits that are rare and need not be prompt, such as the end of a drain."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


class Outbox(Generic[T]):
    """A queue whose consumer takes, in one batch, all that was put while it was busy."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._woken = asyncio.Event()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        self._woken.set()

    def put_quietly(self, item: T) -> None:
        """The consumer gets it once something else wakes it."""
        self._items.append(item)

    def wake(self) -> None:
        """Makes `take` return, even with nothing."""
        self._woken.set()

    async def take(self, most: int | None = None) -> list[T]:
        await self._woken.wait()
        taken = self._items[:most]
        del self._items[:most]
        if not self._items:
            self._woken.clear()
        return taken


class Keepalive:
    """Sends heartbeats on an Attach stream, and detects that the other end has gone silent."""

    def __init__(self, beat: Callable[[], None], slowness: Callable[[], int]) -> None:
        """`slowness` says how many periods count as one just now."""
        self.gone_silent = asyncio.Event()
        self._beat, self._slowness = beat, slowness
        self._silent_periods = 0.0
        # A random phase, so that streams that open together beat in different periods.
        self._period = random.randrange(MOST_IDLE_PERIODS)

    def heard(self) -> None:
        self._silent_periods = 0

    def tick(self) -> None:
        """Call it each period. It has no timer of its own, since a gateway would need hundreds."""
        slowness = self._slowness()
        self._silent_periods += 1 / slowness
        if self._silent_periods >= SILENT_PERIODS:
            self.gone_silent.set()
        self._period += 1
        if not self._period % slowness:
            self._beat()
