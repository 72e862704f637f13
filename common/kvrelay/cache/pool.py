"""Block ids, their reference counts, and the keys by which the prefix cache finds them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.cache.retained import Retained

MOST_RETAINED = 1 / 2  # Of the pool, so that the rest stays a cache for those who ask for nothing.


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
    is needed. Idle blocks are evicted least recently used first, but those that are retained only
    after all others.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.watchers: list[Watcher] = []
        self.cached: dict[bytes, int] = {}
        """Each key's block. Only the pool changes it."""
        self._keys: dict[int, bytes] = {}
        self._holders = [0] * total
        self._empty = list(reversed(range(total)))  # A stack, so that warm blocks are reused first.
        self._idle = OrderedDict[int, None]()  # Those that are not retained.
        self._retained = Retained(most_idle=int(MOST_RETAINED * total))
        self._evict_first: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle) + len(self._retained.idle)

    @property
    def held(self) -> int:
        return self.total - self.free

    @property
    def idle(self) -> int:
        return len(self._idle) + len(self._retained.idle)

    def idle_among(self, blocks: Iterable[int]) -> int:
        return sum([not self._holders[block] and block in self._keys for block in blocks])

    def allocate(self) -> int:
        if not self._empty:
            if not self.idle:
                raise ValueError("no block is free")
            self._evict(next(iter(self._idle or self._retained.idle)))
        self._holders[block := self._empty.pop()] = 1
        return block

    def share(self, blocks: Iterable[int]) -> list[int]:
        """Adds a holder to each block. That holder must release them too."""
        shared = list(blocks)
        for block in shared:
            if not self._holders[block]:
                if block not in self._keys:
                    raise ValueError(f"block {block} is not held")
                del self._idle_list_of(block)[block]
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
                (idle := self._idle_list_of(block))[block] = None
                idle.move_to_end(block, last=block not in self._evict_first)
                for watcher in self.watchers:
                    watcher.on_idle(key, block)
            self._evict_first.discard(block)
        self._idle.update(dict.fromkeys(self._retained.drop_excess()))

    def retain(self, blocks: Iterable[int], periods: int) -> None:
        """Marks held blocks as likely to be reused within so many ticks, unless `evict_first`."""
        worthy = (block for block in blocks if block in self._keys)
        self._retained.add((block for block in worthy if block not in self._evict_first), periods)

    def end_retention(self) -> None:
        self._idle.update(dict.fromkeys(self._retained.drop_all()))

    def tick(self) -> None:
        self._idle.update(dict.fromkeys(self._retained.drop_expired()))

    def evict_first(self, block: int) -> None:
        """Marks a held block as unlikely to be reused, so that once idle it is evicted first."""
        self._evict_first.add(block)

    def cache(self, block: int, key: bytes) -> None:
        """Gives a full block its key, unless a block that is in use has that key already."""
        if (twin := self.cached.get(key)) is not None and not self._holders[twin]:
            # The key moves to the new block, so that a sequence's blocks age together.
            self._retained.add([block] * (block not in self._keys), self._retained.left(twin))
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
        idle = [*self._idle, *self._retained.idle]
        if sorted([*self._empty, *idle]) != unheld:
            raise RuntimeError("the free list disagrees with the reference counts")
        if {key: block for block, key in self._keys.items()} != self.cached:
            raise RuntimeError("keys and blocks disagree")
        if {block for block in self._keys if not self._holders[block]} != set(idle):
            raise RuntimeError("the idle blocks are not those with a key and no holder")
        if self._retained.until.keys() - self._keys.keys():
            raise RuntimeError("a block with no key is retained")

    def _idle_list_of(self, block: int) -> OrderedDict[int, None]:
        return self._retained.idle if block in self._retained.until else self._idle

    def _evict(self, block: int) -> None:
        del self.cached[key := self._keys.pop(block)]
        for watcher in self.watchers:
            watcher.on_evicted(key)
        if not self._holders[block]:
            del self._idle_list_of(block)[block]
            self._empty.append(block)
        self._retained.discard(block)
