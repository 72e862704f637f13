"""The prefill role: computes prompts, and lets decode read their KV while that is under way."""

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.role import Role
from kvrelay_prefill.scheduler import PrefillScheduler
from kvrelay_prefill.turns import Turns
from kvrelay_proto.v1 import worker_pb2 as pb


class PrefillRole(Role):
    """An attempt that lends its KV outlives its scheduler request, until its lease ends."""

    kind = pb.ROLE_PREFILL
    parts = frozenset({pb.PART_PROMPT, pb.PART_PREFIX})

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, scheduler := PrefillScheduler(context.scheduling))
        self._turns = Turns(scheduler)

    def publish(self) -> None:
        super().publish()
        for request in self._turns.call():
            self.attempts[request].record.on_turn()
            self.attempts[request].tell(turn=pb.Event.Turn())

    def waiting(self) -> int:
        return super().waiting() + self._turns.waiting

    def is_waiting(self, attempt: Attempt) -> bool:
        return attempt.request in self._turns or super().is_waiting(attempt)

    def queued_tokens(self) -> int:
        return super().queued_tokens() + self._turns.tokens

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        if start.wait_for_turn:
            self._turns.add(attempt.request)
        else:
            super().on_started(attempt, start)

    def on_admitted(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        if attempt.lend_kv:
            lease = self.lend_until_read(attempt, prompt.table, prompt.length)
            attempt.tell(leased=pb.Lease(id=lease.id))

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        if attempt.lease:
            self.context.leases.extend(attempt.lease, tokens)

    def on_done(self, attempt: Attempt) -> None:
        if not attempt.lease:
            super().on_done(attempt)

    def on_dropped(self, attempt: Attempt) -> None:
        self._turns.remove(attempt.request)
