"""The ops in plain torch: the oracle for the other tiers, and the fallback without a compiler."""

from collections.abc import Callable, Sequence
from typing import assert_never

import numpy as np
import torch
from torch.nn import functional

from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.ops import (
    Activation,
    AddNormed,
    Attend,
    Combine,
    Compute,
    Embed,
    Exchange,
    Matmul,
    Norm,
    Op,
    RopeStore,
    Route,
    SelectRows,
    check_draws,
)
from kvrelay_kernels.quantized import Coding, Quantized, WeightDtype, stack

STRETCH = 1024  # Widening so many rows at a time keeps the float32 copy small.
ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
}


class ReferenceKernels:
    tier = "reference"
    numerics = "reference"
    device = HOST

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._ops_done = 0

    def pack(self, source: Unpacked, /) -> Matrix:
        packing = Packing(source, 1, 1)
        whole = stack([rows for _, rows in packing.stretches(STRETCH)])
        if isinstance(whole, Quantized):
            return packing.finish(whole.codes, whole.headers)
        return packing.finish(whole)

    def record(self, ops: Sequence[Op], /) -> Callable[[], None]:
        def run() -> None:
            torch.set_num_threads(self._threads)
            for op in ops:
                if isinstance(op, Exchange):
                    op()
                elif op.batch.rows:
                    _run(op, op.batch.rows)
                self._ops_done += 1

        return run

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Pick | None]:
        check_draws(logits, HOST, draws)
        return [_sample(logits[draw.row], draw) for draw in draws]

    def rest(self) -> None:
        pass

    def progress(self) -> int:
        return self._ops_done

    def threads(self) -> int:
        return self._threads


def _run(op: Compute, rows: int) -> None:
    match op:
        case Embed():
            wanted = torch.from_numpy(op.batch.tokens[:rows] - op.first_token)
            nearest = wanted.clamp(0, op.table.outputs - 1)
            found = _floats(op.table, nearest) * op.scale
            if op.positions is not None:
                found += op.positions[op.batch.positions[:rows].tolist()]
            op.out[:rows] = torch.where((wanted == nearest)[:, None], found, 0)
        case SelectRows():
            op.out[:rows] = op.x[op.batch.sources[:rows].tolist()]
        case Matmul():
            _matmul(op, rows)
        case AddNormed():
            op.out[:rows] += _normed(op.x[:rows], op.norm)
        case Route():
            _route(op, rows)
        case Combine():
            trips = slice(rows * op.routes.picks)
            weighed = op.x[trips] * op.routes.weights[trips, None]
            op.out[:rows] += weighed.unflatten(0, (rows, -1)).sum(1)
        case RopeStore():
            _rope_store(op)
        case Attend():
            _attend(op)
        case _:
            assert_never(op)


def _floats(matrix: Matrix, rows: torch.Tensor) -> torch.Tensor:
    if isinstance(matrix.dtype, Coding) and matrix.headers is not None:
        whole = Quantized(matrix.dtype, matrix.data, matrix.headers, matrix.inputs, matrix.order)
        return whole[rows].floats()
    return matrix.data[rows].float()


def _as_left_of(x: torch.Tensor, dtype: WeightDtype) -> torch.Tensor:
    if dtype in (Coding.INT8, Coding.INT4):
        unit = x.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 32767
        return (x / unit).round() * unit
    return x.bfloat16().float() if dtype == torch.bfloat16 else x


