"""The ops that write and read KV, one sequence after another."""

from collections.abc import Iterator

import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Span
from kvrelay_kernels.reference.activations import as_left_of, capped, normed

_OverHeads = ops.RopeStore | ops.Attend | ops.SelectKeys


def run_rotate(op: ops.Rotate, rows: int) -> None:
    heads = op.x[:rows].unflatten(1, (-1, op.head_dim))
    heads[:] = normed(heads, op.norm)
    part = heads[..., op.first_dim :][..., : op.sizes["rotated"]]
    rotations = op.rotations[(op.batch.rotation_rows[:rows] - op.earlier).clip(0).tolist(), None]
    cos, sin = rotations.chunk(2, dim=-1)
    pair = (part[..., ::2], part[..., 1::2]) if op.interleaved else part.chunk(2, dim=-1)
    _turn(pair[0], pair[1], cos, -sin if op.inverse else sin)


def run_rope_store(op: ops.RopeStore, rows: int) -> None:
    widths = op.query_heads * op.key_dim, op.kv_heads * op.key_dim, op.kv_heads * op.value_dim
    queries, keys, values = op.qkv[:rows].split_with_sizes(widths, dim=1)
    cos, sin = torch.ones(1), torch.zeros(1)
    if op.rotations is not None:
        cos, sin = op.rotations[op.batch.rotation_rows[:rows].tolist(), None].chunk(2, dim=-1)
    for part, norm in zip((queries, keys), op.norms or (None, None), strict=True):
        heads = part.view(rows, part.shape[1] // op.key_dim, op.key_dim)
        heads[:] = normed(heads, norm)
        _turn(heads[..., : op.key_dim // 2], heads[..., op.key_dim // 2 :], cos, sin)
    values = normed(values.unflatten(1, (op.kv_heads, -1)), op.value_norm)
    cache, shape = op.batch.cache, (rows, len(op.batch.cache.heads), op.layer.span, -1)
    halves = [half.reshape(shape).transpose(1, 2) for half in (keys, values)]
    for span, own in _by_span(op):
        rate, lane = op.layer.rate, op.layer.lane
        skipped = (-1 - span.start - op.layer.lead) % rate
        positions = range(span.start - lane, span.start - lane + len(span.tokens))[skipped::rate]
        if positions:
            cache.write(
                span.blocks, positions, [h[own][skipped::rate] for h in halves], _layers(op)
            )


def run_attend(op: ops.Attend, rows: int) -> None:
    floats = op.batch.cache.layout.floats
    for span, own in _by_span(op):
        keys, values = _read(op, span)
        position, seen = torch.arange(span.start, len(keys))[:, None], torch.arange(len(keys))
        latest = position if op.ahead is None else position + op.ahead[own]
        visible = (seen >= _oldest(op, position).clamp(min=op.skips_first)) & (
            (seen <= latest) | (op.sight is ops.Sight.WHOLE_BLOCK)
        )
        for row, listed in enumerate(() if op.selected is None else op.selected[own].long()):
            visible[row] &= torch.isin(seen, listed[1 : 1 + listed[0]])
        values[~visible.any(0)] = 0  # They may be NaN.

        queries = op.queries[own, : op.query_heads * op.key_dim].unflatten(1, (op.query_heads, -1))
        if op.latent_queries is not None:
            rest = op.latent_queries[own].unflatten(1, (op.query_heads, -1))
            queries, keys = torch.cat([queries, rest], -1), torch.cat([keys, values], -1)
        if op.query_scales is not None:
            queries = queries * op.query_scales[position, None]
        queries = as_left_of(queries, floats).unflatten(1, (op.kv_heads, -1))
        scores = capped(torch.einsum("thgd,shd->hgts", queries, keys), op.cap / op.scale)
        top = scores.masked_fill_(~visible, -torch.inf).amax(-1, keepdim=True).clamp(min=-1e30)
        weights = as_left_of(torch.exp((scores - top) * op.scale), floats)
        total = weights.sum(-1, keepdim=True)
        if op.sinks is not None:
            total += torch.exp(op.sinks.view(op.kv_heads, -1, 1, 1) - top * op.scale)
        weights /= total.clamp(min=1e-30)
        op.out[own] = torch.einsum("hgts,shd->thgd", weights, values).flatten(1)
        if op.log_totals is not None:
            op.log_totals[own] = (top * op.scale + total.log()).view(op.query_heads, -1).T


def run_merge_attended(op: ops.MergeAttended, rows: int) -> None:
    share = (op.x_log_totals[:rows] - op.out_log_totals[:rows]).sigmoid()[..., None]
    x, out = (each[:rows].unflatten(1, (op.sizes["heads"], -1)) for each in (op.x, op.out))
    out.lerp_(x, share)


def run_select_keys(op: ops.SelectKeys, rows: int) -> None:
    rate, lead, floats = op.layer.rate, op.layer.lead, op.batch.cache.layout.floats
    for span, own in _by_span(op):
        keys = _read(op, span)[1][:, 0]
        for end, row in enumerate(range(rows)[own], span.start + 1 + lead):
            chosen = torch.arange(1, end // rate + 1) * rate - 1 - op.layer.lane - lead
            if op.queries is not None and op.weights is not None:
                queries = as_left_of(op.queries[row], floats).view(op.query_heads, -1)
                scores = op.weights[row] @ (queries @ keys[chosen].T).relu()
                scores[: op.keeps_first] = torch.inf
                chosen = chosen[scores.argsort(descending=True, stable=True)[: op.top_k].sort()[0]]
            if op.whole_groups:
                groups = ((chosen + lead) // rate * rate)[:, None] + torch.arange(rate)
                chosen = torch.cat([groups.flatten(), torch.arange(end - end % rate, end)])
                chosen = chosen[lead:] - lead
            op.out[row, 0], op.out[row, 1 : 1 + len(chosen)] = len(chosen), chosen


def _turn(a: torch.Tensor, b: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def _oldest(op: ops.Attend, position: torch.Tensor) -> torch.Tensor:
    if not op.window:
        return position * 0
    if op.sight is ops.Sight.CHUNKED:
        return position - position % op.window
    return (position if op.sight is ops.Sight.SLIDING else position[:1]) + 1 - op.window


def _layers(op: _OverHeads) -> slice:
    return slice(op.layer.index, op.layer.index + op.layer.span)


def _read(op: _OverHeads, span: Span) -> list[torch.Tensor]:
    """The keys and values up to the span's end, as [token][KV head][dim]."""
    end = span.start + len(span.tokens)
    halves = op.batch.cache.read(span.blocks, range(end), _layers(op))
    return [half.transpose(1, 2).reshape(end, op.kv_heads, -1).float() for half in halves]


def _by_span(op: _OverHeads) -> Iterator[tuple[Span, slice]]:
    """Each span, and its rows in the batch."""
    for span, first in zip(op.batch.spans(op.layer.group), op.batch.span_starts(), strict=True):
        yield span, slice(first, first + len(span.tokens))
