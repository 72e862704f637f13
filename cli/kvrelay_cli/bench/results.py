"""What happened to each request, and whether that was good enough. Times are perf_counter's."""

import math
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")
# For fields that version 1 of the report gained later. A report without them is saved unchanged.
OmittedIfNone = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


@dataclass(slots=True)
class Result:
    due: float
    asked_tokens: int
    sent: float | None = None
    events: list[float] = field(default_factory=list)
    """When each event with tokens in it was read. An event may hold several."""
    ended: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """Both counts are the server's, and None if it gave none."""
    error: str | None = None
    cancelled: bool = False
    cached_tokens: OmittedIfNone[int] = None
    turn: OmittedIfNone[int] = None
    """Its place in a conversation, from 0."""

    @property
    def completed(self) -> bool:
        return self.ended is not None and self.error is None and not self.cancelled

    @property
    def first_token(self) -> float | None:
        return self.events[0] if self.events else None

    @property
    def mean_gap(self) -> float | None:
        if len(self.events) < 2 or (self.output_tokens or 0) < 2:
            return None
        return (self.events[-1] - self.events[0]) / ((self.output_tokens or 0) - 1)


@dataclass
class Run:
    """A load fills this in as it goes, so it can be watched, and read after a cancel."""

    results: list[Result] = field(default_factory=list)
    planned: int = 0
    started: float = 0
    ended: float = 0
    offered_seconds: float = 0
    """The number of requests in an open loop, times their mean interval."""
    cpu_seconds: float = 0
    loop_lags: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Target:
    max_ttft_ms: float | None = None
    max_mean_gap_ms: float | None = None
    attainment: float = 0.9

    def misses_allowed(self, requests: int) -> int:
        return requests - math.ceil(round(self.attainment * requests, 6))

    def met_by(self, result: Result, now: float) -> bool | None:
        """None if it is not yet known, or if the server gave no token count for the mean gap."""
        if result.error is not None:
            return False
        now = now if result.ended is None else result.ended
        first = result.events[0] if result.events else now
        if self.max_ttft_ms and 1000 * (first - result.due) > self.max_ttft_ms:
            return False
        if not self.max_mean_gap_ms:
            return result.completed or None
        if not result.completed:
            # Too late, even if all the remaining tokens came now.
            last = now if len(result.events) < result.asked_tokens else result.events[-1]
            allowed_ms = self.max_mean_gap_ms * (result.asked_tokens - 1)
            return False if 1000 * (last - first) > allowed_ms else None
        if result.output_tokens is None:
            return None
        return 1000 * (result.mean_gap or 0) <= self.max_mean_gap_ms
