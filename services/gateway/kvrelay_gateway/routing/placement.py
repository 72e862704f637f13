"""Picks the best of the workers that can serve a request, by cache, load and speed. No I/O."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest

from kvrelay.worker.names import ROLES, SWITCHING_ROLES
from kvrelay_gateway.routing.cache_index import BOOKED, CacheIndex
from kvrelay_gateway.routing.group import SHORTLIST, Eligible, WorkerGroup
from kvrelay_gateway.routing.lenders import Lenders
from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

SAME_SPEED = 1.5  # Speeds within this ratio count as equal, or noise would send all to one worker.
# The same for workers on like hardware. Where they share a host, one that seems slower gets work
# only while the others are busy, so it stays slower. Only a sick one is slower than this.
SAME_SPEED_IF_ALIKE = 3
# A decode worker with the whole prompt is preferred until it has 1.5 times another's load, plus 2.
OVERLAP_DISCOUNT, BASE_LOAD = 1 / 3, 4
# An idle decode worker up to this many times slower than the fastest still gets requests, so that
# its speed is measured again.
FAR_SLOWER = 3
# Unless another is known to have more of a prompt, the worker that its prompt_cache_key picks is
# taken to have this share of the rest: other gateways' requests may be on their way there.
KEY_SHARE = 1 / 2
# Paging in an adapter counts as so many prompt tokens on prefill, and so many requests on decode.
ADAPTER_TOKENS, ADAPTER_LOAD = 256, 2
# Pulling a token counts as at least this share of computing it, since it leaves a second copy.
LEAST_PULL_SHARE = 1 / 8
# A worker that is not among the gateway's home workers must save so many prompt tokens. On decode
# it counts as so many times as loaded.
AWAY_TOKENS, AWAY_LOAD = 2048, 1.25


Reach = Callable[[Worker], int]
"""How many tokens of a prompt that worker could pull from some worker's cache."""


@dataclass
class Booking:
    """A prompt assigned to a worker, counted here because the worker's status lags behind."""

    worker: Worker
    info: pb.WorkerInfo
    tokens: int
    landmarks: list[int]
    started: bool = False
    """It no longer waits for a turn, or for room on decode."""


