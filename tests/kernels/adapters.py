"""A matmul over a batch of mixed adapters, on any backend."""

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from kvrelay_kernels import ops
from kvrelay_kernels.batch import MOST_ADAPTERS, NO_ADAPTER
from kvrelay_kernels.low_rank import Factors, LowRankTable
from kvrelay_kernels.matrix import Unpacked
from tests.kernels.runs import batch_of, seed

LAST = MOST_ADAPTERS - 1
RANKS = {0: (1, 4, 7), 3: (16, 0, 19), LAST: (5, 5, 0)}  # Of each adapter, for each part.
ADAPTERS = [3, NO_ADAPTER, 0, LAST, 3, 9, 0]  # Number 9 does not change this matrix.
FORMS = [(1, (1,), False), (77, (65, 3, 20), False), (600, (530, 530), True)]
each_form = pytest.mark.parametrize("form", FORMS, ids=str)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def adapted(kernels, dtype, form, rows=slice(None), adds=True):
    """A matmul with a mixed batch of adapters, and what it should give."""
    (inputs, widths, gated), device = form, kernels.device
    seed(0)
    x, weight = torch.randn(len(ADAPTERS), inputs), torch.randn(sum(widths), inputs) / inputs**0.5
    table, exact = LowRankTable(inputs, widths, dtype, device), x @ weight.T
    for adapter, ranks in RANKS.items():
        parts, own = [], torch.tensor(ADAPTERS) == adapter
        for rank, columns in zip(ranks, exact.split(widths, 1), strict=False):
            down = (torch.randn(rank, inputs) / inputs**0.5).to(dtype)
            up = torch.randn(rank, columns.shape[1]).to(dtype)
            columns[own] += x[own] @ down.float().T @ up.float()
            parts.append(Factors(down.to(device), up.to(device)) if rank else None)
        table.put(adapter, parts)
    exact = silu(exact[:, : widths[0]]) * exact[:, widths[0] :] if gated else silu(exact)
    x, batch = x[rows].to(device), batch_of(len(ADAPTERS[rows]), device=device)
    batch.take_adapters(np.array([ADAPTERS[rows]], np.int32))
    added = torch.full((len(x), sum(widths)), torch.nan, device=device)
    out = torch.zeros(len(x), exact.shape[1], device=device)
    matrix, options = kernels.pack(Unpacked(weight, gated=gated)), {"added": added} if adds else {}
    matmul = ops.Matmul(batch, x, matrix, out, activation=ops.Activation.SILU, **options)
    kernels.record([ops.LowRank(batch, x, table, added), matmul])()
    return out.cpu(), exact[rows]


def check_adapters(kernels, dtype, form):
    result, exact = adapted(kernels, dtype, form)
    torch.testing.assert_close(result, exact, rtol=1e-4, atol=1e-4)
    assert torch.equal(result[4:5], adapted(kernels, dtype, form, slice(4, 5))[0])
    assert torch.equal(result[1], adapted(kernels, dtype, form, adds=False)[0][1])
    return result
