"""Mixers that keep a matrix for each head in place of KV: gated delta net, and Mamba 2.

Both project the input to queries, keys and values, convolve those, scan them through the matrices,
and gate the result. Mamba's papers call the three C, B and x.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Rank, times
from kvrelay.layers.convolution import Convolution, Shares
from kvrelay.layers.feed_forward import activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Part, Projection, split_rows
from kvrelay_kernels.ops import Activation, Matmul, NormGroups, Op, Scan, StateLayer


class Heads(NamedTuple):
    total: int
    key_heads: int
    """Several heads may share a query and a key. Mamba calls those a group."""
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.total * self.value_dim


class _Scanning(Layer):
    def __init__(
        self,
        config: Any,
        module: str,
        heads: Heads,
        stored: Sequence[tuple[str, Part | None]],
        *,
        taps: int,
        activation: str,
        bias: bool = False,
        conv_bias: bool = False,
    ) -> None:
        """`stored` has the module, and the rows in it, of the projections to the convolution's
        channels, to the output gate, and to each of a head's gates.
        """
        if min(heads) < 1 or heads.total % heads.key_heads:
            raise ValueError(f"{module} has {heads}, whose key heads must divide its heads")
        shape, channels = shape_of(config), 2 * heads.keys + heads.values
        self.heads = heads
        self._shares = Shares(shape, heads.total)
        shares = Shares(shape, channels)
        names, parts = [f"{module}.{name}" for name, _ in stored], [part for _, part in stored]
        to_convolve = Projection(channels, shares.of, part_of=parts[0])
        to_gate = Projection(heads.values, self._columns, part_of=parts[1])
        gates = [Projection(heads.total, Rank.everything(heads.total), (), p) for p in parts[2:]]
        self.inputs = Linear(names[:1], shape.hidden, [to_convolve], bias)
        self.gate = Linear(names[1:2], shape.hidden, [to_gate], bias)
        # These are tiny, and an error in a decay adds up over every later token.
        self.gates = Linear(names[2:], shape.hidden, gates, bias, quantizable=False)
        self.out = Linear([f"{module}.out_proj"], heads.values, [Projection(shape.hidden)], bias)
        self.convolution = Convolution(
            shares, [f"{module}.conv1d"], taps, conv_bias, activation_named(activation)
        )
        self.rates = [
            FloatTensor(f"{module}.{name}", (heads.total,)) for name in ("A_log", "dt_bias")
        ]
        linears = self.inputs, self.gate, self.gates, self.out
        self.weights = [*linears, *self.convolution.weights, *self.rates]
        matrices = self._shares.each * Scan.head_floats(heads.key_dim, heads.value_dim)
        self.state_floats = self.convolution.state_floats + matrices
        self.floats_per_row = 2 * (channels + heads.values)

    def _scan(
        self, forward: Forward, residual: ResidualLayer, **options: Any
    ) -> Generator[Op, None, Sharded]:
        """Returns the heads' outputs, not yet gathered. The options are `Scan`'s."""
        heads = self.heads
        channels = self.convolution.shares.of
        offset = forward.places.states[self]
        x = forward.buffer("to convolve", len(channels(forward.rank)))
        convolved = forward.sharded("convolved", channels)
        gates = forward.buffer("gates", len(self.gates.projections) * heads.total)
        yield forward.project(self.inputs, residual, x)
        yield forward.project(self.gates, residual, gates)
        yield self.convolution.op(forward, offset, x, convolved.own)
        yield from convolved.gather
        log_rates, step_bias = (forward.weights.tensors[each] for each in self.rates)
        yield Scan(
            forward.batch,
            StateLayer(offset + self.convolution.state_floats, self._shares.each),
            convolved.whole,
            key_dim=heads.key_dim,
            value_dim=heads.value_dim,
            heads_per_key=heads.total // heads.key_heads,
            first_head=self._shares.of(forward.rank).start,
            gates=gates,
            log_rates=log_rates,
            step_bias=step_bias,
            out=(every := forward.sharded("scanned", self._columns).own),
            **options,
        )
        yield from forward.after_cache_write(
            self, every, lambda: forward.sharded("scanned", self._columns).own
        )
        return forward.sharded("scanned", self._columns)

    def _gated(self, forward: Forward, residual: ResidualLayer, x: Sharded) -> Matmul:
        return forward.project(
            self.gate, residual, x.own, activation=Activation.SILU, multiply=True
        )

    def _columns(self, rank: Rank) -> range:
        return times(self._shares.of(rank), self.heads.value_dim)


class GatedDeltaNet(_Scanning):
    def __init__(self, config: Any, *, fused: bool = False, module: str = "linear_attn") -> None:
        """If `fused`, two modules hold all of the input projections, one key head after another."""
        heads = Heads(
            config.linear_num_value_heads,
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        stored: list[tuple[str, Part | None]] = [(f"in_proj_{n}", None) for n in ("qkv", *"zab")]
        if fused:
            sharing, repeats = heads.total // heads.key_heads, heads.key_heads
            sizes = [heads.key_dim] * 2 + [sharing * heads.value_dim] * 2
            q, k, v, z = split_rows(*sizes, repeats=repeats)
            b, a = split_rows(sharing, sharing, repeats=repeats)
            qkv = q._replace(rows=[*q.rows, *k.rows, *v.rows])
            stored = [
                ("in_proj_qkvz", qkv),
                ("in_proj_qkvz", z),
                ("in_proj_ba", a),
                ("in_proj_ba", b),
            ]
        taps = config.linear_conv_kernel_dim
        super().__init__(config, module, heads, stored, taps=taps, activation=config.hidden_act)
        self.norm = NormWeights(heads.value_dim, config.rms_norm_eps, module=f"{module}.norm")
        self.weights = [*self.weights, self.norm]

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        keys = self.heads.keys
        scanned = yield from self._scan(
            forward, residual, queries_at=0, keys_at=keys, values_at=2 * keys, delta_rule=True
        )
        normed, norm = forward.sharded("normed", self._columns), forward.weights.norms[self.norm]
        yield NormGroups(forward.batch, scanned.own, norm, self.heads.value_dim, normed.own)
        yield self._gated(forward, residual, normed)
        yield from forward.add_output(normed, self.out, residual)


class Mamba2(_Scanning):
    def __init__(
        self, config: Any, module: str, heads: Heads, *, epsilon: float, **options: Any
    ) -> None:
        """The options are `taps`, `activation`, `bias` and `conv_bias`."""
        z, channels, steps = split_rows(heads.values, heads.values + 2 * heads.keys, heads.total)
        stored = [("in_proj", part) for part in (channels, z, steps)]
        super().__init__(config, module, heads, stored, **options)
        self.norm = NormWeights(heads.values, epsilon, module=f"{module}.norm")
        self.skip = FloatTensor(f"{module}.D", (heads.total,))
        self.weights = [*self.weights, self.norm, self.skip]
        self._least_step, self._most_step = map(float, config.time_step_limit or (0, math.inf))

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        heads, weights = self.heads, forward.weights
        scanned = yield from self._scan(
            forward,
            residual,
            values_at=0,
            keys_at=heads.values,
            queries_at=heads.values + heads.keys,
            delta_rule=False,
            skip=weights.tensors[self.skip],
            least_step=self._least_step,
            most_step=self._most_step,
        )
        yield self._gated(forward, residual, scanned)
        yield from scanned.gather  # A group of heads is normed together, and may span ranks.
        normed, size = forward.buffer("normed", heads.values), heads.values // heads.key_heads
        yield NormGroups(forward.batch, scanned.whole, weights.norms[self.norm], size, normed)
        yield from forward.add_gathered(normed, self.out, residual)
