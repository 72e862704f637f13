"""A mixture of experts: a router sends each token to its best few MLPs, and weighs the outputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvrelay.distributed.rank import Rank
from kvrelay.layers.feed_forward import Mlp, activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.weights import FloatTensor, Linear, Projection
from kvrelay_kernels.ops import Combine, Matmul, Op, Route, Routes


class SigmoidRouting(NamedTuple):
    """Weighs each expert by the sigmoid of its score, as `Route` describes."""

    bias: str | None
    """The name of the correction bias."""
    epsilon: float
    scale: float = 1
    groups: int = 1
    top_groups: int = 1


class SharedExpert(NamedTuple):
    """An MLP that every token passes, beside its chosen experts."""

    mlp: Mlp
    gate: str = ""
    """A module with one output, whose sigmoid weighs it."""


class Experts(Layer):
    def __init__(
        self,
        config: Any,
        *,
        inner: int,
        renormalize: bool,
        count: int | None = None,
        activation: str | None = None,
        sigmoid: SigmoidRouting | None = None,
        shared: SharedExpert | None = None,
        latent: tuple[Linear, Linear] | None = None,
        module: str = "mlp",
        router: str = "gate",
        up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        stacked: Sequence[str] = ("experts.gate_up_proj", "experts.down_proj"),
    ) -> None:
        """With `renormalize`, the weights of a token's experts add up to 1.

        `latent` projects into a narrower space in which the experts work, and back. Experts with
        only one `up` module have no gate. `stacked` names tensors that hold all of the experts.
        """
        hidden, count = config.hidden_size, count or config.num_experts
        self.top_k = config.num_experts_per_tok
        if not 0 < self.top_k <= count:
            raise ValueError(f"num_experts_per_tok is {self.top_k}, not 1 to {count}")
        self.activation = activation_named(activation or config.hidden_act)
        self.renormalize, self.sigmoid = renormalize, sigmoid
        self.shared, self.latent = shared, latent
        width = latent[1].inputs if latent else hidden

        def of_each(names: Sequence[str], inputs: int, outputs: int, whole: str) -> Linear:
            modules = [f"{module}.experts.{n}.{name}" for n in range(count) for name in names]
            parts, gated = [Projection(outputs)] * len(names), len(names) > 1
            return Linear(modules, inputs, parts, False, gated, count, stacked=f"{module}.{whole}")

        self.router = _router(f"{module}.{router}", hidden, count)
        self.up = of_each(up, width, inner, stacked[0])
        self.down = of_each([down], inner, width, stacked[1])
        self.bias = FloatTensor(sigmoid.bias, (count,)) if sigmoid and sigmoid.bias else None
        self.shared_gate = _router(shared.gate, hidden, 1) if shared and shared.gate else None
        optional = filter(None, (self.bias, self.shared_gate, *(latent or ())))
        self.weights = [self.router, self.up, self.down, *optional]
        self.weights += shared.mlp.weights if shared else ()
        self.floats_per_row = self.top_k * (width + inner)
        self.floats_per_row += shared.mlp.floats_per_row + hidden if shared else 0

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        """Everything that reads the hidden state comes before anything adds to it."""
        assert not residual.output_norm, "Combine can only add"
        batch, count, top_k = forward.batch, self.up.experts, self.top_k
        routes = forward.once(("routes", count, top_k), lambda: Routes(batch, count, top_k))
        yield forward.project(self.router, residual, scores := forward.buffer("scores", count))
        scale, options = 1 if self.latent else residual.scale, dict[str, Any]()
        if self.sigmoid:
            bias = forward.weights.tensors[self.bias] if self.bias else None
            options = self.sigmoid._asdict() | {"sigmoid": True, "bias": bias}
            scale *= options.pop("scale")
        yield Route(batch, scores, routes, self.renormalize, scale, **options)
        if self.shared:
            yield self.shared.mlp.project_up(forward, residual)
        if self.shared_gate:
            yield forward.project(self.shared_gate, residual, forward.buffer("shared score", 1))
        yield from self._add_chosen(forward, residual, routes)
        if self.shared:
            yield from self._add_shared(forward, residual, self.shared.mlp)

    def _add_chosen(
        self, forward: Forward, residual: ResidualLayer, routes: Routes
    ) -> Iterator[Op]:
        batch, matrices, space = forward.batch, forward.weights.matrices, forward.hidden
        norm = forward.weights.norm(residual.input_norm)
        if self.latent:
            space, norm = forward.sharded("latent", self.up.inputs), None
            yield forward.project(self.latent[0], residual, space.own)
            yield from space.gather
        inner = forward.sharded("expert inner", self.down.inputs, self.top_k)
        outputs = forward.buffer("expert outputs", space.own.shape[1], self.top_k)
        up, down = matrices[self.up], matrices[self.down]
        yield Matmul(
            batch, space.whole, up, inner.own, norm, activation=self.activation, routes=routes
        )
        yield from inner.gather
        yield Matmul(batch, inner.whole, down, outputs, routes=routes)
        yield Combine(batch, outputs, routes, space.own, accumulate=not self.latent)
        if self.latent:
            yield from forward.add_output(space, self.latent[1], residual)
        elif not self.shared:  # Otherwise the shared expert's gather will do.
            yield from space.gather

    def _add_shared(self, forward: Forward, residual: ResidualLayer, mlp: Mlp) -> Iterator[Op]:
        batch, inner, hidden = forward.batch, mlp.inner(forward), forward.hidden
        if not self.shared_gate:
            yield from forward.add_output(inner, mlp.down, residual)
            return
        # A gate is a router with only one expert to choose.
        routes = forward.once("shared routes", lambda: Routes(batch, 1, 1))
        score = forward.buffer("shared score", 1)
        output = forward.buffer("shared output", hidden.own.shape[1])
        yield Route(batch, score, routes, False, residual.scale, sigmoid=True)
        yield from inner.gather
        yield Matmul(batch, inner.whole, forward.weights.matrices[mlp.down], output)
        yield Combine(batch, output, routes, hidden.own)
        yield from hidden.gather


def _router(module: str, hidden: int, count: int) -> Linear:
    """It is tiny, and rounding it would send tokens to other experts."""
    return Linear([module], hidden, [Projection(count, Rank.everything(count))], quantizable=False)
