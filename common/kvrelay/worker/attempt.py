"""A worker's state for each connected gateway, and for each request that one has started."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from kvrelay.cache.leases import Lease
from kvrelay.cache.transfer.pull import Transfer
from kvrelay.scheduler.events import Computed, EngineEvent, Reused
from kvrelay.scheduler.request import EngineRequest
from kvrelay_proto.v1 import worker_pb2 as pb

Reason: TypeAlias = pb.Ended.Reason.ValueType


class Loan(NamedTuple):
    """Another worker's lease on the first `tokens` of a prompt."""

    peer: pb.Peer
    lease_id: str
    tokens: int


@dataclass(eq=False)
class Link:
    """The Attach stream of one gateway."""

    send: Callable[[pb.Event], None]
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    last_started: int = 0
    peers: dict[str, pb.Peer] = field(default_factory=dict)
    """The workers that this stream's attempts may pull KV from, by address."""
    pace: pb.Pace = field(default_factory=pb.Pace)
    cache_sequence: int = 0
    unreported: set[int] = field(default_factory=set)
    """The landmarks that have come or gone since its last CacheNews."""

    def __post_init__(self) -> None:
        self.send_token = self.send
        """It may hold a token back for a moment, but keeps the order of all events."""

    def loan(self, lease: pb.Lease) -> Loan | None:
        """None unless there is a lease, and it is from a paired worker."""
        peer = self.peers.get(lease.address)
        return Loan(peer, lease.id, lease.tokens) if peer and lease.id else None


@dataclass(eq=False)
class Attempt:
    """One try at serving a request on this worker. A retry or a resume is a new attempt."""

    link: Link
    number: int
    request_id: str
    part: pb.Part.ValueType
    lend_kv: bool
    """Whether to keep the KV under a lease, for another worker to pull."""
    pull_back: Loan | None
    """KV that was lent to it from the start."""
    offer: tuple[str, int]
    """The boot id of a worker that could lend it some, and how many tokens."""
    prefix_start: pb.Start
    """What another worker would need, beside the prompt, to cache it under the same keys."""
    request: EngineRequest
    stays_on_drain: bool = False
    """On a drain it keeps running, and the gateway is asked to move it if it can."""
    record: "Record" = field(default_factory=lambda: Record())
    cancel_fetch: Callable[[], object] | None = None
    """Cancels the load of its adapter, or the load or pull that may be writing to its blocks."""
    lease: Lease | None = None
    """On the KV that it lends. See `Role.lend`."""

    def tell(self, **event: Any) -> None:
        self.link.send(pb.Event(attempt=self.number, **event))


class Record:
    """Observes one attempt. This class counts its prompt's tokens, and `AttemptRecord` times it."""

    known = computed = 0
    """How many tokens of the prompt have KV, and how many of those were computed here."""

    def on_event(self, event: EngineEvent) -> None:
        """Called before the role handles the event."""
        if isinstance(event, Computed):
            self.computed += event.tokens - self.known
        if isinstance(event, Computed | Reused):
            self.known = event.tokens

    def prefilled(self) -> pb.Event.Prefilled:
        """What the gateway is told once the whole prompt has been computed."""
        return pb.Event.Prefilled(cached_tokens=self.known - self.computed)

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
