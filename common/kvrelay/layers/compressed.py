"""DeepSeek V4's attention: over a short window of tokens, and over compressed entries of the rest.

There is one head, whose vector is both key and value. Its last dims are rotated, so each output is
rotated back by its own position.
"""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.cache.specs import CacheSpec
from kvrelay.distributed.rank import Rank, times
from kvrelay.layers.compressor import Compressor, Entries, EntryPlaces, store_as_value
from kvrelay.layers.indexer import SELECTED, Indexer
from kvrelay.layers.layer import Forward, KvLayer, ModelPart, ResidualLayer
from kvrelay.layers.rope import Rope
from kvrelay.layers.shape import kv_heads_of, shape_of
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Projection, whole_linear
from kvrelay_kernels.ops import Attend, Matmul, MergeAttended, Op, Rotate, SelectKeys


class _Rotation:
    def __init__(self, config: Any, kind: str) -> None:
        self.rope, self._dims = Rope.from_config(config, kind=kind), config.qk_rope_head_dim

    def op(
        self,
        forward: Forward,
        x: torch.Tensor,
        dims: int,
        norm: NormWeights | None = None,
        **options: Any,
    ) -> Op:
        table, loaded = forward.rotations.table(self.rope, self._dims), forward.weights.norm(norm)
        return Rotate(forward.batch, x, dims, table, loaded, dims - self._dims, True, **options)


class _Compressed(ModelPart):
    """An entry is rotated as the first of its tokens would be."""

    def __init__(self, config: Any, module: str, entries: Entries, *, overlaps: bool) -> None:
        self.entries, self._rotation = entries, _Rotation(config, "compress")
        self._compressor = Compressor(
            f"{module}.ape", entries.rate, entries.dims, overlaps=overlaps
        )
        self._linears = [
            whole_linear(f"{module}.{name}", config.hidden_size, self._compressor.width)
            for name in ("wkv", "wgate")
        ]
        self._norm = NormWeights(entries.dims, config.rms_norm_eps, module=f"{module}.norm")
        self.weights = [*self._linears, *self._compressor.weights, self._norm]
        self.parts = [entries, self._compressor]

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        dims, width = self.entries.dims, self._compressor.width
        x, gates = forward.buffer("to compress", width), forward.buffer("compressor's gates", width)
        yield forward.project(self._linears[0], residual, x)
        yield forward.project(self._linears[1], residual, gates)
        yield self._compressor.op(forward, x, gates, entry := forward.buffer("entry", dims))
        yield self._rotation.op(forward, entry, dims, self._norm, earlier=self.entries.rate - 1)
        yield from self.entries.store(forward, entry)


class _EntryIndexer(Indexer):
    def __init__(self, config: Any, keys: Entries) -> None:
        super().__init__(config, "attn.indexer", keys, config.index_topk)
        self._own = _Compressed(config, "attn.indexer.compressor", keys, overlaps=True)
        self._rotation = _Rotation(config, "compress")
        self.weights, self.parts = [*self.weights, *self._own.weights], [self._own]

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield from self._own.store(forward, residual)

    def rotate(self, forward: Forward, heads: torch.Tensor) -> Iterator[Op]:
        yield self._rotation.op(forward, heads, self._dims)


