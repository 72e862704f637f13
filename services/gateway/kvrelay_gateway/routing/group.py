"""The workers of one role and model, and a gateway's own share of them. No I/O."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

SHORTLIST = 8  # In a large fleet, only about so many workers of each sort are compared.
AWAY_SAMPLE = 2
GATEWAYS_A_WORKER = 2  # Shares overlap, so that a busy gateway can lean on its neighbour's.

Eligible = Callable[[Worker], bool]


class Seat(NamedTuple):
    """A gateway's place among all that take requests."""

    rank: int = 0
    gateways: int = 1


class WorkerGroup:
    """A gateway prefers its `home` workers. So a worker's streams come from few gateways, a step's
    tokens travel in few messages, and a gateway knows of most that its workers have been sent.
    """

    def __init__(self, role: pb.Role.ValueType, workers: list[Worker], seat: Seat) -> None:
        self.role = role
        self.workers = workers
        self.members = set(workers)
        self._seat = seat

    @cached_property
    def cache_kinds(self) -> list[pb.WorkerInfo]:
        return list({worker.info.cache_space: worker.info for worker in self.workers}.values())

    @cached_property
    def home(self) -> dict[Worker, None]:
        """A stretch of a ring that every gateway puts in the same order."""
        count, (rank, gateways) = len(self.workers), self._seat
        size = max(math.ceil(GATEWAYS_A_WORKER * count / gateways), SHORTLIST)
        if size >= count:
            return dict.fromkeys(self.workers)
        ring = sorted(self.workers, key=lambda each: xxh3_64_intdigest(each.info.id.encode()))
        return dict.fromkeys((ring + ring)[rank * count // gateways :][:size])

    def sample(self, eligible: Eligible, turn: int) -> list[Worker]:
        """All, if they are few. Otherwise some home workers and a few others, in rotation."""
        if len(self.workers) <= 2 * SHORTLIST:
            return list(filter(eligible, self.workers))
        home = list(self.home)
        count = len(home) if len(home) <= 2 * SHORTLIST else SHORTLIST
        listed = _rotated(home, eligible, turn * count, count)
        if len(home) < len(self.workers):
            # Each gateway starts elsewhere, or all would rush to the same idle worker at once.
            start = self._seat.rank * len(self.workers) // self._seat.gateways
            listed += _rotated(self.workers, eligible, start + turn * AWAY_SAMPLE, AWAY_SAMPLE)
        return listed


def _rotated(workers: list[Worker], eligible: Eligible, start: int, count: int) -> list[Worker]:
    first = start % len(workers)
    return list(itertools.islice(filter(eligible, workers[first:] + workers[:first]), count))
