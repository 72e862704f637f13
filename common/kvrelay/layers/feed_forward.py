"""Feed-forward layers: a dense MLP, and a mixture of experts."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay.layers.layer import Forward, Layer, ResidualLayer, UnsupportedLayerError
from kvrelay.layers.weights import Linear, Projection
from kvrelay_kernels.ops import Activation, Combine, Matmul, Op, Route, Routes

ACTIVATIONS = dict.fromkeys(("silu", "swish"), Activation.SILU) | dict.fromkeys(
    ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Activation.GELU
)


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
        self.activation = _activation(activation or config.hidden_act)
        halves = [Projection(inner)] * (1 + gated)
        self.up = Linear(up, hidden, halves, bias, gated, transposed=transposed)
        self.down = Linear([down], inner, [Projection(hidden)], bias, transposed=transposed)
        self.weights, self.floats_per_row = [self.up, self.down], inner

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        inner = forward.sharded("inner", self.down.inputs)
        yield forward.project(self.up, residual, inner.own, activation=self.activation)
        yield from forward.add_output(inner, self.down, residual)


class Experts(Layer):
    """A router sends each token to its best few gated MLPs, and weighs their outputs by softmax."""

    def __init__(
        self,
        config: Any,
        *,
        inner: int,
        renormalize: bool,
        module: str = "mlp",
        up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
    ) -> None:
        """With `renormalize`, the weights of a token's experts add up to 1."""
        hidden, count, self.top_k = (
            config.hidden_size,
            config.num_experts,
            config.num_experts_per_tok,
        )
        if not 0 < self.top_k <= count:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, not 1 to {count}")
        self.activation, self.renormalize = _activation(config.hidden_act), renormalize

        def of_each(*names: str) -> list[str]:
            return [f"{module}.experts.{n}.{name}" for n in range(count) for name in names]

        # A router is tiny, and rounding it would send tokens to other experts.
        scores = Projection(count, lambda rank: range(count))
        self.router = Linear([f"{module}.gate"], hidden, [scores], quantizable=False)
        self.up = Linear(of_each(*up), hidden, [Projection(inner)] * 2, gated=True, experts=count)
        self.down = Linear(of_each(down), inner, [Projection(hidden)], experts=count)
        self.weights = [self.router, self.up, self.down]
        self.floats_per_row = self.top_k * (hidden + inner)

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        assert not residual.output_norm and residual.scale == 1, "Combine can only add"  # noqa: PT018
        batch, hidden, count, top_k = forward.batch, forward.hidden, self.up.experts, self.top_k
        routes = forward.once(("routes", count, top_k), lambda: Routes(batch, count, top_k))
        scores = forward.buffer("expert scores", count)
        inner = forward.sharded("expert inner", self.down.inputs, top_k)
        outputs = forward.buffer("expert outputs", hidden.own.shape[1], top_k)
        yield forward.project(self.router, residual, scores)
        yield Route(batch, scores, routes, self.renormalize)
        yield forward.project(
            self.up, residual, inner.own, activation=self.activation, routes=routes
        )
        yield from inner.gather
        yield Matmul(
            batch, inner.whole, forward.weights.matrices[self.down], outputs, routes=routes
        )
        yield Combine(batch, outputs, routes, hidden.own)
        yield from hidden.gather


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise UnsupportedLayerError(name)
    return ACTIVATIONS[name]
