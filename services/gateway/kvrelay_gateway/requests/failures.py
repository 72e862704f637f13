"""Counts a request's failures, and decides when it is given up."""

from dataclasses import dataclass, field

from kvrelay_gateway.routing.worker import Worker

# "In a row" means with no token delivered in between. Preemptions and drains do not count.
MAX_FAILURES_IN_A_ROW = 6
MAX_LOSSES_IN_A_ROW = 3
MAX_LOSSES = 12
FAILURES_BEFORE_LOCAL_PREFILL = 3  # Not counting losses.


@dataclass
class Failures:
    """A loss is a failure in which a worker went down, perhaps because of this request."""

    in_a_row: int = 0
    losses_in_a_row: int = 0
    losses: int = 0
    blamed: list[Worker] = field(default_factory=list)
    """The workers involved in the failures in a row."""

    @property
    def suggest_local_prefill(self) -> bool:
        return self.in_a_row - self.losses_in_a_row >= FAILURES_BEFORE_LOCAL_PREFILL

    @property
    def is_last_chance(self) -> bool:
        return self.losses_in_a_row == MAX_LOSSES_IN_A_ROW - 1

    def add(self, *, loss: bool) -> str:
        """Returns why the request must end, or nothing if it may resume."""
        self.in_a_row += 1
        self.losses_in_a_row += loss
        self.losses += loss
        if self.losses_in_a_row >= MAX_LOSSES_IN_A_ROW or self.losses >= MAX_LOSSES:
            return f"{self.losses} workers went down while serving this request"
        if self.in_a_row >= MAX_FAILURES_IN_A_ROW:
            return f"the request failed {self.in_a_row} times in a row"
        return ""

    def end_row(self) -> None:
        """A token has been delivered."""
        self.in_a_row = self.losses_in_a_row = 0
        self.blamed.clear()