class CompressedAttention(KvLayer):
    def __init__(self, config: Any, kind: str, places: EntryPlaces) -> None:
        """`kind` is the layer's type. Only the sparse kind has an indexer to choose entries."""
        shape, kv = shape_of(config), kv_heads_of(config)
        hidden, heads, dims, groups = shape.hidden, shape.query_heads, kv.value_dim, config.o_groups
        if groups < 1 or heads % groups or config.sliding_window < 1:
            raise ValueError(
                f"o_groups ({groups}) must divide its heads, and it must have a window"
            )
        self._kv = kv
        self._window = config.sliding_window
        self._by_group = shape._replace(kv_heads=groups)
        self._rotation = _Rotation(config, "main" if kind == "sliding_attention" else "compress")
        self.cache_spec = CacheSpec(self._window if self._window < shape.context else 0)
        self.cache_multiples, self.rope = shape.multiples(kv), self._rotation.rope

        norm = NormWeights(dims, config.rms_norm_eps)
        narrow = config.q_lora_rank
        inner = config.o_lora_rank
        self._vector = whole_linear("attn.wkv", hidden, dims)
        self._norm = norm.named("attn.kv_norm")
        self._query_latent = Linear(["attn.wq_a"], hidden, [Projection(narrow)])
        self._query_norms = norm.named("attn.q_norm", width=narrow), norm
        rows = Projection(heads * dims, lambda rank: times(self._heads(rank), dims))
        self._queries = Linear(["attn.wq_b"], narrow, [rows])
        rows = Projection(groups * inner, self._inner_dims)
        self._of_groups = Linear(["attn.wo_a"], heads // groups * dims, [rows], head_rows=inner)
        self._out = Linear(["attn.wo_b"], groups * inner, [Projection(hidden)])
        self._sinks = FloatTensor("attn.attn_sink", (heads,))

        self._compressed = self._indexer = None
        if kind != "sliding_attention":
            rate, sparse = config.compress_rates[kind], kind == "compressed_sparse_attention"
            entries = places.take(kind, rate, dims)
            self._compressed = _Compressed(config, "attn.compressor", entries, overlaps=sparse)
            if sparse:
                keys = places.take("index key", rate, config.index_head_dim)
                self._indexer = _EntryIndexer(config, keys)
        self.parts = list(filter(None, (self._compressed, self._indexer)))
        self.weights = [self._vector, self._norm, self._query_latent, *self._query_norms]
        self.weights += [self._queries, self._of_groups, self._out, self._sinks]
        self.weights += [each for part in self.parts for each in part.weights]
        self.floats_per_row = heads * (kv.key_dim + 4 * dims) + groups * inner

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        vector = forward.buffer("vector", dims := self._kv.value_dim)
        yield forward.project(self._vector, residual, vector)
        yield self._rotation.op(forward, vector, dims, self._norm)
        yield from store_as_value(forward, forward.places.kv[self], vector, self._kv.key_dim)
        if self._compressed:
            yield from self._compressed.store(forward, residual)
        if self._indexer:
            yield from self._indexer.store(forward, residual)

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield from self.store(forward, residual)
        if self is forward.places.last:
            yield from forward.narrow()
        batch, weights, dims = forward.batch, forward.weights, self._kv.value_dim
        narrow = forward.sharded("query latent", self._queries.inputs)
        width, norm = len(self._heads(forward.rank)) * dims, weights.norms[self._query_norms[0]]
        queries, attended = forward.buffer("queries", width), forward.buffer("attended", width)
        yield forward.project(self._query_latent, residual, narrow.own)
        yield from narrow.gather
        yield Matmul(batch, narrow.whole, weights.matrices[self._queries], queries, norm)
        yield self._rotation.op(forward, queries, dims, self._query_norms[1])
        if self._indexer:
            yield from self._indexer.select(forward, residual, narrow.whole, norm, False)
        yield from self._attend(forward, queries, attended)
        yield self._rotation.op(forward, attended, dims, inverse=True)
        inner = forward.sharded("groups", self._inner_dims)
        yield from forward.by_head(attended, self._of_groups, inner.own)
        yield from forward.add_output(inner, self._out, residual)

    def _attend(self, forward: Forward, queries: torch.Tensor, out: torch.Tensor) -> Iterator[Op]:
        batch, own, (_, unused, dims) = forward.batch, self._heads(forward.rank), self._kv
        zeros, heads = forward.buffer("no queries", len(own) * unused), len(own)
        logs, sinks = forward.buffer("log totals", heads), forward.weights.tensors[self._sinks]
        options: dict[str, Any] = {
            "skips_first": self.skips_first,
            "sinks": sinks[own.start : own.stop],
        }
        shared = heads, zeros, dims**-0.5
        place = forward.places.kv[self]
        yield Attend(
            batch,
            place,
            *shared,
            out,
            self._window,
            latent_queries=queries,
            log_totals=logs,
            **options,
        )
        if not self._compressed:
            return
        place = self._compressed.entries.place(forward)
        if self._indexer:
            selected = forward.kept.pop(SELECTED)
        else:
            every = max(batch.max_context // place.rate, 1)
            selected = forward.buffer(SELECTED, SelectKeys.width_for(every))
            yield SelectKeys(batch, place, 0, None, None, every, selected)
        more = forward.buffer("of entries", heads * dims)
        more_logs = forward.buffer("their logs", heads)
        yield Attend(
            batch,
            place,
            *shared,
            more,
            latent_queries=queries,
            selected=selected,
            log_totals=more_logs,
        )
        yield MergeAttended(batch, more, more_logs, out, logs)

    def _heads(self, rank: Rank) -> range:
        """Ranks divide the groups of the output projection, or repeat them if there are too few."""
        shape = self._by_group
        return times(rank.heads(shape).kv, shape.query_heads // shape.kv_heads)

    def _inner_dims(self, rank: Rank) -> range:
        return times(rank.heads(self._by_group).kv, self._of_groups.head_rows)
