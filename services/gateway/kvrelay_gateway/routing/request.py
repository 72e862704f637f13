"""What one request asks of a worker: room, numerics, and the prefixes that it could reuse."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kvrelay.cache.keys import (
    adapter_key,
    landmark_of,
    landmarks,
    medium_key,
    packed,
    root_of,
    snapshot_landmark,
)
from kvrelay.runtime.catalog import applies_to
from kvrelay.worker.prompt_field import prompt_of
from kvrelay_gateway.routing.cache_index import Marks
from kvrelay_gateway.routing.limits import room_on
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint


class Numerics(NamedTuple):
    """The numerics ids for the prompt, the answer and media. An empty id matches any."""

    prompt: str = ""
    answer: str = ""
    media: str = ""

    def admits(self, other: "Numerics") -> bool:
        return all(a == b or not (a and b) for a, b in zip(self, other, strict=True))


ANY_NUMERICS = Numerics()
# A model with recurrent state can reuse a prefix only up to a snapshot. KV alone counts for a
# little, since the worker that has it will see where the prompts part, and take a snapshot there.
KV_ALONE_DIVISOR = 8


class RoutingRequest:
    def __init__(
        self,
        start: pb.Start,
        numerics: Numerics = ANY_NUMERICS,
        model: Fingerprint | None = None,
        blamed: Sequence[Worker] = (),
    ) -> None:
        self.model = model
        """The weights that gave its tokens so far. None if there are no tokens yet."""
        self.blamed = blamed
        """The workers on which it has just failed, once for each failure."""
        self.length = len(start.prompt)
        self.priority = start.priority
        self.key = start.routing_key
        self.answers = start.sampling.max_tokens > 1
        """Whether it needs a decode worker, which is so if it may have more than one token."""
        self._start = start
        self._numerics = numerics
        self._choices, self._most = len(start.choices), start.sampling.max_tokens
        asked = start.sampling
        # A worker of protocol 1 would ignore these, and give a wrong answer.
        newer = asked.grammar_prefix or asked.bad_sequences or asked.allowed_tokens
        rollout = asked.processed_logprobs or asked.routed_experts or start.weights.stamp
        self._protocol = 2 if newer or rollout else 0
        self._adapter = adapter = start.adapter.digest
        self.adapter_marks: Marks = [(1, landmark_of(adapter_key(adapter)) or 0)] if adapter else ()
        """What a worker that has its adapter in memory reports."""
        tiles = (tile.rows * tile.columns for each in start.media for tile in each.tiles)
        self._tile_tokens = max(tiles, default=0)
        self._marks: dict[tuple[bytes, str], Marks] = {}
        self._prefixes: dict[tuple[bytes, str], Marks] = {}

    def fits(self, worker: Worker) -> bool:
        """A worker that joined after a request was accepted may be too small for it."""
        info = worker.info
        if self._tile_tokens > info.vision.max_tile_tokens:
            return False
        if info.role == pb.ROLE_ENCODE:
            return True
        if self.length + self._most > info.max_context or info.protocol.version < self._protocol:
            return False
        weights = self._start.weights
        differs = info.weights.stamp != weights.stamp and self._start.HasField("weights")
        if differs and applies_to(weights, info):
            return False
        if self._adapter and self._start.adapter.parameters > info.adapter_parameters:
            return False
        if info.role != pb.ROLE_DECODE:
            return self.takes_prompt_from(worker)
        if self._numerics.answer not in ("", info.numerics_id):
            return False
        if not self._most:
            return True
        room = room_on(info, self.length, self._choices)
        return self._choices <= info.max_sequences and self._most <= room

    def fits_whole(self, decode: Worker) -> bool:
        return self.fits(decode) and self.takes_prompt_from(decode)

    def takes_prompt_from(self, worker: Worker) -> bool:
        return self._numerics.prompt in ("", worker.info.numerics_id)

    def marks(self, info: pb.WorkerInfo, origin: str | None) -> Marks:
        """The prompt's landmarks on this worker. `origin` is prefill's numerics id, if split."""
        space, origin = kind = info.cache_space, origin or info.numerics_id
        if kind not in self._marks:
            short_rope = self.length + self._most <= info.short_context
            root = root_of(space, origin, self._start.cache_salt, short_rope, self._adapter)
            encoder = self._start.encoder_numerics_id or info.vision.numerics_id
            media = [(m.tiles[0].start, medium_key(m.digest, encoder)) for m in self._start.media]
            found = landmarks(root, info.block_size, self._reusable, media) if space else ()
            marks = self._marks[kind] = self._prefixes[kind] = list(found)[::-1]
            if info.state_blocks:
                self._prefixes[kind] = [(tokens, snapshot_landmark(each)) for tokens, each in marks]
                kv_alone = [(tokens // KV_ALONE_DIVISOR, each) for tokens, each in marks]
                self._marks[kind] = sorted([*self._prefixes[kind], *kv_alone], reverse=True)
        return self._marks[kind]

    def lendable(self, info: pb.WorkerInfo) -> Marks:
        """Those of its marks from which a worker with the same numerics could go on computing."""
        self.marks(info, None)
        return () if self._start.skip_cache else self._prefixes[info.cache_space, info.numerics_id]

    @cached_property
    def _reusable(self) -> memoryview:
        return packed(prompt_of(self._start)[: (self._start.score_from or self.length) - 1])
