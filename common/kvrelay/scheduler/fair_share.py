"""Divides a worker among tenants by their weights. One tenant's requests keep their queue order.

A tenant's standing is the tokens computed for it, divided by its weight, and the lowest goes first.
No standing is below the floor, which follows the tenants that are waiting. So an idle tenant saves
up no credit, and one that used an idle worker owes nothing for it.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.state import RequestState

State = TypeVar("State", bound=RequestState)


class FairShare:
    def __init__(self) -> None:
        self._floor = 0.0
        self._standings: dict[str, float] = {}  # Only those that are above the floor.

    def standing(self, tenant: str) -> float:
        return self._standings.get(tenant, self._floor)

    def charge(self, request: EngineRequest, tokens: int) -> None:
        self._standings[request.tenant] = self.standing(request.tenant) + tokens / request.weight

    def charge_a_token_each(self, requests: Iterable[EngineRequest]) -> None:
        """For a decode step, which has too many streams to call `charge` for each."""
        standings, floor = self._standings, self._floor
        for each in requests:
            standings[each.tenant] = standings.get(each.tenant, floor) + 1 / each.weight

    def raise_floor(self, waiting: Iterable[str]) -> None:
        """Call it before a request joins, with the tenants that have work waiting."""
        highest = max(self._standings.values(), default=self._floor)
        floor = self._floor = min(map(self.standing, waiting), default=highest)
        self._standings = {name: each for name, each in self._standings.items() if each > floor}

    def admission_order(
        self, waiting: Sequence[State], running: Sequence[State]
    ) -> Iterator[State]:
        """Yields waiting requests, the least-served tenant's first.

        Running and already yielded ones count as served, or one tenant would take every free seat.
        """
        queues = {tenant: deque(own) for tenant, own in by_tenant(waiting).items()}
        standings = {tenant: self.standing(tenant) for tenant in queues}
        for state in running if len(queues) > 1 else ():
            if state.request.tenant in standings:
                standings[state.request.tenant] += state.tokens_left / state.request.weight
        heap = [(standings[name], own[0].request.arrival, name) for name, own in queues.items()]
        heapq.heapify(heap)
        while heap:
            standing, _, tenant = heapq.heappop(heap)
            yield (state := queues[tenant].popleft())
            if own := queues[tenant]:
                standing += state.tokens_left / state.request.weight
                heapq.heappush(heap, (standing, own[0].request.arrival, tenant))


def by_tenant(states: Iterable[State]) -> dict[str, list[State]]:
    groups: dict[str, list[State]] = {}
    for state in states:
        groups.setdefault(state.request.tenant, []).append(state)
    return groups


def first_to_give_way(running: Sequence[State]) -> State:
    """When the pool runs short: the last request of the tenant that holds most for its weight.

    A tenant's only request is spared while any tenant has several. If each has one, the newest
    is preempted. So every request is in time the oldest, and finishes.
    """
    groups = by_tenant(running).values()
    if several := [own for own in groups if own[1:]]:
        return max(several, key=lambda own: sum(s.size / s.request.weight for s in own))[-1]
    return max(reversed(running), key=lambda state: state.request.arrival)


def in_the_way_of(
    blocked: State, running: Sequence[State], held: Callable[[State], float], total: int
) -> State | None:
    """The request to preempt so that one which lacks room can be admitted, if that is fair.

    It is if its tenant holds less than half of its share of the `total`, and another more than its
    own. The gap between the two keeps busy tenants from preempting each other by turns.
    """
    groups, ours = by_tenant(running), blocked.request
    weights = {tenant: own[0].request.weight for tenant, own in groups.items()}
    weights[ours.tenant] = ours.weight
    fair = total / sum(weights.values())
    holdings = {name: sum(map(held, own)) / weights[name] for name, own in groups.items()}
    above = [name for name, own in groups.items() if holdings[name] > fair and own[1:]]
    if above and 2 * holdings.get(ours.tenant, 0) < fair:
        return groups[max(above, key=holdings.__getitem__)][-1]
    return None
