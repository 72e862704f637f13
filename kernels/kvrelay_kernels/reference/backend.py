"""The reference backend, with every op that reads no cache."""

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.hadamard import rotate_back
from kvrelay_kernels.matrix import Matrix, Packing, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import Quantized, WeightQuant, stack
from kvrelay_kernels.reference import attention, recurrent
from kvrelay_kernels.reference.activations import ACTIVATIONS, as_input_of, capped, normed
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
        packing = Packing(source, 1, 1, rotates=True)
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
            token, reported = params.given, row
            if token < 0:
                scores = _adjusted(row, params, constraints, metadata.counts.data)
                token, weights = _pick(scores, params)
                if params.processed and weights is not None:
                    reported = (scores / params.temperature).where(weights > 0, -torch.inf)
            output.tokens.append(token if row.isfinite().all() else -1)
            if output.tokens[-1] >= 0 and params.top_logprobs >= 0:
                output.logprobs[index] = _logprobs(reported, token, params)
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
    op.out[:rows] = (op.out[:rows] + normed(op.x[:rows], op.norm)) * op.scale


def run_norm_groups(op: ops.NormGroups, rows: int) -> None:
    groups = op.x[:rows].unflatten(1, (-1, op.size))
    unit = functional.rms_norm(groups, [op.size], eps=op.norm.epsilon).flatten(1)
    op.out[:rows] = (unit.unflatten(1, (-1, len(op.norm.weight))) * op.norm.weight).flatten(1)


def run_copy_columns(op: ops.CopyColumns, rows: int) -> None:
    columns = normed(op.x[:rows], op.norm)[:, op.first : op.first + op.count]
    op.out[:rows, op.at : op.at + op.count] = columns


def run_map_columns(op: ops.MapColumns, rows: int) -> None:
    x, out = op.x[:rows, op.first : op.first + op.count], op.out[:rows, op.at : op.at + op.count]
    y = ACTIVATIONS[op.activation]((x * op.scale).clamp(op.low, op.high))
    y = y + out if op.accumulate else y * out if op.multiply else y
    out[:] = y if op.only is None else y.where(op.only[:rows] != 0, out)


def run_gather_columns(op: ops.GatherColumns, rows: int) -> None:
    op.out[:rows] = op.x[:rows, op.sources.clamp(min=0).long()].where(op.sources >= 0, op.missing)


def run_read_streams(op: ops.ReadStreams, rows: int) -> None:
    streams = op.streams[:rows].unflatten(1, (-1, op.sizes["width"]))
    weights = (op.mixes[:rows] * op.scales + op.bias)[:, : streams.shape[1], None].sigmoid()
    op.out[:rows] = ((weights + op.epsilon) * streams).sum(1)


def run_write_streams(op: ops.WriteStreams, rows: int) -> None:
    streams = op.out[:rows].unflatten(1, (-1, op.sizes["width"]))
    logits = (op.mixes[:rows] * op.scales + op.bias).view(rows, -1, streams.shape[1])
    matrix = logits[:, 2:].softmax(-1) + op.epsilon
    for axis in [1, *[2, 1] * (op.iterations - 1)]:
        matrix /= matrix.sum(axis, keepdim=True) + op.epsilon
    streams[:] = 2 * logits[:, 1, :, None].sigmoid() * op.x[:rows, None] + matrix.mT @ streams


def run_combine(op: ops.Combine, rows: int) -> None:
    assignments = slice(rows * op.routes.top_k)
    weighed = op.x[assignments] * (op.routes.weights[assignments, None] if op.weighs else 1)
    sums = weighed.unflatten(0, (rows, -1)).sum(1)
    op.out[:rows] = op.out[:rows] + sums if op.accumulate else sums


def _floats(matrix: Matrix, rows: torch.Tensor) -> torch.Tensor:
    if isinstance(matrix.dtype, WeightQuant) and matrix.headers is not None:
        inputs = matrix.data[0].numel() if matrix.rotated else matrix.inputs
        parts = matrix.data, matrix.headers, inputs, matrix.order, matrix.factors
        floats = Quantized(matrix.dtype, *parts)[rows].floats()
        return rotate_back(floats)[:, : matrix.inputs] if matrix.rotated else floats
    return matrix.data[rows].float()


