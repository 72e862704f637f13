"""Causal attention over the paged KV cache, with grouped queries and an optional sliding window."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvrelay.cache.specs import CacheSpec
from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Heads, Rank, times
from kvrelay.layers.layer import AHEAD, Forward, KvLayer, Layer, ResidualLayer
from kvrelay.layers.rope import QueryScaling, Rope
from kvrelay.layers.shape import KvHeads, Shape, kv_heads_of, shape_of
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Projection, present, split_rows
from kvrelay_kernels.ops import Activation, Attend, CopyColumns, Op, RopeStore, Rotate, Sight

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def window_of(config: Any, layer: int) -> int:
    """The config's sliding window, unless its `layer_types` give this layer full attention."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0


class Attention(KvLayer):
    rope: Rope

    def __init__(
        self,
        config: Any,
        rope: Rope,
        *,
        kv: KvHeads | None = None,
        blocks_of: Shape | None = None,
        window: int = 0,
        sight: Sight = Sight.SLIDING,
        sees_ahead: bool = False,
        scale: float | None = None,
        query_scaling: QueryScaling | None = None,
        cap: float | None = None,
        sinks: str = "",
        value_scale: float = 1,
        bias: bool = False,
        out_bias: bool | None = None,
        head_norm: NormWeights | None = None,
        head_norms: Sequence[str] = QK_NORMS,
        gated: bool = False,
        qkv: Sequence[str] = QKV,
        out: str = "self_attn.o_proj",
        transposed: bool = False,
    ) -> None:
        """`kv` overrides the config's KV heads. For a drafter's layer, `blocks_of` is the shape of
        the model whose pool it uses. `Attend` describes the options from `window` to `sinks`.

        `head_norms` name a norm like `head_norm` for each query and key head, and perhaps a third
        for values. If `gated`, each stored query head is followed by a gate, whose sigmoid scales
        its output. `value_scale` needs an output projection with no bias. With `sees_ahead`, an
        image's tokens attend to each other both ways.
        """
        shape = self.shape = (blocks_of or shape_of(config))._replace(
            query_heads=config.num_attention_heads
        )
        kv = self.kv = kv or kv_heads_of(config)
        heads, order = shape.query_heads, rope.dim_order(kv.key_dim)
        if heads % kv.total:
            raise ValueError(f"{kv.total} KV heads do not divide {heads} query heads")
        self.rope, self._query_scaling, self._value_scale = rope, query_scaling, value_scale
        self._sees_ahead = sees_ahead
        self._scale = kv.key_dim**-0.5 if scale is None else scale
        self._options: dict[str, Any] = {"window": window, "sight": sight, "cap": cap or 0}
        # A chunk is kept as a window of its size, which always covers it.
        self.cache_spec = CacheSpec(window if window < shape.context else 0)
        self.cache_multiples = shape.multiples(kv)
        self.floats_per_row = (heads + kv.total) * (kv.key_dim + kv.value_dim)
        queries = Projection(heads * kv.key_dim, self._query_dims, order)
        keys = Projection(kv.total * kv.key_dim, self._key_dims, order)
        values = Projection(kv.total * kv.value_dim, self._value_dims)
        self.gate = None
        if gated:
            of_queries, of_gates = split_rows(kv.key_dim, kv.value_dim, repeats=heads)
            gates = Projection(heads * kv.value_dim, self._output_dims, part_of=of_gates)
            self.gate = Linear(qkv[:1], shape.hidden, [gates], bias)
            queries = queries._replace(part_of=of_queries)
        self.qkv = Linear(
            qkv, shape.hidden, [queries, keys, values], bias, transposed=transposed, int4_bits=5
        )
        out_bias = bias if out_bias is None else out_bias
        self.out = Linear(
            [out], heads * kv.value_dim, [Projection(shape.hidden)], out_bias, transposed=transposed
        )
        self.head_norms = [
            head_norm.named(name, width=width, order=own_order)
            for name, (width, own_order) in zip(
                head_norms, [(kv.key_dim, order)] * 2 + [(kv.value_dim, [])], strict=False
            )
            if head_norm
        ]
        self.sinks = FloatTensor(sinks, (heads,)) if sinks else None
        optional = present(self.gate, self.sinks)
        self.weights = [self.qkv, self.out, *self.head_norms, *optional]

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield from self.store(forward, residual)
        qkv = yield from forward.after_cache_write(
            self, self._qkv(forward), lambda: self._qkv(forward)
        )
        yield from self._attend(forward, residual, qkv, self)

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        qkv, heads = self._qkv(forward), len(self._heads(forward.rank).query)
        yield from self._project(forward, residual, qkv)
        norms = [forward.weights.norms[each] for each in self.head_norms]
        table = forward.rotations.table_or_none(self.rope, self.kv.key_dim)
        pair = (norms[0], norms[1]) if norms else None
        yield RopeStore(forward.batch, forward.places.kv[self], heads, qkv, table, pair, *norms[2:])

    def _attend(
        self, forward: Forward, residual: ResidualLayer, queries: torch.Tensor, source: Layer
    ) -> Iterator[Op]:
        batch, heads, scaling = forward.batch, self._heads(forward.rank).query, self._query_scaling
        attended = forward.sharded("attended", self._output_dims)
        sinks = forward.weights.tensor(self.sinks)
        yield Attend(
            batch,
            forward.places.kv[source],
            len(heads),
            queries,
            self._scale,
            attended.own,
            skips_first=self.skips_first,
            sinks=None if sinks is None else sinks[heads.start : heads.stop],
            query_scales=forward.once(scaling, lambda: scaling.table(batch)) if scaling else None,
            ahead=forward.kept.get(AHEAD) if self._sees_ahead else None,
            **self._options,
        )
        if self.gate:
            yield forward.project(
                self.gate, residual, attended.own, activation=Activation.SIGMOID, multiply=True
            )
        scaled = residual._replace(scale=residual.scale * self._value_scale)
        yield from self._project_out(forward, scaled, attended)

    def _project_out(
        self, forward: Forward, residual: ResidualLayer, attended: Sharded
    ) -> Iterator[Op]:
        yield from forward.add_output(attended, self.out, residual)

    def _qkv(self, forward: Forward) -> torch.Tensor:
        parts = self._query_dims, self._key_dims, self._value_dims
        return forward.buffer("qkv", sum(len(dims(forward.rank)) for dims in parts))

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        yield forward.project(self.qkv, residual, qkv)

    def _heads(self, rank: Rank) -> Heads:
        """If the layer has several KV heads for each of the pool's, a rank takes all of those and
        all of their query heads, even if another rank replicates them.
        """
        heads, each = rank.heads(self.shape), self.cache_multiples[0]
        if each == 1:
            return heads
        group = self.shape.query_heads // self.shape.kv_heads
        return Heads(times(heads.kv, group), times(heads.kv, each))

    def _query_dims(self, rank: Rank) -> range:
        return times(self._heads(rank).query, self.kv.key_dim)

    def _key_dims(self, rank: Rank) -> range:
        return times(self._heads(rank).kv, self.kv.key_dim)

    def _value_dims(self, rank: Rank) -> range:
        return times(self._heads(rank).kv, self.kv.value_dim)

    def _output_dims(self, rank: Rank) -> range:
        return times(self._heads(rank).query, self.kv.value_dim)


