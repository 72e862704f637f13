"""The Llama architecture: one rank's slice of its weights, and the ops of one step."""

from dataclasses import dataclass

import torch

from kvrelay.engine.architecture import Architecture
from kvrelay.engine.collectives import Sliced
from kvrelay.engine.rank import Rank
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
    def __init__(self, shape: Architecture, rank: Rank, layer: _Layer, batch: Batch) -> None:
        ranks = rank.all()
        self.batch = batch
        self.qkv = resident_zeros((batch.max_rows, layer.qkv.outputs), torch.float32, batch.device)
        self.hidden = Sliced(batch, rank, [each.share(shape.hidden) for each in ranks])
        self.attended = Sliced(batch, rank, [_dims(shape, r.heads(shape).query) for r in ranks])
        self.gated = Sliced(batch, rank, [each.share(shape.intermediate) for each in ranks])


class Llama:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        kernels: Kernels,
        dtype: torch.dtype,
        rank: Rank,
    ) -> None:
        self.architecture, self._rank = shape, rank
        hidden, inner, heads = shape.hidden, shape.intermediate, rank.heads(shape)
        queries = shape.query_heads * shape.head_dim, _dims(shape, heads.query)
        keys = shape.kv_heads * shape.head_dim, _dims(shape, heads.kv)
        residual, gates = (hidden, rank.share(hidden)), (inner, rank.share(inner))

        def norm(name: str) -> RmsNorm:
            weight = weights.read(f"{name}.weight", hidden)
            return RmsNorm(weight.to(kernels.device, torch.float32, copy=True), shape.norm_epsilon)

        def linear(prefix: str, inputs: int, bias: bool, **outputs: tuple[int, range]) -> Matrix:
            """Several projections of one input, stacked. Each gives its rows, and our share."""

            def stack(kind: str, *columns: int) -> torch.Tensor:
                parts = [
                    weights.read(f"{prefix}.{name}_proj.{kind}", rows, *columns, rows=own)
                    for name, (rows, own) in outputs.items()
                ]
                return torch.cat(parts) if len(parts) > 1 else parts[0]

            weight, biases = stack("weight", inputs), stack("bias") if bias else None
            return kernels.pack(weight, biases, gated="gate" in outputs, dtype=dtype)

        def layer(name: str) -> _Layer:
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            return _Layer(
                norm(f"{name}.input_layernorm"),
                linear(attention, hidden, shape.attention_bias, q=queries, k=keys, v=keys),
                linear(attention, queries[0], shape.attention_bias, o=residual),
                norm(f"{name}.post_attention_layernorm"),
                linear(mlp, hidden, shape.mlp_bias, gate=gates, up=gates),
                linear(mlp, inner, shape.mlp_bias, down=residual),
            )

        def table(name: str) -> torch.Tensor:
            return weights.read(name, shape.vocabulary, hidden, rows=rank.share(shape.vocabulary))

        self._layers = [layer(f"model.layers.{index}") for index in range(shape.layers)]
        self._final_norm = norm("model.norm")
        embeddings = table("model.embed_tokens.weight")
        self._embeddings = self._head = kernels.pack(embeddings, dtype=dtype)
        if "lm_head.weight" in weights or not shape.tied_embeddings:
            head = table("lm_head.weight")
            if not torch.equal(head, embeddings):
                self._head = kernels.pack(head, dtype=dtype)

    def step_ops(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> list[Op]:
        """`outputs` holds those rows of `batch` whose logits are wanted."""
        shape, rank = self.architecture, self._rank
        heads, scale = len(rank.heads(shape).query), shape.head_dim**-0.5
        rotations = rotation_table(shape.rope, shape.head_dim, batch.max_context).to(batch.device)
        tokens = [each.share(shape.vocabulary) for each in rank.all()]
        x = _Activations(shape, rank, self._layers[0], batch)
        embed = Embed(batch, self._embeddings, x.hidden.whole, tokens[rank.number].start)
        ops: list[Op] = [embed, *x.hidden.merge]
        for index, layer in enumerate(self._layers):
            ops += [
                Matmul(batch, x.hidden.whole, layer.qkv, x.qkv, layer.attention_norm),
                RopeStore(batch, index, heads, x.qkv, rotations),
            ]
            if layer is self._layers[-1]:  # All KV is stored, so only the outputs' rows go on.
                every, x = x, _Activations(shape, rank, layer, outputs)
                ops += [
                    SelectRows(outputs, every.hidden.own, x.hidden.own),
                    SelectRows(outputs, every.qkv, x.qkv),
                ]
            ops += [
                Attend(x.batch, index, heads, x.qkv, scale, x.attended.own),
                *x.attended.gather,
                Matmul(
                    x.batch, x.attended.whole, layer.attention_out, x.hidden.own, accumulate=True
                ),
                *x.hidden.gather,
                Matmul(x.batch, x.hidden.whole, layer.gate_up, x.gated.own, layer.mlp_norm),
                *x.gated.gather,
                Matmul(x.batch, x.gated.whole, layer.down, x.hidden.own, accumulate=True),
                *x.hidden.gather,
            ]
        scores = Sliced(outputs, rank, tokens, logits)
        head = Matmul(outputs, x.hidden.whole, self._head, scores.own, self._final_norm)
        return [*ops, head, *scores.gather]


def _dims(shape: Architecture, heads: range) -> range:
    return range(heads.start * shape.head_dim, heads.stop * shape.head_dim)
