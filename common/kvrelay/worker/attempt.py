"""A worker's state for each connected gateway, and for each request that one has started."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from kvrelay.cache.transfer.pull import Transfer
from kvrelay.scheduler.events import EngineEvent
from kvrelay.scheduler.request import EngineRequest
from kvrelay_proto.v1 import worker_pb2 as pb

Reason: TypeAlias = pb.Ended.Reason.ValueType


@dataclass(eq=False)
class Link:
    """The Attach stream of one gateway."""

    send: Callable[[pb.Event], None]
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    last_started: int = 0
    peers: dict[str, pb.Peer] = field(default_factory=dict)
    """The workers that this stream's attempts may pull KV from, by address."""


@dataclass(eq=False)
class Attempt:
    """One try at serving a request on this worker. A retry or a resume is a new attempt."""

    link: Link
    number: int
    request_id: str
    lend_kv: bool
    """Whether to keep the KV under a lease, for another worker to pull."""
    pull_back: pb.Lease
    """A decode worker's lease on the start of this prompt's KV, for prefill to pull."""
    request: EngineRequest
    stays_on_drain: bool = False
    """On a drain it keeps running, and the gateway is asked to move it if it can."""
    record: "Record" = field(default_factory=lambda: Record())
    cancel_fetch: Callable[[], object] | None = None
    """Cancels the load of its adapter, or the load or pull that may be writing to its blocks."""

    def tell(self, **event: Any) -> None:
        self.link.send(pb.Event(attempt=self.number, **event))


class Record:
    """Observes one attempt. This base class does nothing, and `AttemptRecord` keeps the times."""

    def on_event(self, event: EngineEvent) -> None:
        """Called before the role handles the event."""

    def on_token(self) -> None:
        pass

    def on_transfer(self, transfer: Transfer) -> None:
        pass

    def on_transfer_failed(self, detail: str) -> None:
        """Called for a real failure only, not for a transfer that was cancelled."""

    def on_media_wanted(self) -> None:
        """The attempt has asked the gateway for media."""

    def on_media_arrived(self) -> None:
        """It now has the embeddings of all of those."""

    def on_turn(self) -> None:
        """The attempt only held a place in prefill's queue, and has reached the front."""

    def on_dropped(self, reason: Reason | None) -> None:
        """`reason` is None if the gateway cancelled the attempt or disconnected."""
