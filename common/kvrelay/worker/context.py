"""The parts of a worker that its roles use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.transfer.pull import OnPulled, Pull, Transfer
from kvrelay.scheduler.media import Embeddings, Medium
from kvrelay.scheduler.request import Adapter, EngineRequest
from kvrelay.scheduler.scheduler import SchedulerContext
from kvrelay.worker.pull_times import PullTimes
from kvrelay_proto.v1 import worker_pb2 as pb


class Offload(Protocol):
    """The methods of `LowerTiers` that roles call."""

    def holds(self, key: bytes) -> bool: ...

    def start_load(
        self, keys: Sequence[bytes], blocks: Sequence[int], done: Callable[[int], None]
    ) -> Callable[[], object]: ...

    def is_writing(self) -> bool: ...


class NoOffload:
    def holds(self, key: bytes) -> bool:
        return False

    def is_writing(self) -> bool:
        return False

    def start_load(self, keys: Sequence[bytes], blocks: Sequence[int], done: object) -> NoReturn:
        raise LookupError("there is no tier to load from")


OnEmbeddings = Callable[[Embeddings | pb.Ended], None]
"""Is given a medium's embeddings, or else how its attempt must end."""

OnAdapter = Callable[[pb.Ended | None], None]
"""Is given None once an adapter is in memory, or else how its attempt must end."""


class MediaSources(Protocol):
    """The methods of `EmbeddingSources`. Each start returns a function that cancels it."""

    @property
    def media_encoded(self) -> int: ...

    def cached(self, medium: Medium) -> Embeddings | None: ...

    def start_encoding(
        self, medium: Medium, file: bytes, tenant: str, done: OnEmbeddings
    ) -> Callable[[], object]: ...

    def start_pull(
        self,
        medium: Medium,
        peer: pb.Peer,
        lease_id: str,
        report: Callable[[Transfer], None],
        done: OnEmbeddings,
    ) -> Callable[[], object]: ...


class Adapters(Protocol):
    """The methods of `AdapterCache` that roles call."""

    def holds(self, adapter: Adapter) -> bool: ...

    def start_load(
        self, request: EngineRequest, ask: Callable[[pb.Event], None], done: OnAdapter
    ) -> Callable[[], object]: ...

    def receive(self, piece: pb.Command.AdapterPiece) -> None: ...


@dataclass(frozen=True)
class WorkerContext:
    """The mechanisms that every worker has. A role decides when to use them."""

    info: pb.WorkerInfo
    scheduling: SchedulerContext
    leases: Leases
    landmarks: Landmarks
    start_pull: Callable[[Pull, OnPulled], Callable[[], object]]
    offload: Offload
    wake: Callable[[], None]
    """Wakes the engine's loop, which then schedules a step and calls `Role.publish`."""
    max_waiting: int
    media: MediaSources | None = None
    """None if the worker takes no images."""
    adapters: Adapters | None = None
    pull_times: PullTimes = field(default_factory=PullTimes)
