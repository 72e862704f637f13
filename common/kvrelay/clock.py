"""The clock by which requests are ranked."""

import time
from collections import deque

SAMPLES = 32

_EPOCH_NS = time.time_ns() - time.monotonic_ns()


def steady_unix_ns() -> int:
    """The time of day as it was when the process started, plus the time since. It never jumps."""
    return _EPOCH_NS + time.monotonic_ns()


class GatewayClock:
    """How far one gateway's clock is behind this process's, judged by when its messages come."""

    def __init__(self) -> None:
        self._lags = deque[int](maxlen=SAMPLES)

    def hear(self, sent_unix_ns: int) -> None:
        """Zero is from a gateway of protocol 1, whose clock is taken to be right."""
        if sent_unix_ns:
            self._lags.append(steady_unix_ns() - sent_unix_ns)

    @property
    def behind_ns(self) -> int:
        """By the quickest of the latest messages, which has the least travel time in it."""
        return min(self._lags, default=0)
