"""What EAGLE-3 and DFlash share: both are trained for a model, and saved by `speculators`."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from kvrelay.layers.decoder import AttachedDrafter, Decoder
from kvrelay.layers.layer import Forward
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Projection, present, rms_norm
from kvrelay_kernels.ops import GatherColumns, Matmul, Op

PREFIX = "drafter."  # Before the names of its tensors, beside the model's.
UNKNOWN = -1e30  # The logit of a token that its vocabulary lacks.
Taps = Annotated[list[NonNegativeInt], Field(min_length=1)]


class Trained(BaseModel):
    transformer_layer_config: dict[str, Any]
    draft_vocab_size: PositiveInt = 32000


class TrainedDrafter(AttachedDrafter):
    def __init__(
        self,
        about: Trained,
        config: Any,
        taps: list[int],
        model: Decoder,
        has: Callable[[str], bool],
    ) -> None:
        """`config` is that of its layers. `has` says whether it has a tensor of its own."""
        shape, hidden, tokens = model.shape, config.hidden_size, about.draft_vocab_size
        if (hidden, config.vocab_size) != (shape.hidden, shape.vocabulary):
            raise ValueError(
                f"it is for a hidden size of {hidden} and {config.vocab_size} tokens, "
                f"but the model has {shape.hidden} and {shape.vocabulary}"
            )
        if max(taps) > shape.layers or any(each.connection for each in model.residuals):
            raise ValueError(f"the model has no plain hidden states after {taps} of its layers")
        self.taps, self.norm = taps, rms_norm(config)
        self.fuse = Linear([f"{PREFIX}fc"], len(taps) * hidden, [Projection(hidden)])
        self.final_norm = self.norm.named(f"{PREFIX}norm")
        own_head = tokens != shape.vocabulary or has(f"{PREFIX}lm_head.weight")
        self._head = (
            Linear([f"{PREFIX}lm_head"], hidden, [Projection(tokens)]) if own_head else None
        )
        # A token of its vocabulary plus its offset is that token in the model's.
        self._offsets = None
        if tokens != shape.vocabulary:
            self._offsets = FloatTensor(f"{PREFIX}d2t", (tokens,), indices=True)
        self.weights = [self.fuse, self.final_norm, *present(self._head, self._offsets)]
        self.floats_per_row = (len(taps) + 6) * hidden

    def fused(
        self, forward: Forward, x: torch.Tensor, norm: NormWeights | None = None
    ) -> Iterator[Op]:
        """Projects the tapped hidden states into the hidden state."""
        matrix, hidden = forward.weights.matrices[self.fuse], forward.hidden
        yield Matmul(forward.batch, x, matrix, hidden.own, forward.weights.norm(norm))
        yield from hidden.gather

    def logits(self, model: Decoder, forward: Forward, out: torch.Tensor) -> Iterator[Op]:
        if not (self._head and self._offsets):
            yield from forward.logits(self._head or model.head, self.final_norm, out)
            return
        offsets = forward.weights.tensors[self._offsets]
        own = torch.arange(len(offsets), device=out.device)
        sources = torch.full([out.shape[1]], -1.0, device=out.device)
        sources[(own + offsets.long()).clamp(0, len(sources) - 1)] = own.float()
        yield from forward.logits(
            self._head, self.final_norm, few := forward.buffer("few", len(own))
        )
        yield GatherColumns(forward.batch, few, sources, out, UNKNOWN)
