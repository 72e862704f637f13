"""Attention and a feed-forward whose projections each clamp their input and their output."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.attention import QKV, Attention
from kvrelay.layers.feed_forward import activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import FloatTensor, Linear, Projection, WeightSpec
from kvrelay.vision.tower import Sizes
from kvrelay_kernels.ops import CopyColumns, MapColumns, Matmul, Op

_BOUNDS = "input_min", "input_max", "output_min", "output_max"


class ClippedLinear:
    def __init__(self, module: str, inputs: int, outputs: Projection, clips: bool) -> None:
        """Unless it `clips`, the checkpoint has no bounds."""
        self.outputs = outputs.outputs
        self._linear = Linear([f"{module}.linear"], inputs, [outputs])
        self._bounds = [FloatTensor(f"{module}.{name}", ()) for name in _BOUNDS if clips]
        self.weights: list[WeightSpec] = [self._linear, *self._bounds]

    def ops(
        self, forward: Forward, x: torch.Tensor, out: torch.Tensor, **options: Any
    ) -> Iterator[Op]:
        """`options` are those of the `MapColumns` that writes `out`."""
        batch, weights, inputs = forward.batch, forward.weights, x.shape[1]
        bounds = [float(weights.tensors[each]) for each in self._bounds]
        low, high, out_low, out_high = bounds or [-math.inf, math.inf] * 2
        clamped, y = forward.buffer("clamped", inputs), forward.buffer("projected", self.outputs)
        yield MapColumns(batch, x, clamped, 0, inputs, low=low, high=high)
        yield Matmul(batch, clamped, weights.matrices[self._linear], y)
        yield MapColumns(batch, y, out, 0, self.outputs, low=out_low, high=out_high, **options)


class ClippedAttention(Attention):
    """For one rank, between an input norm and an output norm."""

    def __init__(self, sizes: Sizes, rope: Rope, clips: bool, **options: Any) -> None:
        super().__init__(sizes, rope, **options)
        parts = zip(QKV, self.qkv.projections, strict=True)
        self._inputs = [ClippedLinear(name, sizes.hidden_size, part, clips) for name, part in parts]
        self._output = ClippedLinear(
            "self_attn.o_proj", self.out.inputs, Projection(sizes.hidden_size), clips
        )
        self.weights = [
            *self.head_norms,
            *(w for each in (*self._inputs, self._output) for w in each.weights),
        ]

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        yield (norm := _norm_input(forward, residual))
        at = 0
        for each in self._inputs:
            yield from each.ops(forward, norm.out, qkv, at=at)
            at += each.outputs

    def _project_out(
        self, forward: Forward, residual: ResidualLayer, attended: Sharded
    ) -> Iterator[Op]:
        yield from self._output.ops(forward, attended.whole, forward.output(residual).whole)


class ClippedMlp(Layer):
    """The same holds for this."""

    def __init__(self, sizes: Sizes, activation: str, clips: bool) -> None:
        hidden, inner = sizes.hidden_size, sizes.intermediate_size
        self._activation = activation_named(activation)
        self._gate, self._up = (
            ClippedLinear(f"mlp.{name}_proj", hidden, Projection(inner), clips)
            for name in ("gate", "up")
        )
        self._down = ClippedLinear("mlp.down_proj", inner, Projection(hidden), clips)
        self.weights = [*self._gate.weights, *self._up.weights, *self._down.weights]
        self.floats_per_row = 3 * inner

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        inner = forward.buffer("inner", self._up.outputs)
        yield (norm := _norm_input(forward, residual))
        yield from self._gate.ops(forward, norm.out, inner, activation=self._activation)
        yield from self._up.ops(forward, norm.out, inner, multiply=True)
        yield from self._down.ops(forward, inner, forward.output(residual).whole)


def _norm_input(forward: Forward, residual: ResidualLayer) -> CopyColumns:
    hidden, norm = forward.hidden.whole, forward.weights.norm(residual.input_norm)
    width = hidden.shape[1]
    return CopyColumns(forward.batch, hidden, forward.buffer("normed", width), 0, width, 0, norm)
