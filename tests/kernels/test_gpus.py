"""What can be known of real GPUs without one: that the kernels fit them, and which are refused."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kvrelay_kernels.backends import CUDA, devices_for
from kvrelay_kernels.errors import BackendUnavailableError
from kvrelay_kernels.kv_layout import KvLayout

pytest.importorskip("triton")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("gpu", "most_kib", "instruction"),
    [
        ("80 --weights fp16 --kv fp16 --head-dim 64", 163, "mma.sync"),
        ("89 --kv fp32 --head-dim 256", 99, "mma.sync"),
        ("90", 227, "wgmma.mma_async"),
        ("90 --model delta-net --head-dim 256", 227, "wgmma.mma_async"),
        ("80 --model mamba", 163, "mma.sync"),
        ("90 --model gpt-oss --weights auto --experts mxfp4", 227, "wgmma.mma_async"),
        ("90 --model sparse", 227, "wgmma.mma_async"),
        ("120 --model sparse --kv fp8", 99, "mma.sync"),
        ("80 --model compressed", 163, "mma.sync"),
        ("89 --model kimi --weights auto --experts nvfp4", 99, "mma.sync"),
        ("100 --kv turbo4", 227, "tcgen05.mma"),
        ("120 --weights int8", 99, "mma.sync"),
        ("90 --weights int4", 227, "wgmma.mma_async"),
    ],
)
def test_every_kernel_compiles_within_the_shared_memory(gpu, most_kib, instruction):
    command = [sys.executable, "-m", "tests.kernels.ahead_of_time", *gpu.split()]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = list(map(json.loads, output.splitlines()))
    more = {"turbo": 1, "delta-net": 3, "mamba": 6, "gpt-oss": 3}
    more |= {"sparse": 4, "--kv fp8": 1, "compressed": 11, "kimi": 7}
    expected = 10 + sum(count for name, count in more.items() if name in gpu)
    expected += "--model" not in gpu  # The Llama is compiled with adapters too.
    assert len({kernel["kernel"] for kernel in kernels}) == expected
    assert max(kernel["shared_bytes"] for kernel in kernels) <= most_kib << 10
    if gpu == "90":  # The headline shape.
        assert not [each for each in kernels if each["spilled_bytes"]]
    # Were a tile to take another instruction, its sums could round differently.
    multiplies = {tuple(each["tensor_cores"]) for each in kernels if each["kernel"] == "_multiply"}
    in_float32 = {()} if any(name in gpu for name in ("mamba", "compressed", "kimi")) else set()
    assert multiplies == {(instruction,)} | in_float32


@pytest.mark.parametrize(
    ("capabilities", "head_dim", "message"),
    [
        (None, 64, "needs a CUDA build of torch"),
        ([90], 64, "ask for GPUs 0 to 1, but 1 are visible"),
        ([75, 75], 64, "compute capability 7.5 lacks BF16"),
        ([80, 90], 64, "of one generation, not GPU 80 and GPU 90"),
        ([90, 90], 512, "head_dim is 512, above 256"),
    ],
)
def test_gpus_that_cannot_serve_are_refused(monkeypatch, capabilities, head_dim, message):
    from kvrelay_kernels.cuda import devices

    def properties(device):
        major, minor = divmod(capabilities[device.index], 10)
        return SimpleNamespace(
            major=major, minor=minor, shared_memory_per_block_optin=0, multi_processor_count=0
        )

    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "cuda", capabilities and "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda d: f"GPU {capabilities[d.index]}")
    with pytest.raises(BackendUnavailableError, match=message):
        devices_for(CUDA, 0, 2, KvLayout(1, 1, head_dim, 16, torch.bfloat16))
