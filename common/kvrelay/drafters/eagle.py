"""EAGLE-3: one block that reads three of the model's hidden states, and then its own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kvrelay.drafters.attention import DrafterAttention, window_in
from kvrelay.drafters.previous import Previous, only_attention
from kvrelay.drafters.trained import PREFIX, Taps, Trained, TrainedDrafter
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.decoder import TAPPED, Decoder
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Forward, ResidualLayer
from kvrelay.layers.shape import Shape
from kvrelay.layers.weights import present, rms_norm
from kvrelay_kernels.ops import CopyColumns, Matmul, Op

_JOINED = "joined"


class About(Trained):
    eagle_aux_hidden_state_layer_ids: Taps | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = False


class _WideAttention(DrafterAttention):
    """Its input is the embedding and the hidden state, side by side."""

    def __init__(self, config: Any, pool: Shape) -> None:
        norm = rms_norm(config) if config.model_type == "qwen3" else None
        super().__init__(config, pool, window=window_in(config, 0), head_norm=norm)
        self.qkv = replace(self.qkv, inputs=2 * config.hidden_size)
        self.weights = [self.qkv, self.out, *self.head_norms]

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        joined = forward.buffer(_JOINED, self.qkv.inputs)
        yield Matmul(forward.batch, joined, forward.weights.matrices[self.qkv], qkv)


class Eagle(TrainedDrafter):
    def __init__(
        self, about: About, config: Any, model: Decoder, has: Callable[[str], bool]
    ) -> None:
        if config.num_hidden_layers != 1:
            raise ValueError(f"it has {config.num_hidden_layers} layers, where one is served")
        usual = [2, model.shape.layers // 2, max(model.shape.layers - 3, 0)]
        super().__init__(about, config, about.eagle_aux_hidden_state_layer_ids or usual, model, has)
        module, named, self._about = f"{PREFIX}layers.0", self.norm.named, about
        layers = _WideAttention(config, model.shape), Mlp(config)
        self.blocks = BlockForm(self.norm, ("", "post_attention_layernorm")).blocks(
            {module: layers}
        )
        self._attention = only_attention(self.blocks)
        self._previous = Previous(model.shape, model.shape.hidden)
        self._norms = [named(f"{module}.{name}") for name in ("input_layernorm", "hidden_norm")]
        whole = named(f"{PREFIX}input_norm", width=self.fuse.inputs)
        self._whole_norm = whole if about.norm_before_fc else None
        self._tap_norms = [
            named(f"{PREFIX}fc_norm.{n}") for n in range(len(self.taps) * about.fc_norm)
        ]
        own = replace(model.embeddings, modules=[f"{PREFIX}embed_tokens"])
        self._embeddings = own if about.embed_requires_grad else None
        optional = present(self._whole_norm, self._embeddings)
        self.weights = [*self.weights, *self._norms, *self._tap_norms, *optional]
        self.parts = [self._previous]

    def fill(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        side, tapped, width = forward.another(), forward.kept[TAPPED], model.shape.hidden
        for at, norm in zip(range(0, self.fuse.inputs, width), self._tap_norms, strict=False):
            yield CopyColumns(side.batch, tapped, side.hidden.whole, at, width, 0)
            yield CopyColumns(
                side.batch, side.hidden.whole, tapped, 0, width, at, side.weights.norms[norm]
            )
        yield from self.fused(side, tapped, self._whole_norm)
        yield from self._previous.exchange(side, side.hidden.whole)
        yield from self._begin(model, side)
        yield from self._attention.store(side)

    def draft(self, model: Decoder, forward: Forward, logits: torch.Tensor) -> Iterator[Op]:
        yield from self._previous.fetch(forward)
        yield from self._begin(model, forward)
        norm = self._norms[1] if self._about.norm_before_residual else None
        yield from forward.set_hidden(self._previous.rows(forward).whole, norm)
        for residual in self.blocks[0].residuals:
            yield from residual.ops(forward)
        norm = self.final_norm if self._about.norm_output else None
        yield from self._previous.exchange(forward, forward.hidden.whole, norm)
        yield from self.logits(model, forward, logits)

    def _begin(self, model: Decoder, forward: Forward) -> Iterator[Op]:
        joined = forward.buffer(_JOINED, 2 * model.shape.hidden)
        yield from forward.embed(self._embeddings or model.embeddings, forward.hidden, 1)
        yield from self._previous.join(forward, self._norms, joined)
