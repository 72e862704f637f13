"""The prefixes that a worker's requests use most, which it hands on when it drains. No I/O."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.specs import Capacity
from kvrelay.worker.attempt import Attempt, Link
from kvrelay_proto.v1 import worker_pb2 as pb

MOST_PREFIXES = 128
MOST_OF_POOL = 1 / 2  # So that they cannot push out all that the next worker has.


@dataclass
class _Prefix:
    depth: int
    """In blocks."""
    start: pb.Start
    """All of a Start of PART_PREFIX but its prompt."""
    tokens: Sequence[int]
    uses: int
    is_shared: bool = False
    """Several requests have ended their hits here, as they do after a system prompt."""


class PopularPrefixes:
    def __init__(self, capacity: Capacity) -> None:
        self._size = capacity.block_size
        self._most_tokens = MOST_OF_POOL * capacity.tokens
        self._prefixes: dict[bytes, _Prefix] = {}  # By their last key, the least recent first.
        self._to_hand_on = deque[_Prefix]()
        self._asked: Link | None = None

    @property
    def is_handing_on(self) -> bool:
        return self._asked is not None

    def note_hit(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        """The prompt's `computed` tokens were found or fetched."""
        depth = min(prompt.computed // self._size, prompt.depth, (prompt.length - 1) // self._size)
        if not (depth and attempt.request.caches_answer):
            return
        if prefix := self._prefixes.pop(key := prompt.keys[depth - 1], None):
            prefix.uses, prefix.is_shared = prefix.uses + 1, True
        else:
            prefix = self._new_prefix(attempt, prompt.keys[:depth])
        self._prefixes[key] = prefix
        tokens = sum([len(each.tokens) for each in self._prefixes.values()])
        while len(self._prefixes) > MOST_PREFIXES or (
            tokens > self._most_tokens and self._prefixes.keys() - {key}
        ):
            tokens -= len(self._prefixes.pop(next(iter(self._prefixes))).tokens)

    def hand_on(self, links: Iterable[Link]) -> None:
        """Begins with the most used, and among equals the latest."""
        by_use = sorted(self._prefixes.values(), key=lambda each: each.uses)
        self._to_hand_on = deque(reversed(by_use))
        if not self._asked:
            self._ask(links)

    def on_answer(self, link: Link, links: Iterable[Link], *, no_taker: bool = False) -> None:
        """The gateway of that link has handed a prefix on, or has gone."""
        if link is self._asked:
            self._ask(() if no_taker else links)

    def stop(self) -> None:
        self._ask(())

    def _new_prefix(self, attempt: Attempt, keys: Sequence[bytes]) -> _Prefix:
        """It replaces the entries of a conversation's earlier turns, and adds up their uses."""
        earlier = [
            key
            for key, each in self._prefixes.items()
            if each.depth < len(keys) and keys[each.depth - 1] == key and not each.is_shared
        ]
        uses = 1 + sum(self._prefixes.pop(key).uses for key in earlier)
        request, end = attempt.request, len(keys) * self._size
        media = [each for each in request.media if each.tiles[0].start < end]
        tokens = request.prompt[: max([end, *(each.tiles[-1].end for each in media)]) + 1]
        start = pb.Start()
        start.CopyFrom(attempt.prefix_start)
        del start.media[len(media) :]
        # Length plus max_tokens must not change: it picks LongRoPE's factors, and so the keys.
        start.sampling.max_tokens += len(request.prompt) - len(tokens)
        return _Prefix(len(keys), start, tokens, uses)

    def _ask(self, links: Iterable[Link]) -> None:
        able = (each for each in links if each.pace.gateway_id and self._to_hand_on)
        if link := next(able, None):
            prefix, event = self._to_hand_on.popleft(), pb.Event()
            event.hand_on.CopyFrom(prefix.start)
            event.hand_on.prompt.extend(prefix.tokens)
            link.send(event)
        else:
            self._to_hand_on.clear()
        self._asked = link
