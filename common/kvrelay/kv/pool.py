"""Block ids and their reference counts."""

from collections.abc import Iterable, Sequence


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def room_per_choice(prompt: int, choices: int, blocks: int, block_size: int) -> int:
    """How many tokens each choice can add to a prompt, alone in a pool of this size.

    Choices that outgrow the pool take turns, and each that waits keeps one block of its own.
    """
    return (blocks - choices + 1) * block_size - prompt


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._free = list(reversed(range(total)))  # A stack, so that warm blocks are reused first.

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def held(self) -> int:
        return self.total - self.free

    def allocate(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} blocks wanted, {self.free} free")
        blocks = [self._take() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def share(self, blocks: Iterable[int]) -> list[int]:
        """Adds a holder to each block. That holder must release them too."""
        shared = list(blocks)
        for block in shared:
            if not self._holders[block]:
                self._revive(block)
            self._holders[block] += 1
        return shared

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, so that a sequence's beginning is what a cache keeps longest."""
        for block in reversed(blocks):
            if not self._holders[block]:
                raise ValueError(f"block {block} is not held")
            self._holders[block] -= 1
            if not self._holders[block]:
                self._put_back(block)

    def check(self) -> None:
        """Every block is either held or free, exactly once."""
        unheld = [block for block, holders in enumerate(self._holders) if not holders]
        if sorted(self._unheld()) != unheld:
            raise RuntimeError("the free list disagrees with the reference counts")

    def _unheld(self) -> list[int]:
        return self._free

    def _take(self) -> int:
        return self._free.pop()

    def _put_back(self, block: int) -> None:
        self._free.append(block)

    def _revive(self, block: int) -> None:
        raise ValueError(f"block {block} is not held")
