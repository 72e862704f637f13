"""Finds the highest rate that meets a target."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kvrelay_cli.bench.summary import Summary

_MOST_DOUBLINGS = 8
_MOST_HALVINGS = 4  # Each takes twice as long as the last.


@dataclass(frozen=True)
class Bracket:
    highest_passed: float | None
    lowest_failed: float | None

    def __str__(self) -> str:
        passed, failed = self.highest_passed, self.lowest_failed
        if passed is None:
            return f"No rate met the target, down to {failed:.4g} requests/s."
        if failed is None:
            return f"Even the highest rate tried, {passed:.4g} requests/s, met the target."
        return f"Highest rate that met the target: {passed:.4g} requests/s ({failed:.4g} did not)."


async def search_rate(
    probe: Callable[[float], Awaitable[Summary]], start: float = 1, resolution: float = 0.1
) -> Bracket:
    """Doubles or halves the rate until the result changes, then bisects to `resolution`."""
    passed: float | None = None
    failed: float | None = None
    rate = start
    while start / 2**_MOST_HALVINGS <= rate <= start * 2**_MOST_DOUBLINGS:
        summary = await probe(rate)
        passed, failed = (rate, failed) if summary.passed else (passed, rate)
        if passed and failed:
            if failed / passed <= 1 + resolution:
                break
            rate = math.sqrt(passed * failed)
        elif summary.fails_unloaded:
            break  # A lower rate would change nothing.
        else:
            rate = rate * 2 if passed else rate / 2
    return Bracket(passed, failed)
