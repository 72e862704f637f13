"""The reference backend, with every op that has no recurrent state."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Span
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import Quantized, WeightDtype, WeightQuant, stack
from kvrelay_kernels.reference import recurrent
from kvrelay_kernels.reference.activations import ACTIVATIONS
from kvrelay_kernels.sampled import Logprobs, SamplerOutput
from kvrelay_kernels.sampling import IN_PROMPT, Constraints, FlatSampling, SamplingMetadata

CHUNK_ROWS = 1024  # Converting so many rows at a time keeps the float32 copy small.


class ReferenceKernels(ops.Kernels):
    backend = "reference"
    numerics = "reference"
    device = HOST

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._ops_done = 0

    def pack(self, source: Unpacked, /) -> Matrix:
        packing = Packing(source, 1, 1)
        whole = stack([rows for _, rows in packing.chunks(CHUNK_ROWS)])
        if isinstance(whole, Quantized):
            return packing.finish(whole.codes, whole.headers)
        return packing.finish(whole)

    def record(self, recorded: Sequence[ops.Op], /) -> Callable[[], None]:
        def run() -> None:
            torch.set_num_threads(self._threads)
            for op in recorded:
                if isinstance(op, ops.Collective):
                    op()
                elif op.batch.rows:
                    REPLAY[type(op)](op, op.batch.rows)
                self._ops_done += 1

        return run

    def sample(self, logits: torch.Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        FlatSampling(logits, metadata)  # Only for its checks.
        output = SamplerOutput([], {})
        for index, record in enumerate(metadata.params):
            params = SimpleNamespace(**{name: record[name].item() for name in record.dtype.names})
            row, constraints = logits[params.row], metadata.constraints.get(index, Constraints())
            token = params.given
            if token < 0:
                token = _pick(_adjusted(row, params, constraints, metadata.counts.data), params)
            output.tokens.append(token if row.isfinite().all() else -1)
            if output.tokens[-1] >= 0 and params.top_logprobs >= 0:
                output.logprobs[index] = _logprobs(row, token, params)
        return output

    def progress(self) -> int:
        return self._ops_done

    def threads(self) -> int:
        return self._threads


def run_embed(op: ops.Embed, rows: int) -> None:
    wanted = torch.from_numpy(op.batch.tokens[:rows] - op.first_token)
    nearest = wanted.clamp(0, op.table.outputs - 1)
    found = _floats(op.table, nearest) * op.scale
    if op.positions is not None:
        found += op.positions[op.batch.positions[:rows].tolist()]
    op.out[:rows] = torch.where((wanted == nearest)[:, None], found, 0)


def run_select_rows(op: ops.SelectRows, rows: int) -> None:
    op.out[:rows] = op.x[op.batch.sources[:rows].tolist()]


def run_add_normed(op: ops.AddNormed, rows: int) -> None:
    op.out[:rows] += _normed(op.x[:rows], op.norm)


def run_norm_groups(op: ops.NormGroups, rows: int) -> None:
    groups = op.x[:rows].unflatten(1, (-1, op.size))
    normed = functional.rms_norm(groups, [op.size], eps=op.norm.epsilon).flatten(1)
    op.out[:rows] = (normed.unflatten(1, (-1, len(op.norm.weight))) * op.norm.weight).flatten(1)


def run_copy_columns(op: ops.CopyColumns, rows: int) -> None:
    columns = _normed(op.x[:rows], op.norm)[:, op.first : op.first + op.count]
    op.out[:rows, op.at : op.at + op.count] = columns


def run_combine(op: ops.Combine, rows: int) -> None:
    assignments = slice(rows * op.routes.top_k)
    weighed = op.x[assignments] * op.routes.weights[assignments, None]
    sums = weighed.unflatten(0, (rows, -1)).sum(1)
    op.out[:rows] = op.out[:rows] + sums if op.accumulate else sums


def _floats(matrix: Matrix, rows: torch.Tensor) -> torch.Tensor:
    if isinstance(matrix.dtype, WeightQuant) and matrix.headers is not None:
        whole = Quantized(matrix.dtype, matrix.data, matrix.headers, matrix.inputs, matrix.order)
        return whole[rows].floats()
    return matrix.data[rows].float()


def _as_left_of(x: torch.Tensor, dtype: WeightDtype) -> torch.Tensor:
    if dtype in (WeightQuant.INT8, WeightQuant.INT4):
        unit = x.abs().amax(-1, keepdim=True).clamp(min=2**-100) / 32767
        return (x / unit).round() * unit
    return x.bfloat16().float() if dtype == torch.bfloat16 else x


def _normed(x: torch.Tensor, norm: ops.Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _capped(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def run_matmul(op: ops.Matmul, rows: int) -> None:
    weights, count = op.weights, rows * op.top_k
    x = _as_left_of(_normed(op.x[: count // op.assignments_per_input], op.norm), weights.dtype)
    chosen = op.routes.chosen[:count] if op.routes else torch.zeros(rows, dtype=torch.int32)
    for expert in chosen.unique():
        assignments = (chosen == expert).nonzero().flatten()
        columns = torch.arange(weights.columns(1)) + expert * weights.columns(1)
        left = x[assignments // op.assignments_per_input]
        y = torch.cat(
            [left @ _floats(weights, part).T for part in columns.split(CHUNK_ROWS)], dim=-1
        )
        if weights.bias is not None:
            y += weights.bias[columns]
        activate = ACTIVATIONS[op.activation]
        y = _capped(activate(y[:, ::2]) * y[:, 1::2] if weights.gated else activate(y), op.cap)
        y = y * op.scale * (op.out[assignments] if op.multiply else 1)
        op.out[assignments] = op.out[assignments] + y if op.accumulate else y


def run_route(op: ops.Route, rows: int) -> None:
    routes, merits = op.routes, (scores := op.scores[:rows])
    if op.sigmoid:
        merits = (scores.sigmoid() + (0 if op.bias is None else op.bias)).view(rows, op.groups, -1)
        of_groups = merits.sort(descending=True).values[..., :2].sum(-1)
        dropped = of_groups.argsort(dim=-1, descending=True, stable=True)[:, op.top_groups :]
        merits[torch.arange(rows)[:, None], dropped] = -torch.inf
    best = merits.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, : routes.top_k]
    weights = (scores.sigmoid() if op.sigmoid else scores.softmax(-1)).gather(1, best)
    if op.renormalize:
        weights /= weights.sum(-1, keepdim=True) + op.epsilon
    routes.chosen[: best.numel()] = best.ravel()
    routes.weights[: best.numel()] = weights.ravel() * op.scale


def run_rope_store(op: ops.RopeStore, rows: int) -> None:
    batch, layout = op.batch, op.batch.cache.layout
    heads = op.qkv[:rows].unflatten(1, (-1, layout.head_dim))
    parts = heads[:, : op.query_heads], heads[:, op.query_heads : -layout.heads]
    for part, norm in zip(parts, op.norms or (None, None), strict=True):
        part[:] = _normed(part, norm)
    cos, sin = op.rotations[batch.rotation_rows[:rows].tolist(), None].chunk(2, dim=-1)
    a, b = heads[:, : -layout.heads].chunk(2, dim=-1)
    heads[:, : -layout.heads] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
    for span, own in _by_span(op):
        halves = heads[own, None, op.query_heads :].chunk(2, dim=2)
        positions = range(span.start, span.start + len(span.tokens))
        batch.cache.write(span.blocks, positions, halves, slice(op.layer.index, op.layer.index + 1))


def run_attend(op: ops.Attend, rows: int) -> None:
    cache, layout = op.batch.cache, op.batch.cache.layout
    for span, own in _by_span(op):
        qkv, out, end = op.qkv[own], op.out[own], span.start + len(span.tokens)
        keys, values = cache.read(
            span.blocks, range(end), slice(op.layer.index, op.layer.index + 1)
        )
        values[: max(span.start + 1 - (op.window or end), 0)] = 0  # They may be NaN.
        queries = qkv[:, : out.shape[1]].unflatten(1, (layout.heads, -1, layout.head_dim))
        scores = torch.einsum(
            "thgd,shd->hgts", _as_left_of(queries, layout.floats), keys[:, 0].float()
        )
        behind = torch.arange(span.start, end)[:, None] - torch.arange(end)
        scores = _capped(scores, op.cap / op.scale)
        scores.masked_fill_((behind < 0) | (behind >= (op.window or end)), -torch.inf)
        scores[..., : op.skips_first] = -torch.inf
        weights = torch.exp((scores - scores.amax(-1, keepdim=True)) * op.scale)
        weights = _as_left_of(weights, layout.floats)
        weights /= weights.sum(-1, keepdim=True)
        out[:] = torch.einsum("hgts,shd->thgd", weights, values[:, 0].float()).flatten(1)


def _by_span(op: ops.RopeStore | ops.Attend) -> Iterator[tuple[Span, slice]]:
    """Each span, and its rows in the batch."""
    for span, first in zip(op.batch.spans(op.layer.group), op.batch.span_starts(), strict=True):
        yield span, slice(first, first + len(span.tokens))


REPLAY = ops.replay_table(globals() | vars(recurrent))


def _adjusted(
    logits: torch.Tensor, params: SimpleNamespace, constraints: Constraints, kept: torch.Tensor
) -> torch.Tensor:
    counts = torch.tensor(constraints.draft, dtype=torch.int64).bincount(minlength=len(logits))
    if params.counts_row >= 0:
        counts += kept[params.counts_row]
    penalty, generated = params.repetition_penalty, (counts % IN_PROMPT).double()
    scores = torch.where(logits > 0, logits / penalty, logits * penalty).where(counts > 0, logits)
    shifts = -(params.frequency_penalty * generated + params.presence_penalty) * (generated > 0)
    for token, bias in constraints.logit_bias.items():
        shifts[token] += bias
    scores += shifts.float()
    if constraints.allowed is not None:
        bits = np.unpackbits(np.frombuffer(constraints.allowed, np.uint8), bitorder="little")
        scores[torch.from_numpy(bits[: len(scores)] == 0)] = -torch.inf
    return scores.double()


def _logprobs(logits: torch.Tensor, token: int, params: SimpleNamespace) -> Logprobs:
    logprobs = logits.log_softmax(-1)
    ranked = logits.argsort(descending=True, stable=True)
    best = ranked[: params.top_logprobs]
    top = tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    rank = 0 if params.given < 0 else 1 + int((ranked == token).nonzero())
    return Logprobs(float(logprobs[token]), top, rank)


def _pick(scores: torch.Tensor, params: SimpleNamespace) -> int:
    if not scores.max().isfinite():
        return -1
    if params.temperature == 0:
        return int(scores.argmax())
    weights = torch.exp((scores - scores.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    if 0 < params.top_k < len(scores):
        weights[scores < scores.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, params.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, params.uniform * mass[-1], right=True))
