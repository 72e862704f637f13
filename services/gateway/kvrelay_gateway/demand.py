"""What one request asks of a worker: room, and the prefixes that it could reuse."""

from functools import cached_property

from kvrelay.kv.keys import landmarks, packed, root_of
from kvrelay.kv.pool import room_per_choice
from kvrelay_gateway.cache_index import Marks
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb


class Demand:
    def __init__(self, start: pb.Start) -> None:
        self.length = len(start.prompt)
        self.priority = start.priority
        self._start = start
        self._choices, self._most = len(start.choices), start.sampling.max_tokens
        self._marks: dict[tuple[bytes, str], Marks] = {}

    def fits(self, worker: Worker) -> bool:
        """A worker that joined after a request was accepted may be too small for it."""
        info = worker.info
        if self.length + self._most > info.max_context:
            return False
        if info.role != pb.ROLE_DECODE or not self._most:
            return True
        room = room_per_choice(self.length, self._choices, info.kv_blocks_total, info.block_size)
        return self._choices <= info.max_sequences and self._most <= room

    def marks(self, info: pb.WorkerInfo, origin: str | None) -> Marks:
        """As this worker would name them. `origin` is None if it would compute the prompt."""
        space, origin = kind = info.cache_space, origin or info.numerics_id
        if kind not in self._marks:
            root = root_of(space, origin, self._start.cache_salt)
            found = landmarks(root, info.block_size, self._reusable) if space else ()
            self._marks[kind] = list(found)[::-1]
        return self._marks[kind]

    @cached_property
    def _reusable(self) -> memoryview:
        return packed(self._start.prompt[: (self._start.score_from or self.length) - 1])
