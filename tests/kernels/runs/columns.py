"""Ops that copy or map columns."""

import torch

from kvrelay_kernels import ops
from tests.kernels.runs import batch_of, seed


def copy_columns(kernels, normed):
    """Returns the result, and what it should be."""
    seed(0)
    x, out, weight, device = torch.randn(3, 70), torch.randn(3, 50), torch.rand(70), kernels.device
    expected, out = out.clone(), out.to(device)
    expected[:, 5:38] = (torch.rms_norm(x, [70], weight, 0.1) if normed else x)[:, 20:53]
    norm = ops.Norm(weight.to(device), 0.1) if normed else None
    batch = batch_of(3, device=device)
    kernels.record([ops.CopyColumns(batch, x.to(device), out, 20, 33, 5, norm)])()
    return out.cpu(), expected


MAPPINGS = [
    {"activation": ops.Activation.EXACT_GELU, "scale": 3.0},
    {"low": -0.5, "high": 0.25, "multiply": True},
    {"accumulate": True, "only": torch.tensor([[1.0], [0], [1]])},
]


def map_columns(kernels, mapping):
    seed(0)
    x, out = (torch.randn(3, width).to(kernels.device) for width in (70, 50))
    options = {k: v.to(x) if torch.is_tensor(v) else v for k, v in MAPPINGS[mapping].items()}
    kernels.record([ops.MapColumns(batch_of(3, device=x.device), x, out, 20, 33, 5, **options)])()
    return out.cpu()
