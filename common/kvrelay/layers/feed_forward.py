"""The dense feed-forward layer, and feed-forward layers that work side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay.distributed.collectives import Sharded
from kvrelay.layers.layer import Forward, Layer, ResidualLayer, UnsupportedLayerError
from kvrelay.layers.weights import Linear, NormWeights, Projection
from kvrelay_kernels.ops import Activation, AddNormed, CopyColumns, Op

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Activation.GELU),
    "quick_gelu": Activation.QUICK_GELU,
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
        limit: float = 0,
    ) -> None:
        hidden, inner = config.hidden_size, inner or config.intermediate_size
        self.activation = activation_named(activation or config.hidden_act)
        self._limit = limit
        halves = [Projection(inner)] * (1 + gated)
        self.up = Linear(up, hidden, halves, bias, gated, transposed=transposed)
        self.down = Linear(
            [down], inner, [Projection(hidden)], bias, transposed=transposed, int4_bits=5
        )
        self.weights, self.floats_per_row = [self.up, self.down], inner

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        yield self.project_up(forward, residual)
        yield from forward.add_output(self.inner(forward), self.down, residual)

    def project_up(self, forward: Forward, residual: ResidualLayer) -> Op:
        return forward.project(
            self.up,
            residual,
            self.inner(forward).own,
            activation=self.activation,
            limit=self._limit,
        )

    def inner(self, forward: Forward) -> Sharded:
        return forward.sharded("inner", self.down.inputs)


def mlp_in(module: str, config: Any, inner: int, **options: Any) -> Mlp:
    """One whose projections have the usual names, in another module than `mlp`."""
    gate, up, down = (f"{module}.{name}_proj" for name in ("gate", "up", "down"))
    return Mlp(config, inner=inner, up=(gate, up), down=down, **options)


class SideBySide(Layer):
    """The sum of several feed-forward layers, each between two norms of its own.

    It has no input norm itself, and must have an output norm.
    """

    def __init__(self, *branches: tuple[NormWeights, Layer, NormWeights]) -> None:
        self._branches = branches
        self.routers = [each for _, layer, _ in branches for each in layer.routers]
        self.weights = [each for a, layer, b in branches for each in (a, *layer.weights, b)]
        self.floats_per_row = sum(a.width + layer.floats_per_row for a, layer, _ in branches)

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        batch, output = forward.batch, forward.output(residual).whole
        total = forward.buffer("sum of branches", width := output.shape[1])
        for index, (before, layer, after) in enumerate(self._branches):
            yield from layer.ops(forward, ResidualLayer(layer, before, after))
            norm = forward.weights.norms[after]
            yield (
                AddNormed(batch, output, norm, total)
                if index
                else CopyColumns(batch, output, total, 0, width, 0, norm)
            )
        yield CopyColumns(batch, total, output, 0, width, 0)


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise UnsupportedLayerError(name)
    return ACTIVATIONS[name]
