"""DFlash: a few blocks that fill in a whole block of masked tokens in one step.

Each layer attends to a projection of the model's hidden states, which the model's steps put in its
cache, and to the block itself. The step that checks a draft overwrites the block's KV.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from pydantic import Field, NonNegativeInt

from kvrelay.drafters.attention import DrafterAttention, window_in
from kvrelay.drafters.trained import PREFIX, Taps, Trained, TrainedDrafter
from kvrelay.layers.blocks import BlockForm, residuals_of
from kvrelay.layers.decoder import TAPPED, Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Forward, Layer
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import MOST_BLOCK_ROWS, CopyColumns, Op, Sight


class About(Trained):
    aux_hidden_state_layer_ids: Taps
    mask_token_id: NonNegativeInt
    block_size: int = Field(8, ge=2, le=MOST_BLOCK_ROWS)
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False
    """Each row predicts the next token, and not its own."""


class DFlash(TrainedDrafter):
    def __init__(
        self, about: About, config: Any, model: Decoder, has: Callable[[str], bool]
    ) -> None:
        super().__init__(about, config, about.aux_hidden_state_layer_ids, model, has)
        if about.mask_token_id >= config.vocab_size:
            raise ValueError(f"mask_token_id is {about.mask_token_id}, beyond the vocabulary")
        self.about = about

        def block(number: int) -> list[Layer]:
            window = window_in(config, number)
            causal = window and not about.sliding_window_non_causal
            window += bool(window)  # It does not count the block's first row.
            sight = Sight.BLOCK if causal else Sight.WHOLE_BLOCK
            attention = DrafterAttention(
                config, model.shape, window=window, sight=sight, head_norm=self.norm
            )
            return [attention, Mlp(config)]

        every = {f"{PREFIX}layers.{n}": block(n) for n in range(config.num_hidden_layers)}
        self.blocks = BlockForm(self.norm).blocks(every)
        self._context_norm = self.norm.named(f"{PREFIX}hidden_norm")
        self.weights = [*self.weights, self._context_norm]

    def fill(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        yield from self.fused(side := forward.another(), forward.kept[TAPPED])
        for block in self.blocks:
            yield from block.residuals[0]._replace(input_norm=self._context_norm).store(side)

    def draft(self, model: Decoder, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        """As everywhere, a row's logits are for the token after it."""
        batch, width = forward.batch, model.shape.hidden
        yield from forward.embed(model.embeddings, forward.hidden, 1)
        for residual in residuals_of(self.blocks):
            yield from residual.ops(forward)
        if not self.about.sample_from_anchor:
            rows = resident_zeros((batch.max_rows + 1, width), torch.float32, batch.device)
            yield CopyColumns(batch, forward.hidden.whole, rows[:-1], 0, width, 0)
            yield from forward.set_hidden(rows[1:])
        yield from self.logits(model, forward, logits)
