"""Long work on the kernels, such as a vision tower's, in stages between which steps may run."""

import time
from collections.abc import Callable, Iterator

SHORTEST_TURN_SECONDS = 0.02

Stages = Iterator[Callable[[], None]]
"""Each is run before the next is taken."""


def run_for(stages: Stages, seconds: float = 0) -> bool:
    """Runs stages for about so long. Returns whether none is left."""
    end = time.perf_counter() + max(seconds, SHORTEST_TURN_SECONDS)
    for stage in stages:
        stage()
        if time.perf_counter() >= end:
            return False
    return True
