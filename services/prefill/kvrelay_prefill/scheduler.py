"""Prefill's scheduler: steps hold only prompts, and a request ends with its first tokens."""

from kvrelay.scheduler.output import Chunk, Decodes
from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.state import RequestState


class PrefillScheduler(Scheduler[RequestState]):
    def uncached_tokens(self, request: EngineRequest) -> int:
        """How many prompt tokens miss the prefix cache. The request need not be submitted."""
        cached_blocks = self._new_state(request).prompt.find()
        return len(request.prompt) - cached_blocks * self.capacity.block_size

    def _new_state(self, request: EngineRequest) -> RequestState:
        return RequestState(request, self.cache)

    def _select(self, prompts: list[RequestState]) -> tuple[Decodes, list[Chunk]]:
        rows = self.capacity.chunk_tokens
        return Decodes(), self._chunker.chunks(prompts, self.waiting, rows, rows)

    def _is_done(self, state: RequestState) -> bool:
        return state.has_prompt
