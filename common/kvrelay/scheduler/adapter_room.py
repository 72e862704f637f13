"""Keeps the running requests' adapters within a worker's room for them.

A request that lacks room holds back only other requests with adapters, never the base model's.
"""

from collections.abc import Sequence
from typing import Generic

from kvrelay.scheduler.fair_share import State, by_tenant, in_the_way_of

MOST_LACKING = 16  # So many of those that wait for room can hold back the ones behind them.


class AdapterRoom(Generic[State]):
    """For one round of admission."""

    def __init__(self, count: int, parameters: int, running: Sequence[State]) -> None:
        self._count, self._parameters = count, parameters
        self._in_use = {each.request.adapter for each in running if each.request.adapter}
        self._held = sum(each.parameters for each in self._in_use)
        self._lacking: list[State] = []

    def has_room_for(self, state: State) -> bool:
        """Whether its adapter fits, and it may pass the earlier requests whose adapters do not.

        If its own does not fit, it is recorded as one of those.
        """
        if not (adapter := state.request.adapter):
            return True
        fits = adapter in self._in_use or (
            len(self._in_use) < self._count and self._held + adapter.parameters <= self._parameters
        )
        if not fits and len(self._lacking) < MOST_LACKING:
            self._lacking.append(state)
        return fits and state.may_overtake(self._lacking)

    def take(self, state: State) -> None:
        if adapter := state.request.adapter:
            self._held += 0 if adapter in self._in_use else adapter.parameters
            self._in_use.add(adapter)
            state.overtake(self._lacking)

    def to_preempt(self, running: Sequence[State]) -> State | None:
        """For a tenant that holds too little of the room, a request of one that holds too much."""
        if not self._lacking:
            return None
        pairs = {(s.request.tenant, s.request.adapter): s for s in running if s.request.adapter}
        holders, queues = list(pairs.values()), by_tenant(self._lacking).values()
        victims = (in_the_way_of(own[0], holders, self._share_of, 1) for own in queues)
        return next(filter(None, victims), None)

    def _share_of(self, state: State) -> float:
        assert state.request.adapter
        return max(1 / self._count, state.request.adapter.parameters / self._parameters)
