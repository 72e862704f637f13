"""The layers that every listed architecture shares: the ops of one rank's step."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from kvrelay.engine.collectives import Sliced
from kvrelay.engine.model.architecture import ACTIVATIONS
from kvrelay.engine.model.blueprint import Blueprint, dims_of
from kvrelay.engine.model.parameters import Parameters
from kvrelay.engine.model.rope import rotation_table
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import (
    AddNormed,
    Attend,
    Combine,
    Embed,
    Kernels,
    Matmul,
    Op,
    RopeStore,
    Route,
    Routes,
    SelectRows,
)


class Decoder:
    numerics = ""

    def __init__(self, blueprint: Blueprint, parameters: Parameters, kernels: Kernels) -> None:
        self._blueprint, self._parameters, self._kernels = blueprint, parameters, kernels
        self._matrices, self._norms = parameters.matrices, parameters.norms
        self._shape, self.vocabulary = blueprint.shape, blueprint.shape.vocabulary
        self.short_context = blueprint.shape.rope.short_context

    def record(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> Callable[[], None]:
        return self._kernels.record(list(self.step_ops(batch, outputs, logits)))

    def step_ops(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> Iterator[Op]:
        shape, rank, matrices, norms = (
            self._shape,
            self._blueprint.rank,
            self._matrices,
            self._norms,
        )
        x, heads = _Activations(self._blueprint, batch), len(rank.heads(shape).query)
        rotations = {
            rope: rotation_table(rope, shape.head_dim, batch.max_context, self.short_context).to(
                batch.device
            )
            for rope in set(map(shape.rope_of, range(shape.layers)))
        }
        yield from self._embed(x)
        for layer in range(shape.layers):
            head_norms = (
                (norms[layer, "query"], norms[layer, "key"]) if shape.names.head_norms else None
            )
            yield Matmul(batch, x.hidden.whole, matrices[layer, "qkv"], x.qkv, norms[layer, "qkv"])
            yield RopeStore(batch, layer, heads, x.qkv, rotations[shape.rope_of(layer)], head_norms)
            if layer == shape.layers - 1:  # All KV is stored, so only the outputs' rows go on.
                every, x = x, _Activations(self._blueprint, outputs)
                yield SelectRows(outputs, every.residual, x.residual)
                yield SelectRows(outputs, every.qkv, x.qkv)
            scale, limits = shape.score_scale(layer), (shape.window(layer), shape.score_cap)
            yield Attend(x.batch, layer, heads, x.qkv, scale, x.attended.own, *limits)
            yield from self._add_to_residual(x, x.attended, layer, "out")
            yield from (self._experts if shape.has_experts(layer) else self._mlp)(x, layer)
        scores = Sliced(
            outputs, rank, [each.share(shape.vocabulary) for each in rank.all()], logits
        )
        head, norm = matrices[None, "head"], norms[None, "final"]
        yield Matmul(outputs, x.hidden.whole, head, scores.own, norm, cap=shape.logit_cap)
        yield from scores.gather

    def _embed(self, x: "_Activations") -> Iterator[Op]:
        table, scale = self._matrices[None, "embeddings"], self._parameters.embedding_scale
        first = self._blueprint.rank.share(self.vocabulary).start
        if (positions := self._parameters.positions) is not None:
            positions = positions[: x.batch.max_context]
        yield Embed(x.batch, table, x.hidden.whole, first, scale, positions)
        yield from x.hidden.merge

    def _mlp(self, x: "_Activations", layer: int) -> Iterator[Op]:
        yield self._up(x, layer, x.inner)
        yield from self._add_to_residual(x, x.inner, layer, "down")

    def _experts(self, x: "_Activations", layer: int) -> Iterator[Op]:
        router, down = self._matrices[layer, "router"], self._matrices[layer, "down"]
        yield Matmul(x.batch, x.hidden.whole, router, x.expert_scores, self._norms[layer, "up"])
        yield Route(x.batch, x.expert_scores, x.routes, self._shape.softmax_among_picks)
        yield self._up(x, layer, x.expert_inner, x.routes)
        yield from x.expert_inner.gather
        yield Matmul(x.batch, x.expert_inner.whole, down, x.expert_outputs, routes=x.routes)
        yield Combine(x.batch, x.expert_outputs, x.routes, x.hidden.own)
        yield from x.hidden.gather

    def _up(self, x: "_Activations", layer: int, out: Sliced, routes: Routes | None = None) -> Op:
        weights, norm = self._matrices[layer, "up"], self._norms[layer, "up"]
        activation = ACTIVATIONS[self._shape.hidden_act]
        return Matmul(
            x.batch, x.hidden.whole, weights, out.own, norm, activation=activation, routes=routes
        )

    def _add_to_residual(
        self, x: "_Activations", inner: Sliced, layer: int, role: str
    ) -> Iterator[Op]:
        norm = self._norms.get((layer, role))
        target = x.unnormed if norm else x.hidden
        yield from inner.gather
        yield Matmul(
            x.batch, inner.whole, self._matrices[layer, role], target.own, accumulate=not norm
        )
        yield from target.gather
        if norm:
            yield AddNormed(x.batch, target.whole, norm, x.hidden.whole)


class _Activations:
    """Those that only some models need are made when an op first asks."""

    def __init__(self, blueprint: Blueprint, batch: Batch) -> None:
        shape, rank = self._shape, self._rank = blueprint.shape, blueprint.rank
        self.batch, heads = batch, rank.heads(shape)
        self.qkv = self._zeros(
            batch.max_rows, (len(heads.query) + 2 * len(heads.kv)) * shape.head_dim
        )
        self.attended = Sliced(
            batch, rank, [dims_of(shape, r.heads(shape).query) for r in rank.all()]
        )
        self.hidden = self._sliced(shape.hidden)
        self.residual = self.hidden.whole if shape.names.output_norms else self.hidden.own
        """The part of `hidden` that layers add to."""

    @cached_property
    def unnormed(self) -> Sliced:
        return self._sliced(self._shape.hidden)

    @cached_property
    def inner(self) -> Sliced:
        return self._sliced(self._shape.intermediate)

    @cached_property
    def routes(self) -> Routes:
        return Routes(self.batch, self._shape.experts, self._shape.picks)

    @cached_property
    def expert_scores(self) -> torch.Tensor:
        return self._zeros(self.batch.max_rows, self._shape.experts)

    @cached_property
    def expert_inner(self) -> Sliced:
        return self._sliced(self._shape.expert_intermediate, self._shape.picks)

    @cached_property
    def expert_outputs(self) -> torch.Tensor:
        return self._zeros(self.routes.max_trips, self.hidden.own.shape[1])

    def _sliced(self, width: int, per_row: int = 1) -> Sliced:
        return Sliced(
            self.batch,
            self._rank,
            [each.share(width) for each in self._rank.all()],
            per_row=per_row,
        )

    def _zeros(self, *shape: int) -> torch.Tensor:
        return resident_zeros(shape, torch.float32, self.batch.device)
