"""What a GPU worker checks and tunes as it starts, with faults planted in the kernels."""

import numpy as np
import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA, open_kernels
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.errors import WrongKernelError
from kvrelay_kernels.matrix import Unpacked
from tests.kernels import runs
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import load_with_shadow

pytest.importorskip("triton")
from kvrelay_kernels.cuda import backend, matmul, sample, tuning


def spoiled(real):
    def run(op, step):
        real(op, step)
        op.out[:, -op.out.shape[1] // 8 :] *= 1.5

    return run


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("kind", "break_it"),
    [
        (ops.Matmul, spoiled),
        (ops.Attend, spoiled),
        (ops.Attend, lambda real: lambda op, step: real(op, step) if step.rows > 1 else None),
        (ops.Scan, spoiled),
        (ops.RopeStore, lambda real: lambda op, step: None),
        (
            ops.Convolve,
            lambda real: lambda op, step: (real(op, step), op.batch.cache.memory.zero_()),
        ),
    ],
    ids=["matmul", "attention", "small steps only", "scan", "no KV", "no state"],
)
def test_a_wrong_kernel_stops_the_start_and_is_named(tmp_path, monkeypatch, kind, break_it):
    monkeypatch.setattr(backend.attention, "MOST_ROWS_TO_SPLIT", 2)
    monkeypatch.setitem(backend.REPLAY, kind, break_it(backend.REPLAY[kind]))
    model = CASES["qwen3.5"].model() if "state" in kind.operands else models.random_model()
    with pytest.raises(WrongKernelError, match=f"GPU's {kind.name} kernel differs"):
        load_with_shadow(models.save(model, tmp_path), max_num_seqs=1, chunk_tokens=4)


def test_so_does_a_sampler_that_ignores_a_filter(tiny_model, monkeypatch):
    def without_top_k(logits, flat, counts, real=sample.queue):
        flat.params.view(np.int64)[:, sample.TOP_K.value // 2] = 0
        return real(logits, flat, counts)

    monkeypatch.setattr(sample, "queue", without_top_k)
    with pytest.raises(WrongKernelError, match="sampler"):
        load_with_shadow(tiny_model, max_num_seqs=1, chunk_tokens=1)


def test_the_fastest_tile_with_the_same_bits_is_used_and_remembered(tmp_path, monkeypatch, caplog):
    used, real = [], matmul.run_with_tile

    def run_with_tile(op, step, tile):
        used.append(tile.rows)
        real(op, step, tile)
        op.out.view(torch.int32)[0, 0] ^= tile.rows == 64

    def timer(run):
        run()
        return {64: 1, 32: 2, 16: 3}[used[-1]]

    def tile_in_a_step(timer):
        kernels = open_kernels(CUDA, Cores.exactly(1))
        kernels.tuner, device = tuning.Tuner("a GPU", timer), kernels.device
        x, out = torch.randn(2, 64, 64, device=device)
        batch, weights = (
            runs.batch_of(64, device=device),
            kernels.pack(Unpacked(x.cpu().bfloat16())),
        )
        (program := kernels.record([ops.Matmul(batch, x, weights, out)])).compile()
        program()
        assert torch.allclose(out, x @ x.T, atol=0.5)
        return used[-1]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(matmul, "run_with_tile", run_with_tile)
    monkeypatch.setattr(backend, "MOST_ROWS_IN_A_GRAPH", 0)
    assert tile_in_a_step(timer) == 32
    assert "changes its bits" in caplog.text
    assert tile_in_a_step(lambda run: pytest.fail("it was timed again")) == 32
