"""Which of the workers that may serve a request should. No I/O."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kvrelay_gateway.cache_index import CacheIndex
from kvrelay_gateway.demand import Demand
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

SHORTLIST = 8  # So many with the longest overlaps, and so many others, are compared.
SAME_SPEED = 1.5  # Closer measurements are noise, by which one idle worker would get everything.
# A decode worker with the whole prompt is preferred until it has 1.5 times another's load, plus 2.
OVERLAP_DISCOUNT, BASE_LOAD = 1 / 3, 4
FAR_SLOWER = 3  # Short of this an idle decode worker takes its turn, which measures it again.

Eligible = Callable[[Worker], bool]


class Group:
    """The ready workers of one role and model."""

    def __init__(self, role: pb.Role.ValueType, workers: list[Worker]) -> None:
        self.role = role
        self.workers = workers
        self.members = set(workers)

    @cached_property
    def cache_kinds(self) -> list[pb.WorkerInfo]:
        return list({worker.info.cache_space: worker.info for worker in self.workers}.values())


@dataclass
class Booking:
    """A prompt that a worker is about to compute, which no report of its own can show yet."""

    worker: Worker
    info: pb.WorkerInfo
    tokens: int
    landmarks: list[int]
    started: bool = False
    """It no longer waits for a turn, or for room on decode."""


class Placement:
    def __init__(self, *, round_robin: bool) -> None:
        self._round_robin = round_robin
        self._indexes = {role: CacheIndex() for role in (pb.ROLE_PREFILL, pb.ROLE_DECODE)}
        self._cursors = {role: itertools.count(0, SHORTLIST) for role in self._indexes}
        self._turns = itertools.count(1)

    @property
    def index_entries(self) -> int:
        return sum(index.entries for index in self._indexes.values())

    def hear(self, worker: Worker, news: pb.CacheNews) -> None:
        self._indexes[worker.info.role].hear(worker, news)

    def forget(self, worker: Worker) -> None:
        for index in self._indexes.values():
            index.forget(worker)

    def prefill(
        self, group: Group, eligible: Eligible, demand: Demand, blamed: Sequence[Worker]
    ) -> Worker | None:
        """The one with the lowest expected TTFT."""
        overlaps = self._shortlist(group, eligible, demand, None)
        fastest = max((w.status.prompt_tokens_per_second for w in overlaps), default=0)

        def cost(worker: Worker) -> tuple[float, int]:
            slowness = _slowness(worker.status.prompt_tokens_per_second, fastest)
            foreign = worker.status.foreign_attempts
            queued = max(worker.booked_tokens, worker.status.queued_tokens if foreign else 0)
            own = demand.length - overlaps[worker]
            # Once admitted, short prompts go first: none costs this one more than its own size.
            passes = demand.priority <= 0 and not worker.status.waiting
            ahead = min(queued, own * (worker.bookings + foreign)) if passes else queued
            return slowness * (own + ahead), queued

        return self._best(overlaps, cost, blamed)

    def decode(
        self,
        group: Group,
        eligible: Eligible,
        demand: Demand,
        blamed: Sequence[Worker],
        origin: str | None,
    ) -> Worker | None:
        """One with room, since a reservation comes first; then by load, speed and overlap."""
        overlaps = self._shortlist(group, eligible, demand, origin)
        fastest = max((w.status.answer_tokens_per_second for w in overlaps), default=0)

        def cost(worker: Worker) -> tuple[bool, float]:
            discount = OVERLAP_DISCOUNT * overlaps[worker] / demand.length
            slowness = _slowness(worker.status.answer_tokens_per_second, fastest)
            burden = BASE_LOAD * max(slowness / FAR_SLOWER, 1) + slowness * worker.load
            return worker.status.waiting > 0, burden * (1 - discount)

        return self._best(overlaps, cost, blamed)

    def may_hold(self, group: Group, demand: Demand, origin: str, tokens: int) -> bool:
        """Whether the landmarks leave it possible that some worker has so much of the prompt."""
        for kind in group.cache_kinds:
            deepest = [mark for mark in demand.marks(kind, origin) if mark[0] <= tokens][:1]
            if not deepest or self._indexes[group.role].holders(deepest, 1):
                return True
        return False

    def book(self, worker: Worker, group: Group, demand: Demand) -> Booking:
        """Its landmarks count as held, so that requests with one prefix meet on one worker."""
        index = self._indexes[group.role]
        marks = demand.marks(worker.info, None) if self._compares(group) else ()
        tokens = demand.length - index.overlap(worker, marks)
        booking = Booking(worker, worker.info, tokens, [landmark for _, landmark in marks])
        index.add(worker, booking.landmarks)
        worker.bookings += 1
        worker.booked_tokens += tokens
        return booking

    def mark_started(self, booking: Booking) -> None:
        booking.started = True
        booking.worker.started_tokens += booking.tokens

    def release(self, booking: Booking) -> None:
        worker = booking.worker
        worker.bookings -= 1
        worker.booked_tokens -= booking.tokens
        worker.started_tokens -= booking.tokens * booking.started
        if worker.info is booking.info:  # Or the index has started afresh.
            self._indexes[worker.info.role].remove(worker, booking.landmarks)

    def _compares(self, group: Group) -> bool:
        return len(group.workers) > 1 and not self._round_robin

    def _shortlist(
        self, group: Group, eligible: Eligible, demand: Demand, origin: str | None
    ) -> dict[Worker, int]:
        """Each with its overlap. In a large fleet, the others are taken in rotation."""
        workers, index = group.workers, self._indexes[group.role]
        if len(workers) <= 2 * SHORTLIST or self._round_robin:
            listed = list(filter(eligible, workers))
        else:
            first = next(self._cursors[group.role]) % len(workers)
            listed = list(
                itertools.islice(filter(eligible, workers[first:] + workers[:first]), SHORTLIST)
            )
            for kind in group.cache_kinds:
                holders = index.holders(demand.marks(kind, origin), SHORTLIST)
                listed += (each for each in holders if each in group.members and eligible(each))
        if not self._compares(group):
            return dict.fromkeys(listed, 0)
        return {each: index.overlap(each, demand.marks(each.info, origin)) for each in listed}

    def _best(
        self,
        workers: dict[Worker, int],
        cost: Callable[[Worker], tuple[float, float]],
        blamed: Sequence[Worker],
    ) -> Worker | None:
        """Of those that this request has failed on least. Equals take turns."""
        best = min(
            workers,
            key=lambda w: (blamed.count(w), () if self._round_robin else cost(w), w.last_turn),
            default=None,
        )
        if best:
            best.last_turn = next(self._turns)
        return best


def _slowness(speed: float, fastest: float) -> float:
    return fastest / speed if 0 < speed * SAME_SPEED < fastest else 1
