"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any, Protocol


class Clock(Protocol):
    """An event loop is one too, on which a simulated worker runs in real time."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> object: ...


class SimulatedClock:
    def __init__(self) -> None:
        self._now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def time(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> None:
        """Calls that are due together are made in the order in which they were asked for."""
        heapq.heappush(self._calls, (self._now + delay, next(self._order), callback, args))

    def run_until(self, end: float) -> None:
        while self._calls and self._calls[0][0] <= end:
            self._now, _, callback, args = heapq.heappop(self._calls)
            callback(*args)
        self._now = max(end, self._now)
