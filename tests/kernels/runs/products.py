"""Matmuls and embeddings, with each form of weights."""

import torch

from kvrelay_kernels import ops
from kvrelay_kernels.matrix import Unpacked
from kvrelay_kernels.quantized import FP4, K_QUANTS, KScales, Quantized, WeightQuant, stack
from tests.kernels.runs import DTYPES, batch_of, seed

WEIGHT_DTYPES = [*DTYPES, WeightQuant.INT8, WeightQuant.FP8, *K_QUANTS]
K_STACKS = {
    "q4k": [(WeightQuant.Q4K, 256)],
    "q5k": [(WeightQuant.Q5K, 128)],
    "q6k": [(WeightQuant.Q6K, 256, False)],
    "q4k-q5k": [(WeightQuant.Q4K, 256), (WeightQuant.Q5K, 256)],
    "q5k-q6k": [(WeightQuant.Q5K, 128), (WeightQuant.Q6K, 128, False)],
}
FORMS = [
    "plain",
    "residual",
    "gated",
    "layer-norm",
    "capped",
    "scaled",
    "gate",
    "squared",
    "clamped",
]


def matmul(kernels, dtype, shape, form, only_row=None):
    (rows, inputs, outputs), device = shape, kernels.device
    seed(0)
    gated = form in ("gated", "clamped")
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias = torch.randn(len(weight)) if form != "plain" else None
    x, out = torch.randn(rows, inputs).to(device), torch.randn(rows, outputs).to(device)
    norm_weight, norm_bias = torch.randn(2, inputs).to(device)
    options = {
        "residual": {"accumulate": True},
        "gated": {"norm": ops.Norm(norm_weight, 0.1), "activation": ops.Activation.SILU},
        "layer-norm": {
            "norm": ops.Norm(norm_weight, 0.1, norm_bias),
            "activation": ops.Activation.GELU,
        },
        "clamped": {"activation": ops.Activation.QUICK_GELU, "limit": 0.8, "up_offset": 1},
        "capped": {"cap": 1.5},
        "gate": {"activation": ops.Activation.SIGMOID, "multiply": True},
        "squared": {"activation": ops.Activation.SQUARED_RELU, "scale": 0.1},
        "scaled": {"cap": 1.5, "scale": 0.3, "accumulate": True},
    }
    if only_row is not None:
        x, out = x[only_row, None].clone(), out[only_row, None].clone()
    packed = kernels.pack(Unpacked(weight, bias, gated, dtype=dtype))
    batch = batch_of(len(x), device=device)
    kernels.record([ops.Matmul(batch, x, packed, out, **options.get(form, {}))])()
    return out.cpu()


def in_8_bits(rows, inputs):
    """Inputs that rounding leaves as they are. The first row's are the largest, for overflows."""
    terms = torch.randint(-127, 128, (rows, inputs)).float()
    terms[0], terms[:, ::16] = 127, 127
    return terms * 2.0 ** torch.randint(-8, -5, (rows, inputs))[:, torch.arange(inputs) // 64]


def multiplied(kernels, x, weight):
    out = torch.zeros(len(x), weight.shape[0], device=kernels.device)
    batch = batch_of(len(x), device=kernels.device)
    kernels.record([ops.Matmul(batch, x.to(kernels.device), kernels.pack(Unpacked(weight)), out)])()
    return out.cpu()


def grouped_matmul(kernels, coding, group, inputs):
    """With zeros and reordered inputs, as from GPTQ. Returns it, and what exact sums would give."""
    seed(0)
    half, groups = 2 ** (coding.bits - 1), -(-inputs // group)
    codes, zeros = (torch.randint(-half, half, (70, n), dtype=torch.int8) for n in (inputs, groups))
    scales, order = (torch.rand(70, groups) / half / inputs**0.5).half(), torch.randperm(inputs)
    codes[0], codes[1] = -half, half - 1
    weight = Quantized.from_groups(coding, codes, group, scales, zeros, order)
    x, own = in_8_bits(7, inputs), torch.arange(inputs) // group
    exact = x @ ((codes.float() - zeros[:, own]) * scales[:, own]).T
    return multiplied(kernels, x[:, order.argsort()], weight), exact


def k_quant(coding, run, mins=True):
    """70 outputs of 512 inputs, and the floats that they stand for."""
    low, size = -32 if coding is WeightQuant.Q6K else 0, K_QUANTS[coding]
    codes = torch.randint(low, low + 2**coding.bits, (70, 512 // run, run), dtype=torch.int8)
    codes[0], codes[1] = low, low + 2**coding.bits - 1
    scales = (torch.rand(2, 70, 512 // run, 1) / 2**coding.bits / 2000).half()  # Denormals too.
    bytes_ = torch.randint(-128, 128, (2, 70, 512 // run, run // size), dtype=torch.int8)
    steps, depths = (scales.double() * bytes_).repeat_interleave(size, dim=-1)
    parts = scales[0, ..., 0], bytes_[0], scales[1, ..., 0], bytes_[1]
    weight = Quantized.from_k_quant(coding, codes, KScales(*parts[: 2 + 2 * mins]), 512)
    return weight, (codes * steps - mins * depths).flatten(1).float()


def k_quant_matmul(kernels, forms, rows):
    """Returns it for a stack of those forms, and what exact sums would give."""
    seed(0)
    weights, floats = zip(*(k_quant(*form) for form in forms), strict=True)
    x = in_8_bits(rows, 512)
    return multiplied(kernels, x, stack(weights)), x @ torch.cat(floats).T


def fp4_matmul(kernels, coding, rows, inputs):
    """Returns it, and what exact sums would give. The first output and row are the largest."""
    seed(0)
    packed = torch.randint(256, (70, inputs // 2), dtype=torch.uint8)
    # For NVFP4 these include zero and denormals.
    bounds = (0, 40) if coding is WeightQuant.NVFP4 else (119, 125)
    scales = torch.randint(*bounds, (70, inputs // FP4[coding]), dtype=torch.uint8)
    x, packed[0], packed[1] = in_8_bits(rows, inputs), 0x77, 0xFF
    halves = zip(packed.chunk(2), scales.chunk(2), (0.3, 0.1), strict=True)
    weight = stack([Quantized.from_fp4(coding, *half) for half in halves])
    return multiplied(kernels, x, weight), x @ weight.floats().T


def embed(kernels, dtype):
    seed(0)
    table = kernels.pack(Unpacked(torch.randn(70, 130), dtype=dtype))
    out, positions = (
        torch.ones(5, 130, device=kernels.device),
        torch.randn(5, 130).to(kernels.device),
    )
    batch = batch_of(5, 90, [9, 10, 33, 79, 80], kernels.device)
    kernels.record([ops.Embed(batch, table, out, 10, 1.5, positions)])()
    return out.cpu()
