"""Computes what it lacks of prompts, and lends their KV while it is still being computed."""

import logging
from collections.abc import Sequence

from kvrelay.kv.leases import Lease
from kvrelay.tombstones import Tombstones
from kvrelay.transfer.errors import LeaseEndedError, TransferError
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.equipment import Equipment
from kvrelay.worker.role import Role
from kvrelay_prefill.turns import Turns
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class PrefillRole(Role):
    """An attempt that lends its KV outlives its job in the engine: it ends with its lease."""

    kind = pb.ROLE_PREFILL
    parts = frozenset({pb.PART_PROMPT})

    def __init__(self, equipment: Equipment) -> None:
        super().__init__(equipment)
        self._leases: dict[Attempt, Lease] = {}
        self._turns = Turns(self.scheduler)
        self._failed_peers = Tombstones()  # Or each request would wait on a blocked path.

    def tick(self) -> None:
        super().tick()
        self._failed_peers.tick()

    def publish(self) -> None:
        super().publish()
        for job in self._turns.call():
            self.attempts[job].record.on_turn()
            self.attempts[job].tell(turn=pb.Event.Turn())

    def waiting(self) -> int:
        return super().waiting() + self._turns.waiting

    def is_waiting(self, attempt: Attempt) -> bool:
        return attempt.job in self._turns or super().is_waiting(attempt)

    def queued_tokens(self) -> int:
        return super().queued_tokens() + self._turns.tokens

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        if start.wait_for_turn:
            self._turns.add(attempt.job)
        else:
            super().on_started(attempt, start)

    def on_admitted(self, attempt: Attempt, prompt_blocks: Sequence[int]) -> None:
        if not attempt.lend_kv:
            return
        blocks = self.scheduler.pool.share(prompt_blocks)

        def lease_ended(delivered: bool) -> None:
            self.scheduler.release(blocks)
            if attempt in self._leases and self._leases[attempt].lapsed:
                attempt.record.on_transfer_failed("the lease lapsed, since its reader was silent")
            self.end(attempt, pb.Ended.REASON_DONE if delivered else pb.Ended.REASON_LEASE_LOST)
            self.equipment.wake()

        lease = self.equipment.leases.grant(blocks, len(attempt.job.prompt), lease_ended)
        self._leases[attempt] = lease
        attempt.tell(leased=pb.Lease(id=lease.id))

    def on_lacking(self, attempt: Attempt, blocks: Sequence[int], lacking: range) -> None:
        """Decode may have more of the prompt, such as a chat's previous answer."""
        lease, proceed = attempt.pull_back, super().on_lacking
        peer, offered = attempt.link.peers.get(lease.address), range(lacking.start, lease.tokens)
        useful = self.scheduler.capacity.block_size <= len(offered) <= len(lacking)
        if not (peer and useful) or peer.boot_id in self._failed_peers:
            proceed(attempt, blocks, lacking)
            return

        def pulled(failure: TransferError | None) -> None:
            if failure and not isinstance(failure, LeaseEndedError):  # As when a caller hangs up.
                self._failed_peers.add(peer.boot_id)
                log.warning(
                    "for a minute, nothing is pulled back from %s: %s", peer.address, failure
                )
            proceed(attempt, blocks, lacking)

        self.pull(attempt, peer, lease.id, blocks, offered, pulled)

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        if lease := self._leases.get(attempt):
            self.equipment.leases.extend(lease, tokens)

    def on_done(self, attempt: Attempt) -> None:
        if attempt not in self._leases:
            super().on_done(attempt)

    def on_dropped(self, attempt: Attempt) -> None:
        self._turns.remove(attempt.job)
        if lease := self._leases.pop(attempt, None):
            self.equipment.leases.end(lease)
