"""Causal convolutions: the part that recurrent layers share, and LFM2's short convolution."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kvrelay.distributed.rank import Rank
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.shape import Shape, shape_of
from kvrelay.layers.weights import FloatTensor, Linear, Projection, split_rows
from kvrelay_kernels.ops import Activation, Convolve, Op, StateLayer


class Shares(NamedTuple):
    """Divides channels or heads among the shares of a recurrent state, one for each KV head.

    A rank computes the shares of its own KV heads, so ranks that replicate one do the same work.
    """

    shape: Shape
    total: int

    @property
    def each(self) -> int:
        return -(-self.total // self.shape.kv_heads)

    def of(self, rank: Rank) -> range:
        heads = rank.heads(self.shape).kv
        return range(self.total)[heads.start * self.each : heads.stop * self.each]


class Convolution:
    """Each channel is convolved with its own last few values."""

    def __init__(
        self, shares: Shares, modules: Sequence[str], taps: int, bias: bool, activation: Activation
    ) -> None:
        """The modules each have as many of the channels."""
        if taps < 2:
            raise ValueError(f"a convolution has {taps} taps, not at least 2")
        self.shares, self._activation = shares, activation
        channels = shares.total // len(modules)
        self._taps = [FloatTensor(f"{name}.weight", (channels, 1, taps)) for name in modules]
        self._biases = [FloatTensor(f"{name}.bias", (channels,)) for name in modules if bias]
        self.weights = [*self._taps, *self._biases]
        self.state_floats = (taps - 1) * shares.each

    def op(self, forward: Forward, offset: int, x: torch.Tensor, out: torch.Tensor) -> Op:
        """Over the rank's own channels, with its state at that offset."""
        tensors, own = forward.weights.tensors, self.shares.of(forward.rank)

        def joined(specs: Sequence[FloatTensor]) -> torch.Tensor:
            return torch.cat([tensors[each] for each in specs])[own.start : own.stop]

        taps = joined(self._taps)[:, 0].T.contiguous()
        bias = joined(self._biases) if self._biases else None
        state = StateLayer(offset, self.shares.each)
        return Convolve(forward.batch, state, x, taps, out, bias, self._activation)


class ShortConv(Layer):
    """The input is projected to B, C and x. The output is a projection of C * convolve(B * x)."""

    def __init__(self, config: Any, *, taps: int, bias: bool, module: str = "conv") -> None:
        hidden, name = config.hidden_size, f"{module}.in_proj"
        shares = Shares(shape_of(config), hidden)
        b, c, x = (Projection(hidden, shares.of, part_of=p) for p in split_rows(*[hidden] * 3))
        self.inputs = Linear([name, name], hidden, [b, x], bias, gated=True)
        self.gate = Linear([name], hidden, [c], bias)
        self.out = Linear([f"{module}.out_proj"], hidden, [Projection(hidden)], bias)
        self.convolution = Convolution(shares, [f"{module}.conv"], taps, bias, Activation.NONE)
        self.weights = [self.inputs, self.gate, self.out, *self.convolution.weights]
        self.state_floats, self.floats_per_row = self.convolution.state_floats, 2 * hidden

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        channels = self.convolution.shares.of
        x = forward.buffer("to convolve", len(channels(forward.rank)))
        every = forward.sharded("convolved", channels).own
        yield forward.project(self.inputs, residual, x)
        yield self.convolution.op(forward, forward.places.states[self], x, every)
        own = yield from forward.after_cache_write(
            self, every, lambda: forward.sharded("convolved", channels).own
        )
        yield forward.project(self.gate, residual, own, multiply=True)
        yield from forward.add_output(forward.sharded("convolved", channels), self.out, residual)
