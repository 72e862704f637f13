"""The clock by which requests are ranked."""

import time

_EPOCH_NS = time.time_ns() - time.monotonic_ns()


def steady_unix_ns() -> int:
    """The time of day as it was when the process started, plus the time since. It never jumps."""
    return _EPOCH_NS + time.monotonic_ns()
