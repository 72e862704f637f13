"""The memory that each rank's weights take, and the bytes that it reads from disk to load them.

The model is a few of DeepSeek V2 Lite's layers.
Each rank loads in a new process, with the checkpoint out of the page cache and hashing off. Both
figures are given as multiples of its share: what one rank alone takes, over the number of ranks.
"""

import multiprocessing
import os
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks.large import random_model
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime import host
from kvrelay_kernels.backends import choose_backend, open_kernels
from kvrelay_kernels.cores import Cores

LAYERS = 5
LAYOUTS = [
    {"tensor_parallel": 2},
    {"pipeline_parallel": 2},
    {"expert_parallel": 4},
    {"tensor_parallel": 4, "expert_parallel": 2, "pipeline_parallel": 2},
]


def load(folder, layout, rank):
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    torch.set_num_threads(1)
    process, backend = psutil.Process(), choose_backend()
    kernels, read = open_kernels(backend, Cores.exactly(2)), process.io_counters().read_bytes
    settings = EngineSettings(weights_cache="off", **layout)
    files = open_checkpoint(folder)
    profile = MemoryProfile(files, settings, backend, local_rank=rank, digest=False)
    before = process.memory_info().rss
    model = profile.loader.load(kernels, profile.rank)
    host.return_freed_memory()
    assert model.weights.matrices
    return process.memory_info().rss - before, process.io_counters().read_bytes - read


def measure(folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["kvrelay.engine.loading", "benchmarks.large", "kvrelay.models.deepseek_v2"]
    )
    with context.Pool(1, maxtasksperchild=1) as pool:
        alone = pool.apply(load, (folder, {}, 0))
        print(f"one rank: {alone[0] / 2**30:.2f} GiB held, {alone[1] / 2**30:.2f} GiB read")
        for layout in LAYOUTS:
            ranks = EngineSettings(**layout).ranks
            every = [pool.apply(load, (folder, layout, rank)) for rank in range(ranks)]
            held, read = (ranks * max(each[n] for each in every) / alone[n] for n in (0, 1))
            print(f"{layout}: at most {held:.2f}x held, {read:.2f}x read", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        random_model("deepseek-v2-lite", num_hidden_layers=LAYERS).save_pretrained(scratch)
        measure(scratch)
