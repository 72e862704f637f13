"""Block hashes for the prefix cache. Two blocks have the same key only if their KV is identical.

A key is the block's 1-based index, and a SHA-256 of a root and every token up to the block's end.
Before the tokens of the block in which an image or a video starts, it also covers that medium.
Keys name files on disk, so a change here needs a new version of that format.
"""

import copy
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence

KEY_BYTES = 32
_DEPTH_BYTES, _LANDMARK_END = 4, 12
_TOKEN_BYTES = 4
_NO_TOKEN = b"\xff" * _TOKEN_BYTES

MediaKeys = Iterable[tuple[int, bytes]]
"""The position at which each of a prompt's media starts, and its `medium_key`."""


def digest(*parts: bytes) -> bytes:
    """Hashes each part separately first, so that different splits of the same bytes differ."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()


def root_of(
    space: bytes, origin: str, salt: str, short_rope: bool = False, adapter: bytes = b""
) -> bytes:
    """`space` is the worker's cache space, and `origin` the numerics id of the prompt's prefill.

    `short_rope` marks a request that uses LongRoPE's short factors on a worker that has both sets.
    `adapter` is the digest of the request's, if it has one.
    """
    optional = filter(None, [b"short" * short_rope, adapter])
    return digest(space, origin.encode(), salt.encode(), *optional)


def adapter_key(adapter: bytes) -> bytes:
    """Workers report an adapter that they hold as if it were a first block with this key."""
    return (1).to_bytes(_DEPTH_BYTES) + adapter


def medium_key(file_digest: bytes, encoder: str) -> bytes:
    """Equal keys mean equal embeddings. `encoder` is the numerics id of the tower."""
    return digest(file_digest, encoder.encode())


def group_key(key: bytes, group: int) -> bytes:
    """The key of the same tokens' block in another cache group. Its landmark is the same."""
    return (int.from_bytes(key) ^ group).to_bytes(KEY_BYTES) if group else key


def snapshot_keys(keys: Sequence[bytes], depth: int, blocks: int) -> Iterator[bytes]:
    """The keys of a recurrent state's blocks, after a sequence's first `depth` blocks of tokens.

    They have the `snapshot_landmark` of the last landmark up to there, so that routing sees them.
    """
    start = keys[depth - depth % _spacing(depth) - 1][:_LANDMARK_END]
    first = int.from_bytes(start + keys[depth - 1][_LANDMARK_END:])
    first ^= snapshot_landmark(0) << 8 * (KEY_BYTES - _LANDMARK_END)
    return ((first ^ index).to_bytes(KEY_BYTES) for index in range(blocks))


def snapshot_landmark(landmark: int) -> int:
    """Stands for a recurrent state at or soon after the prefix that the landmark stands for."""
    return landmark ^ 1


def packed(tokens: Sequence[int]) -> memoryview:
    return memoryview(array("I", tokens).tobytes())


class Chain:
    """Computes the block keys of one sequence incrementally."""

    def __init__(self, root: bytes, block_size: int, media: MediaKeys = ()) -> None:
        self._media = _by_block(media, block_size)
        self.depth = 0
        """How many blocks are full."""
        self._hash = hashlib.sha256(root)
        self._block_size = block_size
        self._rest = array("I")

    @property
    def length(self) -> int:
        """How many tokens have been added."""
        return self.depth * self._block_size + len(self._rest)

    def fork(self) -> "Chain":
        forked = copy.copy(self)
        forked._hash, forked._rest = self._hash.copy(), self._rest[:]
        return forked

    def extend(self, tokens: Sequence[int]) -> list[bytes]:
        """Returns the keys of the blocks that these tokens fill."""
        self._rest.extend(tokens)
        rest, size, keys = self._rest, self._block_size, []
        for end in range(size, len(rest) + 1, size):
            if self.depth in self._media:
                self._hash.update(self._media[self.depth])
            self._hash.update(rest[end - size : end])
            self.depth += 1
            keys.append((self.depth.to_bytes(_DEPTH_BYTES) + self._hash.digest())[:KEY_BYTES])
        del rest[: size * len(keys)]
        return keys


def landmark_of(key: bytes) -> int | None:
    """A short hash for cache-aware routing. The first 16 blocks have one, then 8 per doubling."""
    depth = int.from_bytes(key[:_DEPTH_BYTES])
    return None if depth % _spacing(depth) else int.from_bytes(key[_DEPTH_BYTES:_LANDMARK_END])


def landmarks(
    root: bytes, block_size: int, prompt: memoryview, media: MediaKeys = ()
) -> Iterator[tuple[int, int]]:
    """Yields each landmark of a packed prompt as (the length of its prefix, its hash)."""
    running, size, hashed, depth = hashlib.sha256(root), block_size * _TOKEN_BYTES, 0, 1
    pending = sorted(_by_block(media, block_size).items(), reverse=True)
    while (end := depth * size) <= len(prompt):
        while pending and pending[-1][0] < depth:
            block, keys = pending.pop()
            running.update(prompt[hashed : (hashed := block * size)])
            running.update(keys)
        running.update(prompt[hashed:end])
        yield depth * block_size, int.from_bytes(running.digest()[:8])
        hashed, depth = end, depth + _spacing(depth)


def _by_block(media: MediaKeys, block_size: int) -> Mapping[int, bytes]:
    """What is hashed before each block. No token's id looks like its start, so no text can."""
    found: dict[int, bytes] = {}
    for position, key in media:
        block = position // block_size
        found[block] = found.get(block, b"") + _NO_TOKEN + position.to_bytes(_TOKEN_BYTES) + key
    return found


def _spacing(depth: int) -> int:
    return 1 << (depth >> 4).bit_length()
