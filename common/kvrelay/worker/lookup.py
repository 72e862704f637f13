"""What an admitted request waits for before it is computed. No I/O.

First comes its adapter, then what the lower tiers have of its prompt, and then what another worker
has. Each is skipped if there is nothing to fetch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.worker.attempt import Attempt, Reason
from kvrelay.worker.borrower import Borrower
from kvrelay.worker.context import WorkerContext
from kvrelay_proto.v1 import worker_pb2 as pb


@dataclass
class Lookup:
    context: WorkerContext
    scheduler: Scheduler[Any]
    borrower: Borrower
    """It takes the last step, and lets the request proceed."""
    end: Callable[[Attempt, Reason, str], None]

    def begin(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        adapters, request = self.context.adapters, attempt.request

        def loaded(failure: pb.Ended | None) -> None:
            attempt.cancel_fetch = None
            if failure:
                self.end(attempt, failure.reason, failure.detail)
            elif request in self.scheduler.states:
                self._load_from_tiers(attempt, prompt)
            self.context.wake()

        if adapters and request.adapter and not adapters.holds(request.adapter):
            attempt.cancel_fetch = adapters.start_load(request, attempt.link.send, loaded)
        else:
            self._load_from_tiers(attempt, prompt)

    def _load_from_tiers(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        offload, request = self.context.offload, attempt.request
        blocks = prompt.loadable(offload.holds)
        keys = list(blocks)

        def loaded(count: int) -> None:
            attempt.cancel_fetch = None
            if request in self.scheduler.states:
                hit = prompt.hit_with(set(keys[:count]).__contains__)
                self.scheduler.receive_prompt(request, hit * self.scheduler.capacity.block_size)
                self.borrower.begin(attempt, prompt)

        if keys:
            attempt.cancel_fetch = offload.start_load(keys, list(blocks.values()), loaded)
        else:
            self.borrower.begin(attempt, prompt)
