"""Counts the landmarks (short hashes of some prefixes) in a worker's tiers, to route by them."""

from collections import Counter

from kvrelay.cache.keys import landmark_of
from kvrelay.cache.pool import Watcher


class Landmarks(Watcher):
    def __init__(self) -> None:
        self.copies = Counter[int]()
        self.changed: set[int] = set()
        """The landmarks that were added or removed since this set was last cleared."""

    def add(self, key: bytes) -> None:
        if (landmark := landmark_of(key)) is not None:
            self.copies[landmark] += 1
            if self.copies[landmark] == 1:
                self.changed ^= {landmark}

    def remove(self, key: bytes) -> None:
        if (landmark := landmark_of(key)) is not None:
            self.copies[landmark] -= 1
            if not self.copies[landmark]:
                del self.copies[landmark]
                self.changed ^= {landmark}

    def on_cached(self, key: bytes, block: int) -> None:
        self.add(key)

    on_evicted = remove
