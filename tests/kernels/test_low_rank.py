"""Adapters in the kernels: exact sums, and bits that are free of the batch and the backend."""

import numpy as np
import pytest
import torch

from kvrelay_kernels.batch import MOST_ADAPTERS
from kvrelay_kernels.low_rank import Factors, LowRankTable
from tests.kernels.adapters import adapted, check_adapters, each_dtype, each_form
from tests.kernels.runs import batch_of


@each_dtype
@each_form
def test_each_row_gets_its_own_adapter(kernels, portable, reference, dtype, form):
    assert torch.equal(check_adapters(kernels, dtype, form), adapted(portable, dtype, form)[0])
    torch.testing.assert_close(*adapted(reference, dtype, form), rtol=1e-4, atol=1e-4)


def test_factors_of_another_shape_and_an_unknown_adapter_are_refused():
    table = LowRankTable(4, [2], torch.float32, torch.device("cpu"))
    with pytest.raises(ValueError, match=r"has shape \(1, 3\), not \(1, 2\)"):
        table.put(0, [Factors(torch.zeros(1, 4), torch.zeros(1, 3))])
    with pytest.raises(ValueError, match="adapter 256 is not within"):
        batch_of(1).take_adapters(np.array([[MOST_ADAPTERS]], np.int32))
