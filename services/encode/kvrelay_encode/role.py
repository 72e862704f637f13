"""The encode role: gets one medium's embeddings into its pool, and lends them.

To the scheduler a medium is a prompt whose KV comes from elsewhere. So the queue, the cache and
the leases of embeddings are those of KV.
"""

from array import array
from collections.abc import Callable, Sequence

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.specs import blocks_for
from kvrelay.scheduler.media import Embeddings
from kvrelay.scheduler.output import Chunk, Decodes
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.state import RequestState
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.role import Role
from kvrelay.worker.wire import media_from, tenancy_of
from kvrelay_proto.v1 import worker_pb2 as pb


class EncodeScheduler(Scheduler[RequestState]):
    """It only admits, and has no steps."""

    def _new_state(self, request: EngineRequest) -> RequestState:
        return RequestState(request, self.cache)

    def _select(self, prompts: list[RequestState], batches: int) -> tuple[Decodes, list[Chunk]]:
        return Decodes(), []

    def _is_done(self, state: RequestState) -> bool:
        return False

    def _would_follow(self, state: RequestState, leader: RequestState, common: int) -> bool:
        return True


class EncodeRole(Role):
    kind = pb.ROLE_ENCODE
    parts = frozenset({pb.PART_ENCODE})

    def __init__(
        self, context: WorkerContext, store: Callable[[Sequence[int], Embeddings], None]
    ) -> None:
        """`store` writes embeddings into some of the pool's blocks."""
        super().__init__(context, EncodeScheduler(context.scheduling))
        self._store = store

    def read_request(self, start: pb.Start) -> EngineRequest:
        info = self.context.info
        if len(start.media) != 1 or start.encoder_numerics_id != info.vision.numerics_id:
            raise ValueError("an attempt here needs one medium, and this worker's numerics id")
        [medium] = media_from(start, info)
        # Its place in the prompt must not reach the keys, and only whole blocks are cached.
        medium = medium._replace(tiles=[tile._replace(start=0) for tile in medium.tiles])
        length = blocks_for(medium.tokens, info.block_size) * info.block_size
        return EngineRequest(
            array("I", [0]) * length,
            SamplingParams(max_tokens=0),
            arrival=start.arrival_unix_ns,
            priority=start.priority,
            cache_root=medium.key,
            computes_from=length,
            media=[medium],
            **tenancy_of(start),
        )

    def queued_tokens(self) -> int:
        return sum(request.media[0].tokens for request in self.scheduler.states)

    def on_lookup_done(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        if prompt.lacking:
            self.fetch_media(attempt, [0])

    def on_embeddings(self, attempt: Attempt, index: int, embeddings: Embeddings) -> None:
        prompt: PromptBlocks = self.scheduler.states[attempt.request].prompt
        [blocks], cached = prompt.table.groups, prompt.computed
        self._store(blocks[cached // self.scheduler.capacity.block_size :], embeddings[cached:])
        self.scheduler.receive_prompt(attempt.request, prompt.length)

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        if tokens < len(attempt.request.prompt):
            return
        table = self.scheduler.states[attempt.request].prompt.table
        lease = self.lend_until_read(attempt, table, tokens)
        self.context.leases.extend(lease, tokens)
        attempt.tell(leased=pb.Lease(id=lease.id))
        self.scheduler.cancel(attempt.request)
        self.context.wake()
