"""Compiles what a worker would on a GPU, with none here: python -m tests.kernels.ahead_of_time 90.

Prints a JSON line for each kernel, with the shared memory and registers that it needs.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvrelay.distributed.rank import Rank
from kvrelay.engine.adapters import ResidentAdapters
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.loaders import loader_for
from kvrelay.loader.random import RandomWeights
from kvrelay.loader.source import KV_DTYPES, WEIGHT_DTYPES
from kvrelay_kernels.batch import Batch, BlockTables
from kvrelay_kernels.cuda.backend import CudaKernels
from kvrelay_kernels.cuda.devices import Gpu
from kvrelay_kernels.cuda.kv import CudaKvCache
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import FP4, Quantized, WeightQuant
from kvrelay_kernels.sampling import SamplingMetadata, TokenCounts, default_params
from tests.support.shapes import SHAPES

GPUS = {
    80: Gpu(80, 163 << 10, 108),  # A100
    89: Gpu(89, 99 << 10, 142),  # L40S
    90: Gpu(90, 227 << 10, 132),  # H100
    100: Gpu(100, 227 << 10, 148),  # B200
    120: Gpu(120, 99 << 10, 170),  # RTX 5090
}
MODELS = {
    "llama": SHAPES["8b"] | {"num_hidden_layers": 1},
    "delta-net": SHAPES["qwen3.5-1b"] | {"num_hidden_layers": 2, "full_attention_interval": 2},
    "mamba": {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*", "hidden_size": 1024}
    | {"moe_intermediate_size": 256, "n_routed_experts": 16, "n_group": 4, "topk_group": 2},
    "gpt-oss": SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2, "num_local_experts": 4},
    "sparse": SHAPES["deepseek-v3.2"]
    | {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 512},
    "compressed": {"model_type": "deepseek_v4", "num_hidden_layers": 1, "hidden_size": 512}
    | {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    | {"n_routed_experts": 8, "moe_intermediate_size": 256},
    "kimi": {"model_type": "kimi_linear", "num_hidden_layers": 2, "hidden_size": 512}
    | {"layer_types": ["linear_attention", "full_attention"], "pad_token_id": None}
    | {"num_local_experts": 8, "moe_intermediate_size": 256},
}


def compile_instead_of_running(capability):
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: capability,
        get_current_stream=lambda device: None,
    )
    triton.runtime.driver.set_active(driver)

    def only_compile(function, *arguments, warmup, **options):
        # A matrix's size changes no kernel's needs, and each one would take seconds.
        sizes = ("PADDED", "COLUMNS", "OUTPUTS") if "GATED" in options else ()
        shape = {k: v for k, v in options.items() if k not in sizes}
        absent = (each is None for each in arguments)
        if (key := (function.__name__, *shape.items(), *absent)) not in compiled:
            compiled[key] = run(function, *arguments, warmup=True, **options), options

    triton.JITFunction.run = only_compile
    return compiled


def queue_every_kernel(gpu, model, weights, kv, head_dim, rows):
    with_adapters = model == "llama"
    config = MODELS[model] | {"vocab_size": 4000} | ({"head_dim": head_dim} if head_dim else {})
    settings = EngineSettings(load_format="random", weights_dtype=weights)
    loader, kernels = (
        loader_for(Checkpoint(Path(), config), settings, digest=False),
        CudaKernels(HOST),
    )
    kernels.gpu = gpu
    shape, model = loader.shape, loader.load(kernels, Rank())
    specs, layers, _ = loader.cache_groups
    layout = KvLayout(layers, shape.kv_heads, shape.head_dim, 16, kv, True, shape.value_dim)
    cache = CudaKvCache.allocate(layout, 1)
    state_blocks = cache.layout.state_blocks(loader.state_floats)
    tables = BlockTables(
        cache, slots=1, max_context=8192, groups=len(specs), state_blocks=state_blocks
    )
    batches = [Batch(tables, vocabulary=4000, max_rows=rows, max_source_rows=rows) for _ in "io"]
    logits = torch.zeros(rows, shape.vocabulary)
    for program in model.record(*batches, logits):
        program.compile()
    if with_adapters:
        ResidentAdapters(model.factors, HOST).record(model).compile()
    counts = TokenCounts(1, SHAPES["8b"]["vocab_size"])
    metadata = SamplingMetadata(default_params(1), {}, counts)
    kernels.queue_sample(torch.zeros(1, counts.vocabulary), metadata)


def store_experts_in(coding):
    read = RandomWeights.read

    def in_4_bits(weights, wanted):
        floats = read(weights, wanted)
        if ".experts." not in wanted.name or floats.dim() < 2:
            return floats
        codes = torch.zeros(floats.shape, dtype=torch.uint8)
        return Quantized.from_fp4(coding, codes[:, ::2], codes[:, :: FP4[coding]])

    RandomWeights.read = in_4_bits


def resources(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    multiplies = re.findall(r"(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)", kernel.asm["ptx"])
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(registers),
        "spilled_bytes": int(spilled),
        "tensor_cores": sorted(set(multiplies)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=GPUS)
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--weights", choices=["auto", *WEIGHT_DTYPES], default="bf16")
    parser.add_argument("--experts", type=WeightQuant, choices=FP4)
    parser.add_argument("--kv", choices=KV_DTYPES, default="bf16")
    parser.add_argument("--head-dim", type=int, help="in place of the model's")
    parser.add_argument("--rows", type=int, default=2048, help="of the largest step")
    options = parser.parse_args()
    if options.experts:
        store_experts_in(options.experts)
    compiled = compile_instead_of_running(options.capability)
    dtypes = options.weights, KV_DTYPES[options.kv]
    queue_every_kernel(
        GPUS[options.capability], options.model, *dtypes, options.head_dim, options.rows
    )
    for kernel, constants in compiled.values():
        tuning = {k: v for k, v in constants.items() if k.startswith(("TILE", "num_", "OUTPUTS"))}
        print(json.dumps(resources(kernel) | tuning))


if __name__ == "__main__":
    main()
