"""Names for blocks of KV, which are equal only where the blocks' bits would be.

A key is the block's depth and a SHA-256 of a root and of every token up to the block's end.
Keys name files on disk, so a change here needs a new version of that format.
"""

import copy
import hashlib
from array import array
from collections.abc import Iterator, Sequence

KEY_BYTES = 32
_DEPTH_BYTES = 4
_TOKEN_BYTES = 4


def digest(*parts: bytes) -> bytes:
    """Each part is hashed alone first, so that no two lists of parts run together."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def root_of(space: bytes, origin: str, salt: str, short_rope: bool = False) -> bytes:
    """`space` is the holder's, and `origin` the numerics id of whoever computes the prompt.

    `short_rope` is for a request that gets LongRoPE's short factors where others get the long ones.
    """
    return digest(space, origin.encode(), salt.encode(), *[b"short"] * short_rope)


def packed(tokens: Sequence[int]) -> memoryview:
    return memoryview(array("I", tokens).tobytes())


class Chain:
    """Makes the keys of one sequence as it grows."""

    def __init__(self, root: bytes, block_size: int) -> None:
        self.depth = 0
        """How many blocks are full."""
        self._hash = hashlib.sha256(root)
        self._block_size = block_size
        self._rest = array("I")

    def fork(self) -> "Chain":
        forked = copy.copy(self)
        forked._hash, forked._rest = self._hash.copy(), self._rest[:]
        return forked

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """Returns the keys of the blocks that these tokens fill."""
        self._rest.extend(tokens)
        if not (whole := len(self._rest) - len(self._rest) % self._block_size):
            return []
        data, size, keys = packed(self._rest[:whole]), self._block_size * _TOKEN_BYTES, []
        del self._rest[:whole]
        for start in range(0, len(data), size):
            self._hash.update(data[start : start + size])
            self.depth += 1
            keys.append((self.depth.to_bytes(_DEPTH_BYTES) + self._hash.digest())[:KEY_BYTES])
        return keys


def landmark_of(key: bytes) -> int | None:
    """Gateways hear only of landmarks: the first 16 blocks, and then 8 to each doubling."""
    depth = int.from_bytes(key[:_DEPTH_BYTES])
    return None if depth % _spacing(depth) else int.from_bytes(key[_DEPTH_BYTES:][:8])


def landmarks(root: bytes, block_size: int, prompt: memoryview) -> Iterator[tuple[int, int]]:
    """Those of a packed prompt, each after the number of tokens that it stands for."""
    running, size, hashed, depth = hashlib.sha256(root), block_size * _TOKEN_BYTES, 0, 1
    while (end := depth * size) <= len(prompt):
        running.update(prompt[hashed:end])
        yield depth * block_size, int.from_bytes(running.digest()[:8])
        hashed, depth = end, depth + _spacing(depth)


def _spacing(depth: int) -> int:
    return 1 << (depth >> 4).bit_length()
