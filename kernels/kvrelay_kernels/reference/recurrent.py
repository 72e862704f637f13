"""The ops with recurrent state, one row after another."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from kvrelay_kernels import ops
from kvrelay_kernels.cells import NO_CELL, SAME_SEQUENCE
from kvrelay_kernels.reference.activations import ACTIVATIONS


def run_convolve(op: ops.Convolve, rows: int) -> None:
    (taps, channels), per_share = op.weights.shape, op.state.per_share
    for row, state in _rows_with_state(op, rows, taps - 1):
        stored = state.unflatten(1, (taps - 1, per_share)).transpose(0, 1)
        history = stored.flatten(1).clone()
        inputs = torch.cat([history[:, :channels], op.x[row, None]])
        sums = (inputs * op.weights).sum(0) + (0 if op.bias is None else op.bias)
        op.out[row], history[:, :channels] = ACTIVATIONS[op.activation](sums), inputs[1:]
        stored[:] = history.view(stored.shape)


def run_compress(op: ops.Compress, rows: int) -> None:
    channels = op.sizes["channels"]
    for row, state in _rows_with_state(op, rows, 3 * op.sizes["width"] // channels):
        means = state[0].view(-1, 3, channels)
        place = (op.batch.positions[row] + op.lead) % len(op.bias)
        if not place:
            means[-1], means[0] = means[0].clone(), 0
        old, total, sums = means.unbind(1)
        gates = (op.gates[row] + op.bias[place]).view(-1, channels)
        top = torch.maximum(old := old.where(total > 0, gates), gates)
        kept, weight, x = (old - top).exp(), (gates - top).exp(), op.x[row].view(-1, channels)
        means[:] = torch.stack([top, total * kept + weight, sums * kept + x * weight], 1)
        op.out[row] = means[-1, 2] / means[-1, 1]


def run_scan(op: ops.Scan, rows: int) -> None:
    heads, every = torch.arange(op.heads) + op.first_head, len(op.log_rates)

    def of_heads(at: int, dims: int, sharing: int) -> torch.Tensor:
        columns = op.x[:rows, at : at + every // sharing * dims]
        return torch.unflatten(columns, 1, (-1, dims))[:, heads // sharing]

    queries, keys = (
        of_heads(at, op.key_dim, op.heads_per_key) for at in (op.queries_at, op.keys_at)
    )
    values = of_heads(op.values_at, op.value_dim, 1)
    gates, second_gates = op.gates[:rows].tensor_split([len(op.step_bias)], dim=1)
    steps = functional.softplus(gates + op.step_bias).view(rows, every, -1)[:, heads]
    steps = steps.clamp(op.least_step, op.most_step)
    strengths, decays = steps[..., 0], torch.exp(-op.log_rates[heads, None].exp() * steps)
    if op.least_log_decay:
        raw = (gates + op.step_bias).view(rows, every, -1)[:, heads]
        decays = torch.exp(op.least_log_decay * (op.log_rates[heads, None].exp() * raw).sigmoid())
    if op.delta_rule:
        queries, keys = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
        queries, strengths = queries * op.key_dim**-0.5, second_gates[:, heads].sigmoid()
    floats = op.head_floats(op.key_dim, op.value_dim)
    for row, state in _rows_with_state(op, rows, floats):
        strips = state.view(-1, floats)[: op.heads].unflatten(1, (-1, op.key_dim, ops.STRIP))
        padded = strips.transpose(1, 2).flatten(2) * decays[row, :, :, None]
        matrices, update = padded[..., : op.value_dim], values[row]
        if op.delta_rule:
            update = update - torch.einsum("hk,hkv->hv", keys[row], matrices)
        matrices += torch.einsum("hk,h,hv->hkv", keys[row], strengths[row], update)
        skipped = 0 if op.skip is None else values[row] * op.skip[heads, None]
        op.out[row] = (torch.einsum("hk,hkv->hv", queries[row], matrices) + skipped).flatten()
        strips[:] = padded.unflatten(2, (-1, ops.STRIP)).transpose(1, 2)


def _rows_with_state(
    op: ops.Compress | ops.Convolve | ops.Scan, rows: int, floats_each: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields each row with the state before it, as [share][float], for the caller to update."""
    batch, (offset, per_share) = op.batch, op.state
    floats = range(offset, offset + per_share * floats_each)
    state = torch.zeros(len(batch.cache.heads), len(floats))
    for row, (slot, source, target) in enumerate(
        zip(batch.slots[:rows], *batch.cells, strict=False)
    ):
        if source == NO_CELL:
            state.zero_()
        elif source != SAME_SEQUENCE:
            state[:] = batch.cache.read_state(batch.tables.cell(slot, source), floats)
        yield row, state
        if target != NO_CELL:
            batch.cache.write_state(batch.tables.cell(slot, target), floats, state)