def run_matmul(op: ops.Matmul, rows: int) -> None:
    weights, count = op.weights, rows * op.top_k
    x = normed(op.x[: count // op.assignments_per_input], op.norm)
    x = x.repeat_interleave(op.assignments_per_input, dim=0)
    if op.routes and op.weighs_inputs:
        x = x * op.routes.weights[:count, None]
    x = as_input_of(x, weights)
    chosen = op.routes.chosen[:count] if op.routes else torch.zeros(rows, dtype=torch.int32)
    chosen = chosen - (op.routes.first_expert if op.routes else 0)
    for expert in chosen[(chosen >= 0) & (chosen < weights.experts)].unique():
        assignments = (chosen == expert).nonzero().flatten()
        columns = torch.arange(weights.columns(1)) + expert * weights.columns(1)
        left = x[assignments]
        y = torch.cat(
            [left @ _floats(weights, part).T for part in columns.split(CHUNK_ROWS)], dim=-1
        )
        if weights.bias is not None:
            y += weights.bias[columns]
        if op.added is not None:  # A gated matrix has the gate's and up's columns in turns.
            added = op.added[:rows].unflatten(1, (1 + weights.gated, -1)).mT.flatten(1)
            y = torch.where(torch.from_numpy(op.batch.adapters[:rows, None] < 0), y, y + added)
        activate = ACTIVATIONS[op.activation]
        if op.limit and weights.gated:
            y.clamp_(max=op.limit)[:, 1::2].clamp_(min=-op.limit).add_(op.up_offset)
        y = capped(activate(y[:, ::2]) * y[:, 1::2] if weights.gated else activate(y), op.cap)
        y = y * op.scale * (op.out[assignments] if op.multiply else 1)
        op.out[assignments] = op.out[assignments] + y if op.accumulate else y


def run_low_rank(op: ops.LowRank, rows: int) -> None:
    adapters = torch.from_numpy(op.batch.adapters[:rows])
    for adapter in adapters[adapters >= 0].unique().tolist():
        own, outs = adapters == adapter, op.out[:rows].split(list(op.table.widths), dim=1)
        for out, factors in itertools.zip_longest(outs, op.table.held.get(adapter, ())):
            x = op.x[:rows][own]
            out[own] = x @ factors.down.float().T @ factors.up.float() if factors else 0


def run_route(op: ops.Route, rows: int) -> None:
    routes, merits = op.routes, (scores := op.scores[:rows])
    weights = [scores.softmax(-1), scores.sigmoid(), functional.softplus(scores).sqrt()][op.scoring]
    if op.scoring != ops.Scoring.SOFTMAX or op.top_groups < op.groups:
        merits = (weights + (0 if op.bias is None else op.bias)).view(rows, op.groups, -1)
        of_groups = merits.sort(descending=True).values[..., : op.best_of_group].sum(-1)
        dropped = of_groups.argsort(dim=-1, descending=True, stable=True)[:, op.top_groups :]
        merits[torch.arange(rows)[:, None], dropped] = -torch.inf
    best = merits.flatten(1).argsort(dim=-1, descending=True, stable=True)[:, : routes.top_k]
    if op.table is not None:
        best = op.table[op.batch.tokens[:rows].tolist()].long()
    weights = weights.gather(1, best)
    if op.renormalize:
        weights /= weights.sum(-1, keepdim=True) + op.epsilon
    if op.expert_scales is not None:
        weights *= op.expert_scales[best]
    routes.chosen[: best.numel()] = best.ravel()
    routes.weights[: best.numel()] = weights.ravel() * op.scale


def run_route_to_all(op: ops.RouteToAll, rows: int) -> None:
    op.routes.chosen[:] = torch.arange(op.routes.max_assignments) % op.routes.experts


REPLAY = ops.replay_table(globals() | vars(attention) | vars(recurrent))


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
    best = ranked[: min(params.top_logprobs, int(logprobs.isfinite().sum()))]
    top = tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    rank = 0 if params.given < 0 else 1 + int((ranked == token).nonzero())
    return Logprobs(float(logprobs[token]), top, rank)


def _pick(scores: torch.Tensor, params: SimpleNamespace) -> tuple[int, torch.Tensor | None]:
    """Also returns the weights that a random token was drawn by."""
    if not scores.max().isfinite():
        return -1, None
    if params.temperature == 0:
        return int(scores.argmax()), None
    weights = torch.exp((scores - scores.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    if 0 < params.top_k < len(scores):
        weights[scores < scores.topk(params.top_k).values[-1]] = 0
    if params.top_p < 1:
        ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(0)
        weights[weights < ranked[torch.searchsorted(mass, params.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, params.uniform * mass[-1], right=True)), weights
