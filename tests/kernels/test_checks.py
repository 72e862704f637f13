"""Whatever would send C out of bounds is refused in Python."""

import numpy as np
import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import available_backends, choose_backend
from kvrelay_kernels.batch import Span
from kvrelay_kernels.errors import BackendUnavailableError
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.matrix import Unpacked
from kvrelay_kernels.sampling import SamplingMetadata, TokenCounts, default_params
from tests.kernels.runs import FIRST, batch_over
from tests.kernels.runs.sampler import sample


@pytest.fixture
def batch():
    cache = KvCache.allocate(KvLayout(2, 2, 4, 4, torch.bfloat16), 3)
    return batch_over(cache, 4, 8, slots=2, vocabulary=10)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([Span([10], 0, [0])], "token 10"),
        ([Span([-1], 0, [0])], "token -1"),
        ([Span([1], 0, [3])], "block 3"),
        ([Span([1], 4, [0, -1])], "block -1"),
        ([Span([1], 4, [0])], "need 2 blocks"),
        ([Span([1], 8, [0, 1, 2])], r"position 8 is not within 0\.\.7"),
        ([Span([1], -1, [0])], "position -1"),
        ([Span([], 0, [0])], r"0\.\.0"),
        ([Span([1] * 5, 0, [0, 1])], "5 rows"),
        ([Span([1], 0, [0])] * 3, "slot 2"),
        ([Span([1], 1, [0], 7)], "rotation row 8"),
    ],
)
def test_bad_steps_leave_the_batch_as_it_was(batch, spans, message):
    batch.load([Span([1], 0, [0])])
    with pytest.raises(ValueError, match=message):
        batch.load(spans)
    assert batch.spans() == [Span([1], 0, [0])]


def test_bad_ops(batch, portable, reference):
    weights, zeros = portable.pack(Unpacked(torch.zeros(6, 6))), torch.zeros
    x = zeros(4, 6)
    foreign = reference.pack(Unpacked(zeros(6, 6)))
    for message, make in {
        "shape": lambda: ops.Matmul(batch, zeros(3, 6), weights, x),
        "float32": lambda: ops.Matmul(batch, x.half(), weights, x),
        "contiguous": lambda: ops.Matmul(batch, zeros(6, 4).T, weights, x),
        "overlaps": lambda: ops.Matmul(batch, x, weights, x),
        "norm": lambda: ops.Matmul(batch, x, weights, zeros(4, 6), ops.Norm(zeros(5), 0)),
        "layer 2": lambda: ops.RopeStore(batch, ops.CacheLayer(0, 2), 2, zeros(4, 24), zeros(8, 4)),
        "rotations": lambda: ops.RopeStore(batch, FIRST, 2, zeros(4, 24), zeros(7, 4)),
        "groups": lambda: ops.Attend(batch, FIRST, 3, zeros(4, 28), 1, zeros(4, 12)),
        "source row 1": lambda: batch.load([Span([1], 0, [0])], sources=[1]),
        "torch.int8": lambda: portable.pack(Unpacked(zeros(2, 2, dtype=torch.int8))),
        "not packed": lambda: portable.record([ops.Matmul(batch, x, foreign, zeros(4, 6))]),
        "group 1": lambda: ops.RopeStore(batch, ops.CacheLayer(1, 0), 2, zeros(4, 24), zeros(8, 4)),
        "x's column 6": lambda: ops.CopyColumns(batch, x, zeros(4, 9), 4, 3, 0),
        "out's column 9": lambda: ops.CopyColumns(batch, x, zeros(4, 9), 0, 3, 7),
        "table index 4": lambda: batch.tables.update(*np.array([[4], [0]], np.int32)),
        "int64": lambda: batch.take(np.zeros((5, 1), np.int64)),
        r"shape \(1, 1\)": lambda: batch.take(np.zeros((1, 1), np.int32)),
        "row 4": lambda: sample(portable, x, [{"row": 4}]),
        "counts row 1": lambda: sample(portable, x, [{"counts_row": 1}]),
        "given token 6": lambda: sample(portable, x, [{"given": 6}]),
        "token 6": lambda: sample(portable, x, [{"prompt": [6]}]),
        "token 7": lambda: sample(portable, x, [{"prompt": [], "generated": [7]}]),
        "drafted token 8": lambda: sample(portable, x, [{"draft": [8]}]),
        "token -1": lambda: sample(portable, x, [{"logit_bias": {-1: 1}}]),
        "0 bits for 6": lambda: sample(portable, x, [{"allowed": b""}]),
        "top logprobs 7": lambda: sample(portable, x, [{"top_logprobs": 7}]),
        "logits has shape": lambda: portable.sample(
            x, SamplingMetadata(default_params(1), {}, TokenCounts(1, 5))
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            make()


def test_the_backend_is_the_best_one_unless_forced(monkeypatch):
    monkeypatch.delenv("KVRELAY_KERNELS", raising=False)
    assert choose_backend() == available_backends()[0] != "reference"
    monkeypatch.setenv("KVRELAY_KERNELS", " Portable")
    assert choose_backend() == "portable"
    monkeypatch.setenv("KVRELAY_KERNELS", "avx9000")
    with pytest.raises(BackendUnavailableError, match=r"'avx9000'.*portable, reference"):
        choose_backend()
