"""Routing tokens to experts, and running those."""

import torch

from kvrelay_kernels import ops
from kvrelay_kernels.matrix import Unpacked
from tests.kernels.runs import batch_of, seed

SPREAD = range(2), range(2, 3), range(3, 5)


def experts(kernels, dtype, rows, renormalize, parts=(range(5),)):
    """`rows` are some of the same 40. Each goes to three of five experts, then through a norm.

    Each of `parts` has matrices of its own, as a rank has under expert parallelism.
    """
    seed(0)
    device, count = kernels.device, len(rows)
    ups, downs = torch.randn(5, 2 * 20, 24) / 5, torch.randn(5, 24, 20) / 5
    x, scores = torch.randn(40, 24)[rows].to(device), torch.randn(40, 5).round()[rows].to(device)
    norm, batch = ops.Norm(torch.randn(24).to(device), 0.1), batch_of(count, device=device)
    inner, outputs = (torch.zeros(3 * count, width, device=device) for width in (20, 24))
    routes, mixed = ops.Routes(batch, 5, 3), x.clone()
    step = [ops.Route(batch, scores, routes, renormalize)]
    for part in parts:
        up, down = (
            kernels.pack(Unpacked(each[part].flatten(0, 1), None, each is ups, len(part), dtype))
            for each in (ups, downs)
        )
        own = routes.only_to(part)
        step.append(ops.Matmul(batch, x, up, inner, activation=ops.Activation.SILU, routes=own))
        step.append(ops.Matmul(batch, inner, down, outputs, routes=own))
    step += [ops.Combine(batch, outputs, routes, mixed), ops.AddNormed(batch, mixed, norm, x)]
    kernels.record(step)()
    return x.cpu()


def experts_among_equals(kernels, scoring):
    """Of four groups of three, the last three tie. So do two experts in each."""
    batch = batch_of(1, device=kernels.device)
    scores = torch.tensor([[0.0, 0, 0, 0, 1, 1, 1, 0, 1, 1, 1, 0]], device=kernels.device)
    routes = ops.Routes(batch, 12, 3)
    kernels.record([ops.Route(batch, scores, routes, True, 1, scoring, None, 4, 2)])()
    return routes.chosen.tolist()


def route_by_sigmoid(kernels, renormalize, groups):
    """Returns the sums of each row's chosen vectors, times their weights."""
    seed(0)
    device, batch = kernels.device, batch_of(20, device=kernels.device)
    scores, bias = torch.randn(20, 12).to(device), torch.randn(12).to(device) / 3
    routes, x, out = (
        ops.Routes(batch, 12, 3),
        torch.randn(60, 5).to(device),
        torch.ones(20, 5, device=device),
    )
    route = ops.Route(
        batch,
        scores,
        routes,
        renormalize,
        2.5,
        ops.Scoring.SIGMOID,
        bias,
        groups,
        min(groups, 2),
        0.1,
    )
    kernels.record([route, ops.Combine(batch, x, routes, out, accumulate=False)])()
    return torch.cat([out.cpu(), routes.chosen.view(20, 3).cpu()], 1)
