"""Timeouts between services, as counts of one period.

Each process counts its own ticks, so it never compares clocks with another, and one that was
itself frozen does not time its peers out when it resumes.
"""

import math

PERIOD_SECONDS = 0.5
SILENT_PERIODS = 8
"""After this many periods with no message, the other end of an Attach stream counts as dead."""
MOST_IDLE_PERIODS = 16
"""In a large fleet, a stream with no attempt has a keepalive at least once in this many periods."""
MOST_HOLD_MS, ENOUGH_TOKENS = 250, 8
"""In a large fleet, a worker may hold back fewer than so many tokens for up to so long."""
LEASE_PERIODS = 10
"""After this many periods with no renewal, a lease expires."""
TOMBSTONE_PERIODS = 120
"""An aborted request's id is refused for this many periods."""


def periods_in(seconds: float) -> int:
    return math.ceil(seconds / PERIOD_SECONDS)
