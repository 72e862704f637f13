"""Long work on the kernels, such as a vision tower's, in pieces between which steps may run."""

import time
from collections.abc import Callable, Iterator

SHORTEST_TURN_SECONDS = 0.02

SideWork = Iterator[Callable[[], None]]
"""Each piece is run before the next is taken."""


def run_for(work: SideWork, seconds: float = 0) -> bool:
    """Runs pieces for about so long. Returns whether none is left."""
    end = time.perf_counter() + max(seconds, SHORTEST_TURN_SECONDS)
    for piece in work:
        piece()
        if time.perf_counter() >= end:
            return False
    return True
