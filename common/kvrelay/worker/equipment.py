"""What a role has to work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvrelay.engine.scheduler import Scheduler
from kvrelay.kv.landmarks import Landmarks
from kvrelay.kv.leases import Leases
from kvrelay.transfer.errors import TransferError
from kvrelay.transfer.lanes import Transfer
from kvrelay_proto.v1 import worker_pb2 as pb


class StartPull(Protocol):
    def __call__(
        self,
        peer: pb.Peer,
        lease_id: str,
        blocks: Sequence[int],
        positions: range,
        done: Callable[[TransferError | None], None],
        report: Callable[[Transfer], None],
    ) -> Callable[[], object]:
        """See `KvReader.start_pull`."""


class StartLoad(Protocol):
    def __call__(
        self, keys: Sequence[bytes], blocks: Sequence[int], done: Callable[[int], None]
    ) -> Callable[[], object] | None:
        """See `LowerTiers.start_load`."""


@dataclass(frozen=True)
class Equipment:
    """The mechanisms that every worker has. A role is a policy over them."""

    info: pb.WorkerInfo
    scheduler: Scheduler
    leases: Leases
    landmarks: Landmarks
    start_pull: StartPull
    start_load: StartLoad
    wake: Callable[[], None]
    """Asks for a step, and for `Role.publish`, after a change that no command caused."""
    max_waiting: int
    is_writing: Callable[[], bool] = bool
    """Whether a lower tier has writes to finish."""
