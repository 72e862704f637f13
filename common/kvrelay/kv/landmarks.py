"""The landmarks among the blocks that a worker has on any tier, and what has changed."""

from collections import Counter

from kvrelay.kv.keys import landmark_of
from kvrelay.kv.prefix_pool import Watcher


class Landmarks(Watcher):
    def __init__(self) -> None:
        self.copies = Counter[int]()
        self.changed: set[int] = set()
        """Those that have come or gone since this was last cleared."""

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
