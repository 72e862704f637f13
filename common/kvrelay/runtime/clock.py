"""The clock for requests' arrival times, which decide their order in every queue."""

import time
from collections import deque

SAMPLES = 32
TOLERANCE_NS = 250_000_000

_EPOCH_NS = time.time_ns() - time.monotonic_ns()


def steady_unix_ns() -> int:
    """The time of day as it was when the process started, plus the time since. It never jumps."""
    return _EPOCH_NS + time.monotonic_ns()


class GatewayClock:
    """Estimates how far a gateway's clock is behind ours, from the timestamps on its messages."""

    def __init__(self) -> None:
        self.behind_ns = 0
        self._lags = deque[int](maxlen=SAMPLES)

    def observe(self, sent_unix_ns: int) -> None:
        """A gateway of protocol 1 sends zero, and its clock is assumed to match ours."""
        if sent_unix_ns:
            self._lags.append(steady_unix_ns() - sent_unix_ns)
            # The smallest lag includes the least network delay. Small changes are ignored, since
            # they would reorder requests that this gateway received moments apart.
            if abs((lag := min(self._lags)) - self.behind_ns) > TOLERANCE_NS:
                self.behind_ns = lag
