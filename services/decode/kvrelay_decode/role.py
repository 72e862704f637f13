"""Reserves room for answers, pulls their prompts' KV, and generates them."""

from collections.abc import Callable, Sequence

from kvrelay.engine.job import Part
from kvrelay.worker.role import Attempt, Equipment, Role
from kvrelay_proto.v1 import worker_pb2 as pb


class DecodeRole(Role):
    """It also takes whole requests, which is colocated serving."""

    kind = pb.ROLE_DECODE
    parts = frozenset({pb.PART_ANSWER, pb.PART_WHOLE})

    def __init__(self, equipment: Equipment) -> None:
        super().__init__(equipment)
        self._reserved: dict[Attempt, Sequence[int]] = {}
        self._cancel_pull: dict[Attempt, Callable[[], object]] = {}

    def on_admitted(self, attempt: Attempt, prompt_blocks: Sequence[int]) -> None:
        if attempt.job.part is Part.ANSWER:
            self._reserved[attempt] = prompt_blocks
            attempt.tell(reserved=pb.Event.Reserved())

    def on_lease(self, attempt: Attempt, lease: pb.Lease) -> None:
        if (blocks := self._reserved.pop(attempt, None)) is None:
            return
        if (peer := attempt.link.peers.get(lease.address)) is None:
            self.end(attempt, pb.Ended.REASON_REFUSED, "the lease is not from a paired worker")
            return

        def pulled(failure: str) -> None:
            del self._cancel_pull[attempt]
            if failure:
                self.end(attempt, pb.Ended.REASON_TRANSFER_FAILED, failure)
            else:
                self.scheduler.receive_prompt(attempt.job)
            self.equipment.wake()

        self._cancel_pull[attempt] = self.equipment.start_pull(
            peer, lease.id, blocks, len(attempt.job.prompt), pulled, attempt.record.on_transfer
        )

    def on_dropped(self, attempt: Attempt) -> None:
        self._reserved.pop(attempt, None)
        if cancel := self._cancel_pull.pop(attempt, None):
            cancel()
