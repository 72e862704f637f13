"""What a backend implements, and the list of ops that it is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.matrix import Matrix, Unpacked
from kvrelay_kernels.ops.compute import OPS, Compute
from kvrelay_kernels.ops.operands import Frozen
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import SamplingMetadata


class Collective(Frozen):
    """A collective between the ranks of one worker. It runs for an empty batch too."""

    batch: Batch
    over_rows: Callable[[int], None]
    """Is called with a row count that covers the batch, and is the same on every rank."""

    def __call__(self) -> None:
        self.over_rows(max(self.batch.rows, 1))


Op = Compute | Collective


def replay_table(functions: Mapping[str, Any]) -> dict[type[Compute], Callable[..., None]]:
    """Finds a backend's `run_<name>` for every op, so that a missing one fails at import."""
    return {op: functions[f"run_{op.name}"] for op in OPS}


class Kernels(Protocol):
    """A backend. Only `progress` and `threads` may be called while another call is running."""

    backend: str
    numerics: str
    """Equal for two back ends only if they give the same bits."""
    device: torch.device

    def pack(self, source: Unpacked, /) -> Matrix:
        """Copies the weight into the backend's layout, and keeps no reference to it."""

    def record(self, ops: Sequence[Op], /) -> Callable[[], None]:
        """Returns a function that runs the ops over whatever their batches then hold.

        On a GPU it only queues them.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        """Samples tokens. On return, all of the step's writes are done."""

    def rows_to_check(self) -> int:
        """If the backend checks itself on its first steps: how long one of those should be."""
        return 0

    def release_cores(self) -> None:
        """Lets other workers borrow the cores until the next step runs."""
        return

    def progress(self) -> int:
        """A count that keeps rising while a step runs."""

    def threads(self) -> int:
        """How many threads the latest op could use, borrowed ones included."""
        return 1


class QueuingKernels(Kernels, Protocol):
    """A backend whose device runs a step while the host prepares the next."""

    def queue_sample(
        self, logits: Tensor, metadata: SamplingMetadata
    ) -> Callable[[], SamplerOutput]:
        """Returns a function that waits for the samples, and so ends the step.

        The next step may be queued before that. In its batch, token ~i stands for the i-th sample.
        """
