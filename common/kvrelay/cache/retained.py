"""The cached blocks that callers have asked to keep for a while, such as until a tool has run."""

from collections import OrderedDict
from collections.abc import Iterable


class Retained:
    """A block stays retained while others use it. Time is counted in the pool's ticks."""

    def __init__(self, most_idle: int) -> None:
        self.until: dict[int, int] = {}
        self.idle = OrderedDict[int, None]()
        """Those that have no holder, least recently used first. The pool keeps it up to date."""
        self._most_idle = most_idle
        self._now = 0
        self._expiring: dict[int, dict[int, None]] = {}

    def left(self, block: int) -> int:
        return self.until.get(block, self._now) - self._now

    def add(self, blocks: Iterable[int], periods: int) -> None:
        """The blocks must be held. None loses time that it had."""
        end = self._now + periods
        for block in blocks:
            if self.left(block) < periods:
                self.discard(block)
                self.until[block] = end
                self._expiring.setdefault(end, {})[block] = None

    def discard(self, block: int) -> None:
        if (end := self.until.pop(block, None)) is not None:
            del self._expiring[end][block]
            if not self._expiring[end]:
                del self._expiring[end]

    def drop_excess(self) -> list[int]:
        """Returns the idle blocks that were beyond the limit, oldest first."""
        dropped = [
            self.idle.popitem(last=False)[0] for _ in range(len(self.idle) - self._most_idle)
        ]
        for block in dropped:
            self.discard(block)
        return dropped

    def drop_all(self) -> list[int]:
        """Returns the idle blocks, oldest first."""
        dropped = list(self.idle)
        for each in (self.until, self.idle, self._expiring):
            each.clear()
        return dropped

    def drop_expired(self) -> list[int]:
        """Counts a tick. Returns the idle blocks whose time is up, each sequence's last first."""
        self._now += 1
        expired = self._expiring.pop(self._now, {})
        dropped = [block for block in reversed(expired) if block in self.idle]
        for block in expired:
            del self.until[block]
            self.idle.pop(block, None)
        return dropped
