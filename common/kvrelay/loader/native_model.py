"""A loaded model of a native family, and the recording of its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kvrelay.distributed.rank import Rank
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.layer import ROUTED, Forward
from kvrelay.layers.media import MediaInputs, MediaSpec
from kvrelay.layers.rope import Rotations
from kvrelay.layers.stages import Stage
from kvrelay.layers.weights import LoadedWeights
from kvrelay.loader.factors import FactorReader
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.ops import Kernels, Op


@dataclass
class NativeModel:
    """One rank's shard of a model of a native family, which runs on our own kernels."""

    decoder: Decoder
    rank: Rank
    stage: Stage
    weights: LoadedWeights
    kernels: Kernels
    vocabulary: int
    short_context: int
    """The longest request that gets LongRoPE's short factors, if longer ones are served. Else 0."""
    factors: FactorReader
    numerics: str = ""
    """A suffix of the numerics id, for whatever other than the kernels decides its results."""
    media: MediaSpec | None = None
    media_inputs: MediaInputs | None = None
    ops: Sequence[Op] = ()
    routed: torch.Tensor | None = None
    """These three are of the latest recording. The last has each output row's experts."""

    def move_to_device(self) -> None:
        """For weights that were staged in host memory. Tied matrices stay one."""
        matrices = self.weights.matrices
        moved = {each: each.to(self.kernels.device) for each in set(matrices.values())}
        self.weights.matrices = {linear: moved[each] for linear, each in matrices.items()}

    def record(
        self, batch: Batch, outputs: Batch, logits: torch.Tensor
    ) -> list[Callable[[], None]]:
        """Returns a function that runs a step, and one for any attached drafter's step.

        `outputs` has the rows whose logits are wanted.
        """
        return list(map(self.kernels.record, self.programs(batch, outputs, logits)))

    def programs(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> list[list[Op]]:
        decoder, always_short = self.decoder, not self.short_context
        spare = batch.rotations - batch.max_context - self.short_context
        rotations = Rotations(
            batch.max_context, self.short_context, always_short, batch.device, spare
        )

        def forward(rows: Batch) -> Forward:
            parts = self.rank, self.weights, rotations, self.stage.places
            return Forward(*parts, rows, outputs, decoder.shape.hidden)

        drafter = decoder.drafter if self.stage.is_last else None
        drafts = [drafter.draft(decoder, forward(outputs), logits)] if drafter else []
        own = forward(batch)
        self.media_inputs = MediaInputs(self.media, own) if self.media else None
        self.ops = ops = list(decoder.ops(own, self.stage.blocks, logits, self.media_inputs))
        self.routed = own.kept.get(ROUTED)
        return [ops, *map(list, drafts)]
