"""Prefill's scheduler: steps hold only prompts, and a request ends with its first tokens."""

from kvrelay.scheduler.output import Chunk, Decodes
from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.state import RequestState


class PrefillScheduler(Scheduler[RequestState]):
    def uncached(self, request: EngineRequest) -> tuple[int, bool]:
        """How many prompt tokens miss the prefix cache, and whether a whole medium is among them.

        The request need not be submitted.
        """
        hit = (state := self._new_state(request)).prompt.find() * self.capacity.block_size
        return len(request.prompt) - hit, state.misses_media(hit)

    def _new_state(self, request: EngineRequest) -> RequestState:
        return RequestState(request, self.cache)

    def _select(self, prompts: list[RequestState], batches: int) -> tuple[Decodes, list[Chunk]]:
        rows = self.capacity.chunk_tokens
        return Decodes(), self._chunker.chunks(prompts, self.waiting, rows, rows)

    def _is_done(self, state: RequestState) -> bool:
        return state.has_prompt
