"""The clock by which requests are ranked."""

import time
from collections import deque

SAMPLES = 32
TOLERANCE_NS = 250_000_000

_EPOCH_NS = time.time_ns() - time.monotonic_ns()


def steady_unix_ns() -> int:
    """The time of day as it was when the process started, plus the time since. It never jumps."""
    return _EPOCH_NS + time.monotonic_ns()


class GatewayClock:
    """How far one gateway's clock is behind this process's, judged by when its messages come."""

    def __init__(self) -> None:
        self.behind_ns = 0
        self._lags = deque[int](maxlen=SAMPLES)

    def hear(self, sent_unix_ns: int) -> None:
        """Zero is from a gateway of protocol 1, whose clock is taken to be right."""
        if sent_unix_ns:
            self._lags.append(steady_unix_ns() - sent_unix_ns)
            # The quickest message has the least travel time in it. Small changes are left out,
            # since they would reorder requests that this gateway received moments apart.
            if abs((lag := min(self._lags)) - self.behind_ns) > TOLERANCE_NS:
                self.behind_ns = lag
