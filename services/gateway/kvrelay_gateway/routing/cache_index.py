"""Which workers have which prefixes, as far as the gateway knows. A wrong entry costs only time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

MAX_ENTRIES = 1 << 19  # For each role. An entry takes about 200 bytes.

# An entry is 1 if the worker has reported the prefix, plus 2 for each request that is booked there
# with it. So an odd entry is a reported one.
REPORTED, BOOKED = 1, 2

Marks = Sequence[tuple[int, int]]
"""Pairs of a prefix length in tokens and that prefix's landmark hash, longest first."""


class CacheIndex:
    def __init__(self) -> None:
        self.entries = 0
        self._holders: dict[int, tuple[Worker, ...]] = {}
        self._held: dict[Worker, dict[int, int]] = {}  # Landmark counts, oldest first.
        self._sequences: dict[Worker, int] = {}

    def update_cache(self, worker: Worker, news: pb.CacheNews) -> None:
        if news.whole:
            self.forget(worker)
        elif worker not in self._sequences:  # A full report has been requested.
            return
        elif news.sequence != self._sequences[worker] + 1:
            self.forget(worker)
            worker.send(pb.Command(report_cache=pb.Command.ReportCache()))
            return
        self._sequences[worker] = news.sequence
        self.remove(worker, news.removed, REPORTED)
        self.add(worker, news.stored, REPORTED)

    def add(self, worker: Worker, landmarks: Iterable[int], weight: int) -> None:
        held, holders = self._held.setdefault(worker, {}), self._holders
        before, counts = len(held), dict.fromkeys(landmarks, weight)
        # Most are new to the fleet, so they go in all at once, and share one tuple.
        joined: dict[int, tuple[Worker, ...]] = dict.fromkeys(counts, (worker,))
        for landmark in holders.keys() & counts:
            count = held.get(landmark, 0)
            counts[landmark] += count
            joined[landmark] = holders[landmark] + (() if count else (worker,))
        held |= counts
        holders |= joined
        self.entries += len(held) - before
        while self.entries > MAX_ENTRIES:
            fullest, its = max(self._held.items(), key=lambda item: len(item[1]))
            self._drop(fullest, list(itertools.islice(its, len(its) // 16 + 1)))

    def remove(self, worker: Worker, landmarks: Iterable[int], weight: int) -> None:
        held, gone = self._held.get(worker, {}), []
        for landmark in dict.fromkeys(landmarks):
            # What was counted may have been forgotten since.
            if (count := held.get(landmark, 0)) == weight:
                gone.append(landmark)
            elif _includes(count, weight):
                held[landmark] = count - weight
        self._drop(worker, gone)

    def forget(self, worker: Worker) -> None:
        self._drop(worker, list(self._held.get(worker, ())))
        self._held.pop(worker, None)
        self._sequences.pop(worker, None)

    def overlap(self, worker: Worker, marks: Marks) -> int:
        """The length in tokens of the longest prefix that the worker is known to have cached."""
        held = self._held.get(worker, ())
        for tokens, landmark in marks:
            if landmark in held:
                return tokens
        return 0

    def holders(self, marks: Marks, most: int) -> list[Worker]:
        """Returns up to `most` workers, starting from those with the longest cached prefix."""
        found: dict[Worker, None] = {}
        for _, landmark in marks:
            if holders := self._holders.get(landmark):
                found |= dict.fromkeys(holders[-most:])
                if len(found) >= most:
                    break
        return list(found)[:most]

    def lenders(self, landmark: int) -> Iterator[Worker]:
        """Those that have reported it, the latest first."""
        holders = reversed(self._holders.get(landmark, ()))
        return (each for each in holders if self._held[each][landmark] % BOOKED)

    def _drop(self, worker: Worker, landmarks: list[int]) -> None:
        held = self._held.get(worker, {})
        popped = list(map(self._holders.pop, landmarks))  # Quicker than one at a time.
        for landmark, holders in zip(landmarks, popped, strict=True):
            del held[landmark]
            if len(holders) > 1:
                at = holders.index(worker)
                self._holders[landmark] = holders[:at] + holders[at + 1 :]
        self.entries -= len(landmarks)


def _includes(count: int, weight: int) -> bool:
    return bool(count % BOOKED) if weight == REPORTED else count >= BOOKED
