"""Reserves room for answers, pulls what it lacks of their prompts' KV, and generates them."""

from collections.abc import Sequence

from kvrelay.engine.job import Part
from kvrelay.kv.leases import Lease
from kvrelay.transfer.errors import LeaseEndedError, TransferError
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.equipment import Equipment
from kvrelay.worker.role import Role
from kvrelay_proto.v1 import worker_pb2 as pb


class DecodeRole(Role):
    """It also takes whole requests, which is colocated serving."""

    kind = pb.ROLE_DECODE
    parts = frozenset({pb.PART_ANSWER, pb.PART_WHOLE})

    def __init__(self, equipment: Equipment) -> None:
        super().__init__(equipment)
        self._reserved: dict[Attempt, tuple[Sequence[int], range]] = {}
        self._lent: dict[Attempt, Lease] = {}

    def tick(self) -> None:
        for lease in self._lent.values():  # They hold nothing that their attempts do not.
            self.equipment.leases.renew(lease)
        super().tick()

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        super().on_started(attempt, start)
        if attempt.job.part is Part.ANSWER and self.scheduler.lacks_room(attempt.job):
            attempt.tell(waiting=pb.Event.Waiting())

    def on_lacking(self, attempt: Attempt, blocks: Sequence[int], lacking: range) -> None:
        super().on_lacking(attempt, blocks, lacking)
        if attempt.job.part is not Part.ANSWER:
            return
        if lacking:
            self._reserved[attempt] = blocks, lacking
        reserved = pb.Event.Reserved(cached_tokens=lacking.start)
        # Prefill needs the last token's logits, so it computes that one in any case.
        if attempt.lend_kv and (tokens := min(lacking.start, len(attempt.job.prompt) - 1)):
            cached = blocks[: lacking.start // self.scheduler.capacity.block_size]
            lease = self._lent[attempt] = self.equipment.leases.grant(
                cached, tokens, lambda _: None
            )
            self.equipment.leases.extend(lease, tokens)
            reserved.lease.id, reserved.lease.tokens = lease.id, tokens
        attempt.tell(reserved=reserved)

    def on_lease(self, attempt: Attempt, lease: pb.Lease) -> None:
        if (reserved := self._reserved.pop(attempt, None)) is None:
            return
        if (peer := attempt.link.peers.get(lease.address)) is None:
            self.end(attempt, pb.Ended.REASON_REFUSED, "the lease is not from a paired worker")
            return

        def pulled(failure: TransferError | None) -> None:
            if failure:
                why = f"KV from {peer.address}: {failure}"
                # A cancel may reach the source first. If the lease lapsed, the source says so.
                if not isinstance(failure, LeaseEndedError):
                    attempt.record.on_transfer_failed(why)
                self.end(attempt, pb.Ended.REASON_TRANSFER_FAILED, why)

        self.pull(attempt, peer, lease.id, *reserved, pulled)

    def on_dropped(self, attempt: Attempt) -> None:
        self._reserved.pop(attempt, None)
        if lease := self._lent.pop(attempt, None):
            self.equipment.leases.end(lease)
