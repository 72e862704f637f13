"""What a worker keeps for each gateway, and for each of their attempts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from kvrelay.engine.job import Job, Note
from kvrelay.transfer.lanes import Transfer
from kvrelay_proto.v1 import worker_pb2 as pb

Reason: TypeAlias = pb.Ended.Reason.ValueType


@dataclass(eq=False)
class Link:
    """One gateway's stream."""

    send: Callable[[pb.Event], None]
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    last_started: int = 0
    peers: dict[str, pb.Peer] = field(default_factory=dict)
    """By address: the only workers that this stream's attempts may pull from."""


@dataclass(eq=False)
class Attempt:
    link: Link
    number: int
    request_id: str
    lend_kv: bool
    pull_back: pb.Lease
    job: Job
    stays_on_drain: bool = False
    record: "Record" = field(default_factory=lambda: Record())
    cancel_fetch: Callable[[], object] | None = None
    """Set while a load or a pull may write to its blocks."""

    def tell(self, **event: Any) -> None:
        self.link.send(pb.Event(attempt=self.number, **event))


class Record:
    """Hears what happens to one attempt. This one keeps nothing; `AttemptRecord` has a clock."""

    def on_note(self, note: Note) -> None:
        """Comes before the role acts on it."""

    def on_transfer(self, transfer: Transfer) -> None:
        pass

    def on_transfer_failed(self, detail: str) -> None:
        """For a fault. A transfer that a cancel cut short is none."""

    def on_turn(self) -> None:
        """It waited only for its turn, which has come."""

    def on_dropped(self, reason: Reason | None) -> None:
        """There is no reason if its gateway cancelled it, or left."""
