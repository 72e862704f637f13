"""Kimi's delta attention: a gated delta net in which each dim of a key decays at its own rate.

It comes with latent attention, whose one KV head means that every rank has the whole state.
"""

from collections.abc import Iterator
from typing import Any

from kvrelay.distributed.rank import Rank
from kvrelay.layers.convolution import Convolution, Shares
from kvrelay.layers.feed_forward import activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import FloatTensor, Linear, NormWeights, Projection, present
from kvrelay_kernels.ops import Activation, CopyColumns, Matmul, NormGroups, Op, Scan, StateLayer


class DeltaAttention(Layer):
    def __init__(
        self, config: Any, *, rates_shape: tuple[int, ...], least_log_decay: float = 0
    ) -> None:
        """`rates_shape` is that of the stored A_log. `Scan` describes `least_log_decay`."""
        module, self._least_log_decay = "self_attn", least_log_decay
        heads, dims = self._heads, self._dims = config.linear_num_heads, config.linear_head_dim
        hidden, width = config.hidden_size, heads * dims

        def linear(names: str, inputs: int, outputs: int, quantizable: bool = True) -> Linear:
            modules = [f"{module}.{name}_proj" for name in names.split()]
            parts = [Projection(outputs, Rank.everything(outputs))] * len(modules)
            return Linear(modules, inputs, parts, quantizable=quantizable)

        self.inputs = linear("q k v", hidden, width)
        self.strengths = linear("b", hidden, heads, False)
        # Each of these is a product of two narrow matrices.
        self.decays = linear("f_a", hidden, dims, False), linear("f_b", dims, width, False)
        self.gate = linear("g_a", hidden, dims), linear("g_b", dims, width)
        self.out = Linear([f"{module}.o_proj"], width, [Projection(hidden)])
        self.convolution = Convolution(
            Shares(shape_of(config), 3 * width),
            [f"{module}.{name}_conv1d" for name in "qkv"],
            config.linear_conv_kernel_dim,
            False,
            activation_named(config.hidden_act),
        )
        self.log_rates = FloatTensor(f"{module}.A_log", rates_shape)
        self.step_bias = FloatTensor(f"{module}.dt_bias", (width,))
        self.norm = NormWeights(dims, config.rms_norm_eps, module=f"{module}.o_norm")
        self.weights = present(self.inputs, self.strengths, *self.decays, *self.gate, self.out)
        self.weights += [*self.convolution.weights, self.log_rates, self.step_bias, self.norm]
        self.state_floats = self.convolution.state_floats + heads * Scan.head_floats(dims, dims)
        self.floats_per_row = 11 * width

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        weights, width = forward.weights, self._heads * self._dims
        yield from self._scan(forward, residual)
        scanned = yield from forward.after_cache_write(
            self, forward.buffer("scanned", width), lambda: forward.buffer("scanned", width)
        )
        narrow, normed = forward.buffer("narrow", self._dims), forward.buffer("normed", width)
        yield NormGroups(forward.batch, scanned, weights.norms[self.norm], self._dims, normed)
        yield forward.project(self.gate[0], residual, narrow)
        gate = weights.matrices[self.gate[1]]
        yield Matmul(
            forward.batch, narrow, gate, normed, activation=Activation.SIGMOID, multiply=True
        )
        yield from forward.add_gathered(normed, self.out, residual)

    def _scan(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        batch, weights, heads, dims = forward.batch, forward.weights, self._heads, self._dims
        width, offset = heads * dims, forward.places.states[self]
        x, convolved = (forward.buffer(name, 3 * width) for name in ("to convolve", "convolved"))
        yield forward.project(self.inputs, residual, x)
        yield self.convolution.op(forward, offset, x, convolved)
        narrow, decays = forward.buffer("narrow", dims), forward.buffer("decays", width)
        strengths = forward.buffer("strengths", heads)
        gates = forward.buffer("gates", width + heads)
        yield forward.project(self.decays[0], residual, narrow)
        yield Matmul(batch, narrow, weights.matrices[self.decays[1]], decays)
        yield forward.project(self.strengths, residual, strengths)
        yield CopyColumns(batch, decays, gates, 0, width, 0)
        yield CopyColumns(batch, strengths, gates, 0, heads, width)
        yield Scan(
            batch,
            StateLayer(offset + self.convolution.state_floats, heads),
            convolved,
            queries_at=0,
            keys_at=width,
            values_at=2 * width,
            key_dim=dims,
            value_dim=dims,
            heads_per_key=1,
            first_head=0,
            gates=gates,
            log_rates=weights.tensors[self.log_rates].flatten(),
            step_bias=weights.tensors[self.step_bias],
            out=forward.buffer("scanned", width),
            delta_rule=True,
            least_log_decay=self._least_log_decay,
        )
