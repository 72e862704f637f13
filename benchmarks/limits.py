"""What the cores can do at best: multiply-adds and reads per second."""

import functools
import runpy
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
import torch

from kvrelay_kernels.cpu.library import SOURCES, pointer
from kvrelay_kernels.memory import resident_zeros

ROOT = Path(__file__).parents[1]
READ_BYTES = 256 << 20  # Far beyond any cache, for each core.


@functools.cache
def build_probes(tier):
    """Compiles the probes over one C backend's vector primitives, and loads them."""
    source = SOURCES / f"backend_{tier.replace('-', '_')}.c"
    flags = [*runpy.run_path(str(ROOT / "setup.py"))["FLAGS"], f'-DBACKEND_SOURCE="{source}"']
    ffi = cffi.FFI()
    ffi.cdef("double probe_multiply_add(int64_t, bool); double probe_read(void *, int64_t, int);")
    with tempfile.TemporaryDirectory() as folder:
        files = ROOT / "kernels/benchmarks/probes.c", "-o", f"{folder}/probes.so"
        subprocess.run(["cc", *flags, "-shared", "-fPIC", *files, "-lm"], check=True)
        return ffi.dlopen(files[-1])


class Limits:
    def __init__(self, tier, cores):
        self._probes = build_probes(tier)
        self._shares = resident_zeros((cores, READ_BYTES), torch.uint8)
        self._threads = ThreadPoolExecutor(cores)

    def operations(self, integers=False):
        def probe(_):
            return self._probes.probe_multiply_add(5_000_000, integers)

        return max(self._rate(probe) for _ in range(3))

    def bytes(self):
        def probe(share, streams):
            return self._probes.probe_read(pointer(share), share.nbytes, streams)

        return max(self._rate(functools.partial(probe, streams=n)) for n in (1, 2, 4, 8))

    def _rate(self, probe):
        started = time.perf_counter()
        return sum(self._threads.map(probe, self._shares)) / (time.perf_counter() - started)


def weights_in_a_step(shape):
    attention = 2 * (shape.query_heads + shape.kv_heads) * shape.head_dim
    return shape.hidden * (shape.layers * (attention + 3 * shape.intermediate) + shape.vocabulary)


def prefill_operations(shape, tokens):
    """Only work that is done counts: the last layer goes past its KV for the final token alone."""
    queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = shape.hidden * (queries + 2 * keys)
    rest = shape.hidden * (queries + 3 * shape.intermediate)
    full = shape.layers - 1
    matmuls = tokens * (shape.layers * qkv + full * rest) + rest + shape.hidden * shape.vocabulary
    attention = 2 * queries * (full * tokens * (tokens + 1) / 2 + tokens)
    return 2 * (matmuls + attention)
