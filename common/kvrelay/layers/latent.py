"""Multi-head latent attention, which caches one short vector for each token.

The model defines every head's key and value as a projection of that latent vector, with a few
rotated dims that all heads share appended to the key. Nothing is ever expanded here. A head's key
projection is applied to its query instead, and its value projection to its output, so all heads
attend to the latent itself. Prefill does this too, since the other order would give other bits.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvrelay.cache.specs import FULL
from kvrelay.distributed.rank import Rank, times
from kvrelay.layers.indexer import SELECTED, Indexer
from kvrelay.layers.layer import Forward, KvLayer, ResidualLayer
from kvrelay.layers.rope import QueryScaling, Rope
from kvrelay.layers.shape import kv_heads_of, shape_of
from kvrelay.layers.weights import Linear, NormWeights, Projection, present, split_rows
from kvrelay_kernels.ops import Attend, CopyColumns, Matmul, Op, RopeStore, Rotate


class LatentAttention(KvLayer):
    rope: Rope

    def __init__(
        self,
        config: Any,
        rope: Rope,
        *,
        query_scaling: QueryScaling | None = None,
        indexer: Indexer | None = None,
        sparse: bool = False,
        epsilon: float = 1e-6,
    ) -> None:
        """If `sparse`, it sees only positions that its indexer, or the last one before, selects.

        `epsilon` is that of the two latents' norms, which in most models ignore the config's.
        """
        shape, kv = self._shape, self._kv = shape_of(config), kv_heads_of(config)
        hidden, heads, bias = shape.hidden, shape.query_heads, config.attention_bias
        plain, rotated, latent = config.qk_nope_head_dim, config.qk_rope_head_dim, kv.value_dim
        value, order = config.v_head_dim, rope.dim_order(rotated)
        self.rope, self._query_scaling = rope, query_scaling
        self._indexer, self._sparse = indexer, sparse
        self._scale = (plain + rotated) ** -0.5 * rope.score_gain
        self.cache_spec, self.cache_multiples = FULL, shape.multiples(kv)

        def by_head(name: str, inputs: int, sizes: list[int], index: int, **options: Any) -> Linear:
            """One part of a module that has so many rows of each part for every head."""
            part, size = split_rows(*sizes, repeats=heads)[index], sizes[index]
            own_order = options.pop("order", ())
            rows = Projection(heads * size, partial(self._dims, size), own_order, part)
            return Linear([f"self_attn.{name}"], inputs, [rows], **options)

        of_latent, of_key = split_rows(latent, rotated)
        key = Projection(rotated, Rank.everything(rotated), order, of_key)
        whole = Projection(latent, Rank.everything(latent), part_of=of_latent)
        self.compress = Linear(
            ["self_attn.kv_a_proj_with_mqa"], hidden, [key, whole] if rotated else [whole], bias
        )
        self.norm = NormWeights(latent, epsilon, module="self_attn.kv_a_layernorm")
        self.query_latent = self.query_norm = None
        if width := config.q_lora_rank:
            self.query_latent = Linear(["self_attn.q_a_proj"], hidden, [Projection(width)], bias)
            self.query_norm = NormWeights(width, epsilon, module="self_attn.q_a_layernorm")
        queries = partial(
            by_head, "q_b_proj" if width else "q_proj", width or hidden, [plain, rotated]
        )
        self.plain_queries = queries(0)
        self.rotated_queries = queries(1, order=order) if rotated else None
        expand = partial(by_head, "kv_b_proj", latent, [plain, value])
        self.into_latent = expand(0, head_rows=plain, inverts=True, quantizable=False)
        self.out_of_latent = expand(1, head_rows=value)
        self.out = Linear(["self_attn.o_proj"], heads * value, [Projection(hidden)], bias)
        self.weights = [self.compress, self.norm, self.plain_queries]
        self.weights += [self.into_latent, self.out_of_latent, self.out]
        self.weights += present(self.rotated_queries, self.query_latent, self.query_norm)
        self.floats_per_row = heads * (plain + rotated + 2 * latent + value) + (width or 0)
        if indexer:
            self.parts, self.weights = [indexer], [*self.weights, *indexer.weights]
            self.floats_per_row += indexer.floats_per_row

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield from self.store(forward, residual)
        if self is forward.places.last:
            yield from forward.narrow()
        batch, weights, kv = forward.batch, forward.weights, self._kv
        x, norm = forward.hidden.whole, weights.norm(residual.input_norm)
        if self.query_latent:
            narrow = forward.sharded("query latent", self.plain_queries.inputs)
            yield forward.project(self.query_latent, residual, narrow.own)
            yield from narrow.gather
            x, norm = narrow.whole, weights.norm(self.query_norm)
        if self._indexer:
            yield from self._indexer.select(forward, residual, x, norm, self.skips_first)

        heads, scaling = len(self._dims(1, forward.rank)), self._query_scaling
        plain = forward.buffer("plain queries", heads * self.into_latent.head_rows)
        rotated = forward.buffer("rotated queries", heads * kv.key_dim)
        latent, attended = (forward.buffer(n, heads * kv.value_dim) for n in ("latent", "attended"))
        yield Matmul(batch, x, weights.matrices[self.plain_queries], plain, norm)
        if self.rotated_queries:
            yield Matmul(batch, x, weights.matrices[self.rotated_queries], rotated, norm)
            if (table := forward.rotations.table_or_none(self.rope, kv.key_dim)) is not None:
                yield Rotate(batch, rotated, kv.key_dim, table)
        yield from forward.by_head(plain, self.into_latent, latent)
        yield Attend(
            batch,
            forward.places.kv[self],
            heads,
            rotated,
            self._scale,
            attended,
            skips_first=self.skips_first,
            query_scales=forward.once(scaling, lambda: scaling.table(batch)) if scaling else None,
            latent_queries=latent,
            selected=forward.kept[SELECTED] if self._sparse else None,
        )
        values = forward.sharded("values", partial(self._dims, self.out_of_latent.head_rows))
        yield from forward.by_head(attended, self.out_of_latent, values.own)
        yield from forward.add_output(values, self.out, residual)

    def store(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        kv, place, norm = self._kv, forward.places.kv[self], forward.weights.norms[self.norm]
        both = forward.buffer("key and latent", kv.key_dim + kv.value_dim)
        table = forward.rotations.table_or_none(self.rope, kv.key_dim)
        if self.rotated_queries:
            yield forward.project(self.compress, residual, both)
        else:  # The keys stay zero.
            yield forward.project(
                self.compress, residual, alone := forward.buffer("alone", kv.value_dim)
            )
            yield CopyColumns(forward.batch, alone, both, 0, kv.value_dim, kv.key_dim)
        yield RopeStore(forward.batch, place, 0, both, table, value_norm=norm)
        if self._indexer:
            yield from self._indexer.store(forward, residual)

    def _dims(self, each: int, rank: Rank) -> range:
        return times(rank.heads(self._shape).query, each)
