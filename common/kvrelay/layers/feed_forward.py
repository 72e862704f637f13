"""The dense feed-forward layer."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.layer import Forward, Layer, ResidualLayer, UnsupportedLayerError
from kvrelay.layers.weights import Linear, Projection
from kvrelay_kernels.ops import Activation, Op

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Activation.GELU),
    "relu2": Activation.SQUARED_RELU,
}


class Mlp(Layer):
    def __init__(
        self,
        config: Any,
        *,
        activation: str | None = None,
        inner: int | None = None,
        bias: bool = False,
        gated: bool = True,
        up: Sequence[str] = ("mlp.gate_proj", "mlp.up_proj"),
        down: str = "mlp.down_proj",
        transposed: bool = False,
    ) -> None:
        hidden, inner = config.hidden_size, inner or config.intermediate_size
        self.activation = activation_named(activation or config.hidden_act)
        halves = [Projection(inner)] * (1 + gated)
        self.up = Linear(up, hidden, halves, bias, gated, transposed=transposed)
        self.down = Linear([down], inner, [Projection(hidden)], bias, transposed=transposed)
        self.weights, self.floats_per_row = [self.up, self.down], inner

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield self.project_up(forward, residual)
        yield from forward.add_output(self.inner(forward), self.down, residual)

    def project_up(self, forward: Forward, residual: ResidualLayer) -> Op:
        return forward.project(
            self.up, residual, self.inner(forward).own, activation=self.activation
        )

    def inner(self, forward: Forward) -> Sharded:
        return forward.sharded("inner", self.down.inputs)


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise UnsupportedLayerError(name)
    return ACTIVATIONS[name]