def _normed(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _capped(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _matmul(op: Matmul, rows: int) -> None:
    weights, count = op.weights, rows * op.picks
    x = _as_left_of(_normed(op.x[: count // op.trips_per_input], op.norm), weights.dtype)
    chosen = op.routes.chosen[:count] if op.routes else torch.zeros(rows, dtype=torch.int32)
    for expert in chosen.unique():
        trips = (chosen == expert).nonzero().flatten()
        columns = torch.arange(weights.columns(1)) + expert * weights.columns(1)
        left = x[trips // op.trips_per_input]
        y = torch.cat([left @ _floats(weights, part).T for part in columns.split(STRETCH)], dim=-1)
        if weights.bias is not None:
            y += weights.bias[columns]
        activate = ACTIVATIONS[op.activation]
        y = _capped(activate(y[:, ::2]) * y[:, 1::2] if weights.gated else activate(y), op.cap)
        op.out[trips] = op.out[trips] + y if op.accumulate else y


def _route(op: Route, rows: int) -> None:
    routes, scores = op.routes, op.scores[:rows]
    best = scores.argsort(dim=-1, descending=True, stable=True)[:, : routes.picks]
    among_all = scores.softmax(-1).gather(1, best)
    weights = scores.gather(1, best).softmax(-1) if op.among_picks else among_all
    routes.chosen[: best.numel()], routes.weights[: best.numel()] = best.ravel(), weights.ravel()


def _rope_store(op: RopeStore) -> None:
    batch, layout = op.batch, op.batch.cache.layout
    heads = op.qkv[: batch.rows].unflatten(1, (-1, layout.head_dim))
    parts = heads[:, : op.query_heads], heads[:, op.query_heads : -layout.heads]
    for part, norm in zip(parts, op.norms or (None, None), strict=True):
        part[:] = _normed(part, norm)
    cos, sin = op.rotations[batch.rotation_rows[: batch.rows].tolist(), None].chunk(2, dim=-1)
    a, b = heads[:, : -layout.heads].chunk(2, dim=-1)
    heads[:, : -layout.heads] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    for span, rows in zip(batch.spans(), _by_span(op, heads), strict=True):
        halves = rows[:, None, op.query_heads :].chunk(2, dim=2)
        positions = range(span.start, span.start + len(rows))
        batch.cache.write(span.blocks, positions, halves, slice(op.layer, op.layer + 1))


def _attend(op: Attend) -> None:
    cache, layout = op.batch.cache, op.batch.cache.layout
    parts = zip(op.batch.spans(), _by_span(op, op.qkv), _by_span(op, op.out), strict=True)
    for span, qkv, out in parts:
        end = span.start + len(qkv)
        keys, values = cache.read(span.blocks, range(end), slice(op.layer, op.layer + 1))
        queries = qkv[:, : out.shape[1]].unflatten(1, (layout.heads, -1, layout.head_dim))
        scores = torch.einsum(
            "thgd,shd->hgts", _as_left_of(queries, layout.floats), keys[:, 0].float()
        )
        behind = torch.arange(span.start, end)[:, None] - torch.arange(end)
        scores = _capped(scores, op.cap / op.scale)
        scores.masked_fill_((behind < 0) | (behind >= (op.window or end)), -torch.inf)
        weights = torch.exp((scores - scores.amax(-1, keepdim=True)) * op.scale)
        weights = _as_left_of(weights, layout.floats)
        weights /= weights.sum(-1, keepdim=True)
        out[:] = torch.einsum("hgts,shd->thgd", weights, values[:, 0].float()).flatten(1)


def _by_span(op: Op, rows: torch.Tensor) -> Sequence[torch.Tensor]:
    return rows[: op.batch.rows].split_with_sizes([len(span.tokens) for span in op.batch.spans()])


def _sample(logits: torch.Tensor, draw: Draw) -> Pick | None:
    scores = logits.clone()
    seen = logits[list(draw.penalized)]
    scores[list(draw.penalized)] = torch.where(
        seen > 0, seen / draw.repetition_penalty, seen * draw.repetition_penalty
    )
    scores[list(draw.shifts)] += torch.tensor(list(draw.shifts.values()))
    if draw.allowed is not None:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), bitorder="little")
        scores[torch.from_numpy(bits[: len(scores)] == 0)] = -torch.inf
    if not (logits.isfinite().all() and scores.max().isfinite()):
        return None

    token = _pick(scores.double(), draw) if draw.given is None else draw.given
    if draw.top_logprobs is None:
        return Pick(token)
    logprobs = logits.log_softmax(-1)
    ranked = logits.argsort(descending=True, stable=True)
    best = ranked[: draw.top_logprobs]
    top = tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    rank = 0 if draw.given is None else 1 + int((ranked == token).nonzero())
    return Pick(token, float(logprobs[token]), top, rank)


def _pick(scores: torch.Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(scores.argmax())
    weights = torch.exp((scores - scores.max()) / draw.temperature)
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(scores):
        weights[scores < scores.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
