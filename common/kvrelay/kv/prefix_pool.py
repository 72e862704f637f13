"""A pool whose blocks can be found by key, and keep their KV until the room is needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.kv.pool import BlockPool, blocks_for


class Watcher:
    """Hears of full blocks that have keys."""

    def on_cached(self, key: bytes, block: int) -> None:
        pass

    def on_idle(self, key: bytes, block: int) -> None:
        """Its last holder has let go."""

    def on_evicted(self, key: bytes) -> None:
        """Comes before anything else is written to the block."""

    def on_spoiled(self, key: bytes) -> None:
        """No copy of it may be used again."""


class PrefixPool(BlockPool):
    """An idle block counts as free. The one that has been idle longest is evicted first.

    A block may be claimed under its key before it is full. Others with that prefix then share it,
    and whichever of them is stepped fills it for all.
    """

    def __init__(self, total: int, block_size: int) -> None:
        super().__init__(total)
        self.block_size = block_size
        self.watchers: list[Watcher] = []
        self._filled = [0] * total  # In tokens.
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()

    @property
    def free(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, keys: Iterable[bytes], *, claimed_too: bool) -> list[int]:
        """The blocks of the longest run of keys from the first."""
        found = []
        for key in keys:
            block = self._blocks.get(key)
            if block is None or not (claimed_too or self._is_full(block)):
                break
            found.append(block)
        return found

    def idle_among(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def known(self, blocks: Sequence[int], start: int, depth: int) -> int:
        """How far a sequence has KV, given that it has up to `start`, within `depth` blocks."""
        for index in range(start // self.block_size, depth):
            start = index * self.block_size + self._filled[blocks[index]]
            if not self._is_full(blocks[index]):
                break
        return start

    def claim(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """For new blocks. A key that is taken belongs to a block whose prefix has gone."""
        for block, key in zip(blocks, keys, strict=True):
            if (stranded := self._blocks.get(key)) is not None:
                self._forget(stranded)
            self._blocks[key], self._keys[block] = block, key

    def fill(self, blocks: Sequence[int], positions: range) -> None:
        """A sequence's KV at these positions has been written, and all before them."""
        size = self.block_size
        for index in range(positions.start // size, blocks_for(positions.stop, size)):
            if not self._is_full(block := blocks[index]):
                self._filled[block] = min(positions.stop - index * size, size)
                if self._is_full(block) and block in self._keys:
                    self._announce(block)

    def cache(self, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        """Gives full blocks their keys, where they have none and no other block has."""
        for block, key in zip(blocks, keys, strict=False):
            if key not in self._blocks and block not in self._keys:
                self._blocks[key], self._keys[block] = block, key
                self._filled[block] = self.block_size
                self._announce(block)

    def spoil(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if key := self._keys.get(block):
                self._forget(block)
                for watcher in self.watchers:
                    watcher.on_spoiled(key)

    def check(self) -> None:
        super().check()
        if {key: block for block, key in self._keys.items()} != self._blocks:
            raise RuntimeError("keys and blocks disagree")
        if {block for block in self._keys if not self._holders[block]} != self._idle.keys():
            raise RuntimeError("the idle blocks are not those with a key and no holder")

    def _is_full(self, block: int) -> bool:
        return self._filled[block] == self.block_size

    def _announce(self, block: int) -> None:
        for watcher in self.watchers:
            watcher.on_cached(self._keys[block], block)

    def _forget(self, block: int) -> None:
        del self._blocks[key := self._keys.pop(block)]
        for watcher in self.watchers if self._is_full(block) else ():
            watcher.on_evicted(key)
        if block in self._idle:
            del self._idle[block]
            super()._put_back(block)

    def _unheld(self) -> list[int]:
        return [*self._free, *self._idle]

    def _take(self) -> int:
        if not self._free:
            self._forget(next(iter(self._idle)))
        self._filled[block := super()._take()] = 0
        return block

    def _put_back(self, block: int) -> None:
        if block in self._keys and self._is_full(block):
            self._idle[block] = None
            for watcher in self.watchers:
                watcher.on_idle(self._keys[block], block)
            return
        if block in self._keys:
            self._forget(block)
        super()._put_back(block)

    def _revive(self, block: int) -> None:
        if block not in self._idle:
            super()._revive(block)
        del self._idle[block]
