"""The indexer of sparse attention: a cheap attention that picks the positions for the real one.

Every rank runs all of it. The models' constant factors on its scores are left out, since they
change no choice.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.layers.compressor import Compressor, Entries, EntryPlaces
from kvrelay.layers.layer import Forward, ModelPart, ResidualLayer
from kvrelay.layers.rope import Rope
from kvrelay.layers.weights import NormWeights, whole_linear
from kvrelay_kernels.ops import CopyColumns, Matmul, Norm, Op, Rotate, SelectKeys

SELECTED = "selected"  # Its result's name in `Forward.kept`.


class Indexer(ModelPart, ABC):
    whole_groups = False
    """As in `SelectKeys`."""

    def __init__(self, config: Any, module: str, keys: Entries, top_k: int) -> None:
        heads, dims = self._heads, self._dims = config.index_n_heads, config.index_head_dim
        if min(heads, top_k) < 1 or dims < config.qk_rope_head_dim:
            raise ValueError("its indexer has no heads, selects nothing, or is too narrow for RoPE")
        self._keys, self._top_k = keys, top_k
        self._queries = whole_linear(f"{module}.wq_b", config.q_lora_rank, heads * dims)
        self._head_weights = whole_linear(f"{module}.weights_proj", config.hidden_size, heads)
        self.weights, self.parts = [self._queries, self._head_weights], [keys]
        self.floats_per_row = (heads + 8) * dims + config.index_topk

    @abstractmethod
    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]: ...

    def rotate(self, forward: Forward, heads: torch.Tensor) -> Iterator[Op]:
        yield from ()

    def select(
        self,
        forward: Forward,
        residual: ResidualLayer,
        x: torch.Tensor,
        norm: Norm | None,
        skips_first: bool,
    ) -> Iterator[Op]:
        """Its queries are a projection of norm(x). A skipped position takes no place."""
        batch, place, heads = forward.batch, self._keys.place(forward), self._heads
        queries = forward.buffer("index queries", heads * self._dims)
        weights, top_k = forward.buffer("index weights", heads), self._top_k + skips_first
        width = SelectKeys.width_for(top_k, place.rate if self.whole_groups else 1)
        out = forward.kept[SELECTED] = forward.buffer(SELECTED, width)
        yield Matmul(batch, x, forward.weights.matrices[self._queries], queries, norm)
        yield from self.rotate(forward, queries)
        yield forward.project(self._head_weights, residual, weights)
        yield SelectKeys(
            batch, place, heads, queries, weights, top_k, out, skips_first, self.whole_groups
        )


class TokenIndexer(Indexer):
    """Has a key for each token, or for each `pooled` of them, which it then selects together."""

    whole_groups = True

    def __init__(
        self,
        config: Any,
        places: EntryPlaces,
        rope: Rope | None,
        pooled: int = 0,
        *,
        first_alone: bool = False,
    ) -> None:
        """`first_alone` is for a layer that skips position 0, and so pools from position 1 on."""
        module, dims, rate = "self_attn.indexer", config.index_head_dim, max(pooled, 1)
        keys = places.take("index key", rate, dims, first_alone=first_alone)
        super().__init__(config, module, keys, config.index_topk // rate)
        self._rope, self._rotated_dims = rope, config.qk_rope_head_dim
        self._key = whole_linear(f"{module}.wk", config.hidden_size, dims)
        self._norm = NormWeights(dims, 1e-6, bias=True, module=f"{module}.k_norm")
        self.weights, self._pooling = [*self.weights, self._key, self._norm], None
        if pooled:
            name = f"{module}.index_kpool_compress"
            gate = whole_linear(f"{name}_gate", config.hidden_size, dims, suffix="")
            compressor = Compressor(f"{name}_ape", rate, dims, lead=keys.lead)
            self._pooling = gate, compressor
            self.weights += [gate, *compressor.weights]
            self.parts = [*self.parts, compressor]

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        raw, key = (forward.buffer(name, self._dims) for name in ("raw index key", "index key"))
        yield forward.project(self._key, residual, raw)
        yield CopyColumns(
            forward.batch, raw, key, 0, self._dims, 0, forward.weights.norms[self._norm]
        )
        yield from self.rotate(forward, key)
        if self._pooling:
            (gate, compressor), pooled = self._pooling, forward.buffer("pooled key", self._dims)
            yield forward.project(gate, residual, raw)
            yield compressor.op(forward, key, raw, pooled)
            key = pooled
        yield from self._keys.store(forward, key)

    def rotate(self, forward: Forward, heads: torch.Tensor) -> Iterator[Op]:
        if rope := self._rope:
            table = forward.rotations.table(rope, self._rotated_dims)
            yield Rotate(forward.batch, heads, self._dims, table, interleaved=rope.interleaved)
