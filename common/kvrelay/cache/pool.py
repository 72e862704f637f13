"""Block ids, their reference counts, and the keys by which the prefix cache finds them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Watcher:
    """Is told about blocks that have keys."""

    def on_cached(self, key: bytes, block: int) -> None:
        pass

    def on_idle(self, key: bytes, block: int) -> None:
        """The block's last holder has released it."""

    def on_evicted(self, key: bytes) -> None:
        """Called before anything else is written to the block."""

    def on_spoiled(self, key: bytes) -> None:
        """The block's KV is bad, so no copy of it may be used again."""


class BlockPool:
    """A block with a key and no holder is idle: it counts as free, but keeps its KV until the room
    is needed. Idle blocks are evicted least recently used first.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.watchers: list[Watcher] = []
        self.cached: dict[bytes, int] = {}
        """Each key's block. Only the pool changes it."""
        self._keys: dict[int, bytes] = {}
        self._holders = [0] * total
        self._empty = list(reversed(range(total)))  # A stack, so that warm blocks are reused first.
        self._idle = OrderedDict[int, None]()
        self._evict_first: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def held(self) -> int:
        return self.total - self.free

    @property
    def idle(self) -> int:
        return len(self._idle)

    def idle_among(self, blocks: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, blocks))

    def allocate(self) -> int:
        if not self._empty:
            if not self._idle:
                raise ValueError("no block is free")
            self._evict(next(iter(self._idle)))
        self._holders[block := self._empty.pop()] = 1
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        """Adds a holder to each block. That holder must release them too."""
        shared = list(blocks)
        for block in shared:
            if not self._holders[block]:
                if block not in self._idle:
                    raise ValueError(f"block {block} is not held")
                del self._idle[block]
            self._holders[block] += 1
        self._evict_first.difference_update(shared)
        return shared

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, so that a sequence's beginning stays in the cache longest."""
        for block in reversed(blocks):
            if not self._holders[block]:
                raise ValueError(f"block {block} is not held")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if (key := self._keys.get(block)) is None:
                self._empty.append(block)
            else:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block not in self._evict_first)
                for watcher in self.watchers:
                    watcher.on_idle(key, block)
            self._evict_first.discard(block)

    def evict_first(self, block: int) -> None:
        """Marks a held block as unlikely to be reused, so that once idle it is evicted first."""
        self._evict_first.add(block)

    def cache(self, block: int, key: bytes) -> None:
        """Gives a full block its key, unless a block that is in use has that key already."""
        if (twin := self.cached.get(key)) is not None and twin in self._idle:
            # The key moves to the new block, so that a sequence's blocks age together.
            self._evict(twin)
        if key not in self.cached and block not in self._keys:
            self.cached[key], self._keys[block] = block, key
            for watcher in self.watchers:
                watcher.on_cached(key, block)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        """Drops these keys from the pool and from every lower tier, since their KV may be bad."""
        for key in keys:
            if key in self.cached:
                self._evict(self.cached[key])
            for watcher in self.watchers:
                watcher.on_spoiled(key)

    def check(self) -> None:
        """Raises unless every block is exactly one of held, idle and empty."""
        unheld = [block for block, holders in enumerate(self._holders) if not holders]
        if sorted([*self._empty, *self._idle]) != unheld:
            raise RuntimeError("the free list disagrees with the reference counts")
        if {key: block for block, key in self._keys.items()} != self.cached:
            raise RuntimeError("keys and blocks disagree")
        if {block for block in self._keys if not self._holders[block]} != self._idle.keys():
            raise RuntimeError("the idle blocks are not those with a key and no holder")

    def _evict(self, block: int) -> None:
        del self.cached[key := self._keys.pop(block)]
        for watcher in self.watchers:
            watcher.on_evicted(key)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)
