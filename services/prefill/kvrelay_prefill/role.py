"""The prefill role: computes prompts, and lets decode read their KV while that is under way."""

from kvrelay.cache.leases import Lease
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
        self._leases: dict[Attempt, Lease] = {}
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
        if not attempt.lend_kv:
            return

        def lease_ended(delivered: bool) -> None:
            if attempt in self._leases and self._leases[attempt].lapsed:
                attempt.record.on_transfer_failed("the lease lapsed, since its reader was silent")
            self.end(attempt, pb.Ended.REASON_DONE if delivered else pb.Ended.REASON_LEASE_LOST)

        tail = prompt.table.fork(prompt.table.tail(prompt.length))
        lease = self.lend(tail, prompt.length, lease_ended)
        self._leases[attempt] = lease
        attempt.tell(leased=pb.Lease(id=lease.id))

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        if lease := self._leases.get(attempt):
            self.context.leases.extend(lease, tokens)

    def on_done(self, attempt: Attempt) -> None:
        if attempt not in self._leases:
            super().on_done(attempt)

    def on_dropped(self, attempt: Attempt) -> None:
        self._turns.remove(attempt.request)
        if lease := self._leases.pop(attempt, None):
            self.context.leases.end(lease)
