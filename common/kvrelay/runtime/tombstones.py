"""Ids that are remembered for a minute, such as those of aborted requests."""

from collections import OrderedDict
from collections.abc import Iterator

from kvrelay.runtime.keepalive import TOMBSTONE_PERIODS

MAX_TOMBSTONES = 100_000  # Beyond this, the oldest are forgotten early.


class Tombstones:
    def __init__(self) -> None:
        self._now = 0
        self._expiries: OrderedDict[str, int] = OrderedDict()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._expiries

    def __iter__(self) -> Iterator[str]:
        return iter(self._expiries)

    def add(self, request_id: str) -> None:
        self._expiries.setdefault(request_id, self._now + TOMBSTONE_PERIODS)
        if len(self._expiries) > MAX_TOMBSTONES:
            self._expiries.popitem(last=False)

    def tick(self) -> None:
        self._now += 1
        while self._expiries and next(iter(self._expiries.values())) < self._now:
            self._expiries.popitem(last=False)
