"""The prefill role: computes prompts, and lets decode read their KV while that is under way."""

import logging

from kvrelay.cache.leases import Lease
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.transfer.pull import LeaseEndedError, TransferError
from kvrelay.runtime.tombstones import Tombstones
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.role import Role
from kvrelay_prefill.scheduler import PrefillScheduler
from kvrelay_prefill.turns import Turns
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class PrefillRole(Role):
    """An attempt that lends its KV outlives its scheduler request, until its lease ends."""

    kind = pb.ROLE_PREFILL
    parts = frozenset({pb.PART_PROMPT})

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, scheduler := PrefillScheduler(context.scheduling))
        self._leases: dict[Attempt, Lease] = {}
        self._turns = Turns(scheduler)
        self._failed_peers = Tombstones()  # Skipped for a while, or every request would time out.

    def tick(self) -> None:
        super().tick()
        self._failed_peers.tick()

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

    def on_lookup_done(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        """Pulls KV from the decode worker if it has more, such as a chat's previous answer."""
        lease, proceed = attempt.pull_back, super().on_lookup_done
        peer, offered = attempt.link.peers.get(lease.address), range(prompt.computed, lease.tokens)
        useful = self.scheduler.capacity.block_size <= len(offered) <= len(prompt.lacking)
        usable = peer and useful and peer.boot_id not in self._failed_peers
        if not (peer and usable and prompt.reserve(lease.tokens)):
            proceed(attempt, prompt)
            return

        def pulled(failure: TransferError | None) -> None:
            if failure and not isinstance(failure, LeaseEndedError):  # A cancel ends a lease too.
                self._failed_peers.add(peer.boot_id)
                message = "for a minute, nothing is pulled back from %s: %s"
                log.warning(message, peer.address, failure)
            proceed(attempt, prompt)

        self.pull(attempt, peer, lease.id, prompt, lease.tokens, pulled)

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