class Placement:
    def __init__(self, *, round_robin: bool) -> None:
        self._round_robin = round_robin
        self._indexes = {role: CacheIndex() for role in ROLES}
        self._cursors = {role: itertools.count() for role in self._indexes}
        self._turns = itertools.count(1)

    def lenders_among(self, workers: Iterable[Worker]) -> Lenders:
        return Lenders(workers, [self._indexes[role] for role in SWITCHING_ROLES])

    @property
    def index_entries(self) -> int:
        return sum(index.entries for index in self._indexes.values())

    def update_cache(self, worker: Worker, news: pb.CacheNews) -> None:
        self._indexes[worker.info.role].update_cache(worker, news)

    def forget(self, worker: Worker) -> None:
        for index in self._indexes.values():
            index.forget(worker)

    def prefill(
        self, group: WorkerGroup, eligible: Eligible, request: RoutingRequest, reach: Reach
    ) -> Worker | None:
        """Returns the prefill worker with the lowest expected TTFT."""
        overlaps = self._shortlist(group, eligible, request, None)
        slownesses = _slownesses({w: w.status.prompt_tokens_per_second for w in overlaps})

        def cost(worker: Worker) -> tuple[float, int]:
            foreign, queued = worker.status.foreign_attempts, worker.queued_tokens
            own = _work(worker, request, overlaps[worker], reach)
            # Shorter prompts run first, so each other prompt delays this by at most its length.
            passes = request.priority <= 0 and not worker.status.waiting
            ahead = min(queued, own * (worker.bookings + foreign)) if passes else queued
            paging = ADAPTER_TOKENS * self._lacks_adapter(worker, request)
            away = 0 if worker in group.home else AWAY_TOKENS + own
            return slownesses[worker] * (own + ahead + paging + away), queued

        return self._best(overlaps, cost, request.blamed)

    def decode(
        self, group: WorkerGroup, eligible: Eligible, request: RoutingRequest, origin: str | None
    ) -> Worker | None:
        """Prefers a decode worker with free KV, then compares load, speed and cached prefix.

        `origin` is the prefill worker's numerics id, if the request is split.
        """
        overlaps = self._shortlist(group, eligible, request, origin)
        slownesses = _slownesses({w: w.status.answer_tokens_per_second for w in overlaps})

        def cost(worker: Worker) -> tuple[bool, float]:
            is_away = worker not in group.home
            overlap = 0 if is_away and overlaps[worker] < AWAY_TOKENS else overlaps[worker]
            discount = OVERLAP_DISCOUNT * overlap / request.length
            slowness = slownesses[worker]
            burden = BASE_LOAD * max(slowness / FAR_SLOWER, 1) + slowness * worker.load
            burden += ADAPTER_LOAD * self._lacks_adapter(worker, request)
            return worker.status.waiting > 0, burden * (1 - discount) * AWAY_LOAD**is_away

        return self._best(overlaps, cost, request.blamed)

    def encode(self, workers: Sequence[Worker], digest: bytes) -> Worker | None:
        """The least loaded, and of those the one that is likeliest to have the medium cached."""
        least = min((worker.load for worker in workers), default=0)
        return _favourite((worker for worker in workers if worker.load == least), digest)

    def may_hold(
        self, group: WorkerGroup, request: RoutingRequest, origin: str, tokens: int
    ) -> bool:
        """Whether the index allows that some worker has cached `tokens` tokens of the prompt."""
        for kind in group.cache_kinds:
            deepest = [mark for mark in request.marks(kind, origin) if mark[0] <= tokens][:1]
            if not deepest or self._indexes[group.role].holders(deepest, 1):
                return True
        return False

    def book(
        self, worker: Worker, group: WorkerGroup, request: RoutingRequest, reach: Reach
    ) -> Booking:
        """Indexes the prompt's prefixes at once, so requests that share one go to one worker."""
        index = self._indexes[group.role]
        marks = request.marks(worker.info, None) if self._compares(group) else ()
        tokens = (
            _work(worker, request, index.overlap(worker, marks), reach) if marks else request.length
        )
        booked = [landmark for _, landmark in (*marks, *request.adapter_marks)]
        booking = Booking(worker, worker.info, tokens, booked)
        index.add(worker, booking.landmarks, BOOKED)
        worker.bookings += 1
        worker.booked_tokens += tokens
        worker.newly_booked_tokens += tokens
        return booking

    def mark_started(self, booking: Booking) -> None:
        booking.started = True
        booking.worker.started_tokens += booking.tokens

    def release(self, booking: Booking) -> None:
        worker = booking.worker
        worker.bookings -= 1
        worker.booked_tokens -= booking.tokens
        worker.started_tokens -= booking.tokens * booking.started
        if worker.info is booking.info:  # Otherwise its index was reset since the booking.
            self._indexes[worker.info.role].remove(worker, booking.landmarks, BOOKED)

    def _lacks_adapter(self, worker: Worker, request: RoutingRequest) -> bool:
        marks = request.adapter_marks
        return bool(marks) and not self._indexes[worker.info.role].overlap(worker, marks)

    def _compares(self, group: WorkerGroup) -> bool:
        return len(group.workers) > 1 and not self._round_robin

    def _shortlist(
        self, group: WorkerGroup, eligible: Eligible, request: RoutingRequest, origin: str | None
    ) -> dict[Worker, int]:
        """Maps candidates to their cached prefix lengths. A large fleet is sampled in rotation."""
        workers, index = group.workers, self._indexes[group.role]
        if self._round_robin:
            listed = list(filter(eligible, workers))
        else:
            listed = group.sample(eligible, next(self._cursors[group.role]))
        for kind in group.cache_kinds if len(workers) > 2 * SHORTLIST else ():
            holders = index.holders(
                [*request.marks(kind, origin), *request.adapter_marks], SHORTLIST
            )
            listed += (each for each in holders if each in group.members and eligible(each))
        if not self._compares(group):
            return dict.fromkeys(listed, 0)
        favourite = _favourite(filter(eligible, workers), request.key) if request.key else None
        listed += [favourite] if favourite else []
        overlaps = {each: index.overlap(each, request.marks(each.info, origin)) for each in listed}
        if favourite and overlaps[favourite] == max(overlaps.values()):
            overlaps[favourite] += int(KEY_SHARE * (request.length - overlaps[favourite]))
        return overlaps

    def _best(
        self,
        workers: dict[Worker, int],
        cost: Callable[[Worker], tuple[float, float]],
        blamed: Sequence[Worker],
    ) -> Worker | None:
        """Orders by this request's failures there, then by cost, then by least recent use."""
        compares = len(workers) > 1 and not self._round_robin
        best = min(
            workers,
            key=lambda w: (blamed.count(w), cost(w) if compares else (), w.last_turn),
            default=None,
        )
        if best:
            best.last_turn = next(self._turns)
        return best


def by_preference(workers: Iterable[Worker], key: bytes) -> list[Worker]:
    """Rendezvous hashing: every gateway has one order, and a worker's loss moves only its keys."""
    return sorted(workers, key=lambda w: -xxh3_64_intdigest(key + w.info.id.encode()))


def _favourite(workers: Iterable[Worker], key: bytes) -> Worker | None:
    return next(iter(by_preference(workers, key)), None)


def _work(worker: Worker, request: RoutingRequest, overlap: int, reach: Reach) -> int:
    """The tokens that the worker would compute, with those that it would pull at a discount."""
    share = min(max(worker.status.pull_time_ratio, LEAST_PULL_SHARE), 1)
    return request.length - overlap - int((1 - share) * max(reach(worker) - overlap, 0))


def _slownesses(speeds: dict[Worker, float]) -> dict[Worker, float]:
    """How many times slower than the fastest each is, or 1 unless it is clearly slower."""
    slownesses = dict.fromkeys(speeds, 1.0)
    if len(speeds) > 1:
        fastest = max(speeds, key=speeds.__getitem__)
        best, kind = speeds[fastest], fastest.info
        for worker, speed in speeds.items():
            if 0 < speed * SAME_SPEED < best:
                is_noise = (
                    _should_be_as_fast(worker.info, kind) and best <= speed * SAME_SPEED_IF_ALIKE
                )
                slownesses[worker] = 1 if is_noise else best / speed
    return slownesses


def _should_be_as_fast(one: pb.WorkerInfo, other: pb.WorkerInfo) -> bool:
    same = one.hardware == other.hardware and one.numerics_id == other.numerics_id
    return same and bool(one.hardware)
