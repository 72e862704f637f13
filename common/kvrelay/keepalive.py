"""Timeouts between services, as counts of one period.

Counting its own ticks, a process never compares clocks with another, and one that was itself
frozen does not blame its peers when it wakes.
"""

import math

PERIOD_SECONDS = 0.5
SILENT_PERIODS = 8
"""After this many with no message, the other end of an Attach stream counts as gone."""
LEASE_PERIODS = 10
"""After this many with no renewal, a lease lapses."""
TOMBSTONE_PERIODS = 120
"""For this many an aborted request's id is refused."""


def periods_in(seconds: float) -> int:
    return math.ceil(seconds / PERIOD_SECONDS)
