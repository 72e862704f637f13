"""Divides the seats of a step, which are `--max-num-seqs`, among requests of several choices.

A request needs only one seat, and uses more while no one else wants them. So a request with a large
`n` neither waits for all the seats nor keeps others out.
"""

from collections.abc import Sequence

from kvrelay.cache.manager import NO_SLOT
from kvrelay_decode.state import AnswerState, Stream

CLAIM_DIVISOR = 16  # One request can claim a sixteenth of the seats against newcomers.
TURN_TOKENS = 32


def claim(state: AnswerState, seats: int) -> int:
    """How many seats the request counts for at admission."""
    return min(state.sequences, max(seats // CLAIM_DIVISOR, 1))


def choose(running: Sequence[AnswerState], ready: set[Stream], seats: int) -> list[Stream]:
    """In queue order, each request gets one seat, then its claim, then all that it can use.

    Within a request, choices take turns of some tokens, since one that joins a slot is costly.
    """
    own = [[each for each in state.streams if each in ready] for state in running]
    given, left = [1] * len(running), seats - len(running)
    for limits in ([claim(state, seats) for state in running], [seats] * len(running)):
        for order, limit in enumerate(map(min, limits, map(len, own))):
            more = min(max(limit - given[order], 0), left)
            given[order], left = given[order] + more, left - more
    return [
        stream
        for streams, count in zip(own, given, strict=True)
        for stream in sorted(streams, key=_turn)[:count]
    ]


def _turn(stream: Stream) -> tuple[int, bool]:
    return len(stream.generated) // TURN_TOKENS, stream.table.slot == NO_SLOT