class SharedKvAttention(Attention):
    """Has queries only, and attends to the keys and values that an earlier layer cached."""

    def __init__(self, config: Any, rope: Rope, source: Attention, **options: Any) -> None:
        super().__init__(config, rope, **options)
        self.reads_cache_of = self._source = source
        self.cache_spec = None
        self._queries = Linear(QKV[:1], self.shape.hidden, self.qkv.projections[:1], self.qkv.bias)
        self.weights = [self._queries, self.out, self.head_norms[0]]

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        queries = forward.buffer("queries", len(self._query_dims(forward.rank)))
        table = forward.rotations.table(self.rope, self.kv.key_dim)
        yield forward.project(self._queries, residual, queries)
        yield Rotate(
            forward.batch,
            queries,
            self.kv.key_dim,
            table,
            forward.weights.norms[self.head_norms[0]],
        )
        yield from self._attend(forward, residual, queries, self._source)


class FullQkNormAttention(Attention):
    """Norms all of a token's query heads together, and all of its key heads.

    Each norm needs every rank's columns, so queries and keys are projected apart and gathered.
    """

    def __init__(self, config: Any, rope: Rope, norm: NormWeights, **options: Any) -> None:
        super().__init__(config, rope, **options)
        self._linears, self._norms = [], list[NormWeights | None]()
        for name, part, norm_name in zip(QKV, self.qkv.projections, (*QK_NORMS, ""), strict=True):
            heads = range(0, part.outputs, self.kv.key_dim)
            order = [head + dim for head in heads for dim in part.order]
            whole = norm.named(norm_name, width=part.outputs, order=order)
            self._norms.append(whole if norm_name else None)
            rows = Projection(part.outputs, order=part.order)
            self._linears.append(Linear([name], self.shape.hidden, [rows], self.qkv.bias))
        self.weights = [*self._linears, self.out, *filter(None, self._norms)]
        self.floats_per_row *= 2

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        at, own_rows = 0, (self._query_dims, self._key_dims, self._value_dims)
        for linear, spec, rows_of in zip(self._linears, self._norms, own_rows, strict=True):
            x = forward.sharded("projected", linear.projections[0].outputs)
            own = rows_of(forward.rank)
            yield forward.project(linear, residual, x.own)
            yield from x.gather
            norm = forward.weights.norm(spec)
            yield CopyColumns(forward.batch, x.whole, qkv, own.start, len(own), at, norm)
            at += len(own)
