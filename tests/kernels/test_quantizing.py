"""What --weights-dtype makes of float weights."""

import hashlib

import pytest
import torch

from kvrelay_kernels.quantized import K_QUANTS, WeightQuant
from kvrelay_kernels.quantizing import quantize

each_k_quant = pytest.mark.parametrize("coding", K_QUANTS, ids=str)


def error_of(weight, coding):
    return float((quantize(weight, coding).floats() - weight).norm() / weight.norm())


@pytest.mark.parametrize(
    ("coding", "most"),
    # llama.cpp's Q4_K and Q5_K have 0.0714 and 0.0361. Its Q6_K, which searches, has 0.0178.
    [(WeightQuant.Q4K, 0.0712), (WeightQuant.Q5K, 0.0355), (WeightQuant.Q6K, 0.019)],
    ids=str,
)
@pytest.mark.parametrize("size", [1e-3, 0.02, 300])
def test_the_error_on_normal_weights(coding, most, size):
    torch.manual_seed(0)
    assert error_of(torch.randn(256, 1024) * size, coding) < most


@each_k_quant
def test_groups_that_are_constant_zero_or_far_from_zero(coding):
    torch.manual_seed(0)
    noise = torch.randn(300)
    weight = torch.stack([noise * 0, noise * 0 + 3, noise * 0 - 3, noise + 40, noise * 1e-21])
    rounded = quantize(weight, coding).floats()
    assert not rounded[0].any()
    assert ((rounded - weight).norm(dim=1) <= 0.03 * weight.norm(dim=1) + 1e-15).all()


@each_k_quant
def test_a_rows_codes_depend_on_nothing_else(coding):
    """So the ranks, the chunks and the vector width cannot change them."""
    torch.manual_seed(0)
    weight = torch.randn(70, 640)
    whole, by_columns = quantize(weight, coding), quantize(weight.T.contiguous().T, coding)
    assert torch.equal(whole.floats(), by_columns.floats())
    assert torch.equal(whole[37:38].floats(), quantize(weight[37:38], coding).floats())


def test_the_codes_are_the_same_on_every_machine():
    """If this changes, so must the numerics id of quantized models."""
    weight = (torch.arange(9 * 512) ** 2 * 7919 % 2001 - 1000).view(9, 512) / 4096
    parts = [quantize(weight, coding) for coding in K_QUANTS]
    data = b"".join(t.numpy().tobytes() for each in parts for t in (each.codes, each.headers))
    assert hashlib.sha256(data).hexdigest()[:16] == "ea440e07bdcf2ecd"
