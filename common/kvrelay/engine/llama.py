"""The Llama architecture: its weights, and the ops of one step."""

from dataclasses import dataclass

import torch

from kvrelay.engine.architecture import Architecture
from kvrelay.engine.rope import rotation_table
from kvrelay.engine.weights import Weights
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import (
    Attend,
    Embed,
    Kernels,
    Matmul,
    Matrix,
    Op,
    RmsNorm,
    RopeStore,
    SelectRows,
)


@dataclass(frozen=True)
class _Layer:
    attention_norm: RmsNorm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: RmsNorm
    gate_up: Matrix
    down: Matrix


class _Activations:
    def __init__(self, layer: _Layer, batch: Batch) -> None:
        self.batch = batch
        self.hidden, self.qkv, self.attended, self.gated = (
            resident_zeros((batch.max_rows, width), torch.float32)
            for width in (
                layer.qkv.inputs,
                layer.qkv.outputs,
                layer.attention_out.inputs,
                layer.down.inputs,
            )
        )


class Llama:
    def __init__(
        self, architecture: Architecture, weights: Weights, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self.architecture = shape = architecture
        hidden, inner = shape.hidden, shape.intermediate
        queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim

        def norm(name: str) -> RmsNorm:
            weight = weights.read(f"{name}.weight", hidden).to(torch.float32, copy=True)
            return RmsNorm(weight, shape.norm_epsilon)

        def linear(prefix: str, inputs: int, bias: bool, **outputs: int) -> Matrix:
            """Several projections of one input, stacked into one matrix."""
            parts = [(f"{prefix}.{name}_proj", rows) for name, rows in outputs.items()]
            weight = torch.cat([weights.read(f"{n}.weight", rows, inputs) for n, rows in parts])
            biases = (
                torch.cat([weights.read(f"{n}.bias", rows) for n, rows in parts]) if bias else None
            )
            return kernels.pack(weight, biases, gated="gate" in outputs, dtype=dtype)

        def layer(name: str) -> _Layer:
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            return _Layer(
                norm(f"{name}.input_layernorm"),
                linear(attention, hidden, shape.attention_bias, q=queries, k=keys, v=keys),
                linear(attention, queries, shape.attention_bias, o=hidden),
                norm(f"{name}.post_attention_layernorm"),
                linear(mlp, hidden, shape.mlp_bias, gate=inner, up=inner),
                linear(mlp, inner, shape.mlp_bias, down=hidden),
            )

        self._layers = [layer(f"model.layers.{index}") for index in range(shape.layers)]
        self._final_norm = norm("model.norm")
        embeddings = weights.read("model.embed_tokens.weight", shape.vocabulary, hidden)
        self._embeddings = self._head = kernels.pack(embeddings, dtype=dtype)
        if "lm_head.weight" in weights or not shape.tied_embeddings:
            head = weights.read("lm_head.weight", shape.vocabulary, hidden)
            if not torch.equal(head, embeddings):
                self._head = kernels.pack(head, dtype=dtype)

    def step_ops(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> list[Op]:
        """`outputs` holds those rows of `batch` whose logits are wanted."""
        shape = self.architecture
        heads, scale = shape.query_heads, shape.head_dim**-0.5
        rotations = rotation_table(shape.rope, shape.head_dim, batch.max_context)
        x = _Activations(self._layers[0], batch)
        ops: list[Op] = [Embed(batch, self._embeddings, x.hidden)]
        for index, layer in enumerate(self._layers):
            ops += [
                Matmul(batch, x.hidden, layer.qkv, x.qkv, layer.attention_norm),
                RopeStore(batch, index, heads, x.qkv, rotations),
            ]
            if layer is self._layers[-1]:  # All KV is stored, so only the outputs' rows go on.
                whole, x = x, _Activations(layer, outputs)
                ops += [
                    SelectRows(outputs, whole.hidden, x.hidden),
                    SelectRows(outputs, whole.qkv, x.qkv),
                ]
            ops += [
                Attend(x.batch, index, heads, x.qkv, scale, x.attended),
                Matmul(x.batch, x.attended, layer.attention_out, x.hidden, accumulate=True),
                Matmul(x.batch, x.hidden, layer.gate_up, x.gated, layer.mlp_norm),
                Matmul(x.batch, x.gated, layer.down, x.hidden, accumulate=True),
            ]
        return [*ops, Matmul(outputs, x.hidden, self._head, logits, self._final_norm)]
