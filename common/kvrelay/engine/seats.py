"""Divides the seats of a step, which are `--max-num-seqs`, among requests of several choices.

A request needs only one seat, and uses more while no one else wants them. So a request with a large
`n` neither waits for all the seats nor keeps others out.
"""

from collections.abc import Sequence

from kvrelay.engine.request import Request

CLAIM_DIVISOR = 16  # One request can claim a sixteenth of the seats against newcomers.


def claim(request: Request, seats: int) -> int:
    """How many seats the request counts for at admission."""
    return min(request.sequences, max(seats // CLAIM_DIVISOR, 1))


def share(running: Sequence[Request], seats: int) -> list[int]:
    """In order of rank, each request gets one seat, then its claim, then all that it can use."""
    wanted = [request.sequences if request.has_prompt else 1 for request in running]
    if sum(wanted) <= seats:
        return wanted
    given, left = [1] * len(running), seats - len(running)
    for limits in ([claim(request, seats) for request in running], wanted):
        for order, limit in enumerate(map(min, limits, wanted)):
            more = min(limit - given[order], left)
            given[order], left = given[order] + more, left - more
    return given
