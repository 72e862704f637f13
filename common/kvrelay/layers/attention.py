"""Causal attention over the paged KV cache, with grouped queries and an optional sliding window."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from kvrelay.cache.specs import CacheSpec
from kvrelay.distributed.rank import Rank
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.rope import Rope
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import Linear, NormWeights, Projection, split_rows
from kvrelay_kernels.ops import Activation, Attend, CopyColumns, Op, RopeStore

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def window_of(config: Any, layer: int) -> int:
    """The config's sliding window, unless its `layer_types` give this layer full attention."""
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[layer] == "sliding_attention"
    return (config.sliding_window or 0) if slides else 0


class Attention(Layer):
    rope: Rope
    skips_first = False
    """Whether position 0 is hidden from every query."""

    def __init__(
        self,
        config: Any,
        rope: Rope,
        *,
        window: int = 0,
        scale: float | None = None,
        cap: float | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        head_norm: NormWeights | None = None,
        head_norms: Sequence[str] = QK_NORMS,
        gated: bool = False,
        qkv: Sequence[str] = QKV,
        out: str = "self_attn.o_proj",
        transposed: bool = False,
    ) -> None:
        """`cap` is the scores' soft cap. Each query and key head gets a norm like `head_norm`.

        If `gated`, each stored query head is followed by a gate, whose sigmoid scales its output.
        """
        shape = self.shape = shape_of(config)
        dims, order = shape.head_dim, rope.dim_order(shape.head_dim)
        self.rope, self.window, self.cap = rope, window, cap or 0
        self.scale = dims**-0.5 if scale is None else scale
        self.cache_spec = CacheSpec(window if window < shape.context else 0)
        self.floats_per_row = 2 * (shape.query_heads + shape.kv_heads) * dims
        queries = Projection(shape.query_heads * dims, self._query_dims, order)
        keys = Projection(shape.kv_heads * dims, self._kv_dims, order)
        self.gate = None
        if gated:
            of_queries, of_gates = split_rows(dims, dims, repeats=shape.query_heads)
            gates = Projection(queries.outputs, self._query_dims, part_of=of_gates)
            self.gate = Linear(qkv[:1], shape.hidden, [gates], bias)
            queries = queries._replace(part_of=of_queries)
        parts = [queries, keys, keys._replace(order=())]
        self.qkv = Linear(qkv, shape.hidden, parts, bias, transposed=transposed)
        out_bias = bias if out_bias is None else out_bias
        self.out = Linear(
            [out], queries.outputs, [Projection(shape.hidden)], out_bias, transposed=transposed
        )
        self.head_norms = [
            head_norm.named(name, width=dims, order=order) for name in head_norms if head_norm
        ]
        self.weights = [self.qkv, self.out, *self.head_norms, *filter(None, [self.gate])]

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        every = yield from self.store(forward, residual)
        qkv = yield from forward.after_cache_write(
            self, every, lambda: forward.buffer("qkv", every.shape[1])
        )
        attended, place = forward.sharded("attended", self._query_dims), forward.places.kv[self]
        heads, options = self._heads(forward), (self.window, self.cap, self.skips_first)
        yield Attend(forward.batch, place, heads, qkv, self.scale, attended.own, *options)
        if self.gate:
            yield forward.project(
                self.gate, residual, attended.own, activation=Activation.SIGMOID, multiply=True
            )
        yield from forward.add_output(attended, self.out, residual)

    def store(self, forward: Forward, residual: ResidualLayer) -> Generator[Op, None, torch.Tensor]:
        """Puts the rows' keys and values in the cache, and returns the buffer of their queries."""
        queries, keys = len(self._query_dims(forward.rank)), len(self._kv_dims(forward.rank))
        qkv, place = forward.buffer("qkv", queries + 2 * keys), forward.places.kv[self]
        yield from self._project(forward, residual, qkv)
        norms = [forward.weights.norms[each] for each in self.head_norms]
        table = forward.rotations.table(self.rope, self.shape.head_dim)
        pair = (norms[0], norms[1]) if norms else None
        yield RopeStore(forward.batch, place, self._heads(forward), qkv, table, pair)
        return qkv

    def _heads(self, forward: Forward) -> int:
        return len(forward.rank.heads(self.shape).query)

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        yield forward.project(self.qkv, residual, qkv)

    def _query_dims(self, rank: Rank) -> range:
        return self._rows_of(rank.heads(self.shape).query)

    def _kv_dims(self, rank: Rank) -> range:
        return self._rows_of(rank.heads(self.shape).kv)

    def _rows_of(self, heads: range) -> range:
        return range(heads.start * self.shape.head_dim, heads.stop * self.shape.head_dim)


class FullQkNormAttention(Attention):
    """Norms all of a token's query heads together, and all of its key heads.

    Each norm needs every rank's columns, so queries and keys are projected apart and gathered.
    """

    def __init__(self, config: Any, rope: Rope, norm: NormWeights, **options: Any) -> None:
        super().__init__(config, rope, **options)
        self._linears, self._norms = [], list[NormWeights | None]()
        for name, part, norm_name in zip(QKV, self.qkv.projections, (*QK_NORMS, ""), strict=True):
            self._norms.append(norm.named(norm_name, width=part.outputs) if norm_name else None)
            rows = Projection(part.outputs)
            self._linears.append(Linear([name], self.shape.hidden, [rows], self.qkv.bias))
        self.weights = [*self._linears, self.out, *filter(None, self._norms)]
        self.floats_per_row *= 2

    def _project(
        self, forward: Forward, residual: ResidualLayer, qkv: torch.Tensor
    ) -> Iterator[Op]:
        at, own_rows = 0, (self._query_dims, self._kv_dims, self._kv_dims)
        for linear, spec, rows_of in zip(self._linears, self._norms, own_rows, strict=True):
            x, own = (
                forward.sharded("projected", linear.projections[0].outputs),
                rows_of(forward.rank),
            )
            yield forward.project(linear, residual, x.own)
            yield from x.gather
            norm = forward.weights.norm(spec)
            yield CopyColumns(forward.batch, x.whole, qkv, own.start, len(own), at, norm)
            at += len(own)
