"""Finds the worker from which a prompt's longest cached prefix could be pulled. No I/O."""

import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kvrelay_gateway.routing.cache_index import CacheIndex
from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

COMPARED = 4  # Of the many workers that may have a prefix, the least loaded of so many lends it.


class Offer(NamedTuple):
    worker: Worker
    tokens: int
    """The worker may have up to an eighth more, since only landmarks are known."""


class Lenders:
    """Make it again whenever a worker comes, goes or changes state."""

    def __init__(self, workers: Iterable[Worker], indexes: Collection[CacheIndex]) -> None:
        self._indexes = indexes
        able = (each for each in workers if each.ready or each.finishing)
        self._able = {w: None for w in able if w.info.protocol.version >= 2 and w.info.cache_space}
        self._kinds = list({each.info.cache_space: each.info for each in self._able}.values())

    def best(
        self, request: RoutingRequest, like: pb.WorkerInfo, but: Worker | None = None
    ) -> Offer | None:
        """Only KV that has the very bits which a worker `like` this would compute is offered."""
        kinds = (kind for kind in self._kinds if is_alike(kind, like))
        offers = filter(None, (self._longest(request, kind, but) for kind in kinds))
        return max(offers, key=lambda each: each.tokens, default=None)

    def _longest(
        self, request: RoutingRequest, kind: pb.WorkerInfo, but: Worker | None
    ) -> Offer | None:
        for tokens, landmark in request.lendable(kind):
            holders = (each for index in self._indexes for each in index.lenders(landmark))
            able = (each for each in holders if each in self._able and each is not but)
            if some := list(itertools.islice(able, COMPARED)):
                return Offer(min(some, key=lambda each: each.load), tokens)
        return None


def is_alike(lender: pb.WorkerInfo, borrower: pb.WorkerInfo) -> bool:
    return (
        lender.numerics_id == borrower.numerics_id
        and lender.fingerprint == borrower.fingerprint
        and lender.cache_groups == borrower.cache_groups
        and borrower.protocol.version >= 2
    )
