"""Where a recurrent state is worth keeping, so that a later request can go on from it.

KV can be reused from any block, but state only from a position at which it was saved. A snapshot
may be as large as the KV of thousands of tokens, so they are taken where prompts are likely to
part: shortly before a prompt's end, where two prompts did part, at an answer's end, and at
intervals.
"""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from kvrelay.cache.specs import Capacity

MOST_GAP = 64  # From a prompt's last snapshot through its answer, they are at most so far apart.
# A chat's next turn often differs in the last few tokens of this turn's prompt.
LEAST_BEFORE_END, MOST_BEFORE_END = 16, 32
# A prompt also has one at its last multiple of this, for a request with another last message.
LAST_MESSAGE = 512
KV_PER_SNAPSHOT = 8  # Those at intervals take at most an eighth of the bytes that KV does.
MOST_SEEN = 1 << 17  # Keys, of about 150 bytes each.


class SnapshotPositions:
    """All of them are at the ends of blocks, as prefix hits are."""

    def __init__(self, capacity: Capacity) -> None:
        size = self._size = capacity.block_size
        self.stride = max(MOST_GAP // size, 1) * size
        self._before_end = min(max(self.stride - size, LEAST_BEFORE_END), MOST_BEFORE_END)
        blocks = KV_PER_SNAPSHOT * capacity.state_blocks // max(len(capacity.groups), 1)
        self.interval = size << (max(blocks, self.stride // size) - 1).bit_length()

    def of_prompt(self, length: int) -> list[int]:
        before_message = (length - 1) // LAST_MESSAGE * LAST_MESSAGE
        return [before_message // self._size * self._size, self.near_end(length)]

    def near_end(self, length: int) -> int:
        """A prompt's last one. From here an answer has one every `stride`, and keeps two."""
        if length < self.stride:  # To compute it again costs less than to evict others for it.
            return 0
        return (length - self._before_end) // self._size * self._size


class SeenPrefixes:
    """The keys of recent prompts. They show where prompts part, even with no KV to show it."""

    def __init__(self) -> None:
        self._keys = OrderedDict[bytes, None]()

    def add(self, keys: Sequence[bytes]) -> int:
        """Returns how many of a prompt's keys, from the first, were here already."""
        known = bisect.bisect(keys, False, key=lambda key: key not in self._keys)
        for key in reversed(keys):  # So a key is never dropped before one that follows it.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > MOST_SEEN:
            self._keys.popitem(last=False)
        return known
