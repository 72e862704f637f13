"""A mixture of experts: a router sends each token to its best few MLPs, and weighs the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvrelay.distributed.experts import ExpertOutputs
from kvrelay.layers.feed_forward import Mlp, activation_named
from kvrelay.layers.layer import Forward, Layer, ResidualLayer
from kvrelay.layers.router import Router
from kvrelay.layers.weights import Linear, Projection, Stacked, present
from kvrelay_kernels.ops import Collective, Combine, Matmul, Op, Routes

STACKED = Stacked("gate_up_proj"), Stacked("down_proj")


class SharedExpert(NamedTuple):
    """An MLP that every token passes, beside its chosen experts."""

    mlp: Mlp
    gate: Router | None = None
    """A router with only this expert to choose, which weighs it."""


class Experts(Layer):
    def __init__(
        self,
        config: Any,
        router: Router,
        *,
        inner: int,
        activation: str | None = None,
        bias: bool = False,
        shared: SharedExpert | None = None,
        latent: tuple[Linear, Linear] | None = None,
        module: str = "mlp.experts",
        up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        stacked: Sequence[Stacked] = STACKED,
        **up_options: Any,
    ) -> None:
        """`latent` projects into a narrower space in which the experts work, and back.

        Experts with only one `up` module have no gate. The options are those of their `Matmul`.
        """
        hidden, count = config.hidden_size, router.count
        self.router, self.shared, self.latent = router, shared, latent
        self.routers = [router]
        self._up_options: dict[str, Any] = up_options | {
            "activation": activation_named(activation or config.hidden_act)
        }
        width = latent[1].inputs if latent else hidden

        def of_each(names: Sequence[str], inputs: int, outputs: int, whole: Stacked) -> Linear:
            modules = [f"{module}.{n}.{name}" for n in range(count) for name in names]
            parts, gated = [Projection(outputs)] * len(names), len(names) > 1
            whole = whole._replace(name=f"{module}.{whole.name}")
            return Linear(modules, inputs, parts, bias, gated, count, stacked=whole)

        self.up = of_each(up, width, inner, stacked[0])
        self.down = replace(of_each([down], inner, width, stacked[1]), int4_bits=5)
        self.weights = present(*router.weights, self.up, self.down, *(latent or ()))
        self.floats_per_row = router.top_k * (width + inner)
        if shared:
            self.weights += [*shared.mlp.weights, *(shared.gate.weights if shared.gate else ())]
            self.floats_per_row += shared.mlp.floats_per_row + hidden

    def ops(self, forward: Forward, residual: ResidualLayer) -> Iterator[Op]:
        """Everything that reads the hidden state comes before anything adds to it."""
        shared, gated = self.shared, None
        routes = yield from self.router.route(
            forward, residual, 1 if self.latent else residual.scale
        )
        yield from forward.keep_routes(self.router, routes)
        if shared:
            yield shared.mlp.project_up(forward, residual)
            if shared.gate:
                gated = yield from shared.gate.route(forward, residual, residual.scale)
        yield from self._add_chosen(forward, residual, routes)
        if shared:
            yield from _add_shared(forward, residual, shared.mlp, gated)

    def _add_chosen(
        self, forward: Forward, residual: ResidualLayer, routes: Routes
    ) -> Iterator[Op]:
        batch, matrices = forward.batch, forward.weights.matrices
        x, out = forward.hidden, forward.output(residual)
        norm = forward.weights.norm(residual.input_norm)
        if self.latent:
            x = out = forward.sharded("latent", self.up.inputs)
            yield forward.project(self.latent[0], residual, x.own)
            yield from x.gather
            norm = None
        rank, own = forward.rank, routes.only_to(forward.rank.expert_group.share(routes.experts))
        inner = forward.sharded("expert inner", self.down.inputs, own.top_k, rank.in_expert_group)
        up = Matmul(
            batch, x.whole, matrices[self.up], inner.own, norm, routes=own, **self._up_options
        )
        yield up
        yield from inner.gather
        if rank.expert_groups == 1:
            outputs = forward.buffer("expert outputs", out.own.shape[1], own.top_k)
            yield Matmul(batch, inner.whole, matrices[self.down], outputs, routes=own)
        else:
            width = self.up.inputs
            spread = forward.once((routes, width), lambda: ExpertOutputs(rank, routes, width))
            yield Matmul(batch, inner.whole, matrices[self.down], spread.computed, routes=own)
            yield Collective(batch, spread.all_to_all)
            outputs = spread.gathered
        yield Combine(batch, outputs, routes, out.own, out is forward.hidden, not up.weighs_inputs)
        if self.latent:
            yield from forward.add_output(out, self.latent[1], residual)
        elif not self.shared:  # Otherwise the shared expert's gather will do.
            yield from out.gather


def _add_shared(
    forward: Forward, residual: ResidualLayer, mlp: Mlp, gated: Routes | None
) -> Iterator[Op]:
    batch, inner, out = forward.batch, mlp.inner(forward), forward.output(residual)
    matrix = forward.weights.matrices[mlp.down]
    yield from inner.gather
    if gated:
        yield Matmul(batch, inner.whole, matrix, own := forward.buffer("shared", out.own.shape[1]))
        yield Combine(batch, own, gated, out.own)
    else:
        yield Matmul(batch, inner.whole, matrix, out.own, accumulate=True, scale=residual.scale)
    yield from out.gather
