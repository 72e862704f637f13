"""`make bench`: the split path with one core per phase, beside that core's limits and transformers.

Each round measures everything once, and a figure is the median of its rounds. Ratios are taken
within a round, so a machine whose speed drifts affects both of their sides.
"""

import argparse
import itertools
import os
import random
import statistics
import sys
import time

import psutil
import torch
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint import open_checkpoint
from kvrelay.engine.architecture import read_architecture
from kvrelay.engine.weights import Weights
from kvrelay.flags import DEFAULT_MODEL
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.tiers import REFERENCE, choose_tier, open_kernels
from tests.support.cluster import up

PROMPT, LONG_PROMPT, STREAM, POOL_TOKENS = 512, 2000, 64, 4096
IDLE_SECONDS = 10


def prefill_operations(shape, tokens):
    """Only work that is done counts: the last layer goes past its KV for the final token alone."""
    queries, keys = shape.query_heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = shape.hidden * (queries + 2 * keys)
    rest = shape.hidden * (queries + 3 * shape.intermediate)
    full = shape.layers - 1
    matmuls = tokens * (shape.layers * qkv + full * rest) + rest + shape.hidden * shape.vocabulary
    attention = 2 * queries * (full * tokens * (tokens + 1) / 2 + tokens)
    return 2 * (matmuls + attention)


def rate(work):
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)


def on_core(core, pid=None):
    """Pins every thread of a process, where the system allows it."""
    if sys.platform == "linux":
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {core})


def token_gaps(client, prompt, count):
    """Seconds to the first token, then between tokens."""
    times = [time.perf_counter()]
    for _ in client.stream(prompt, max_tokens=count, ignore_eos=True, return_token_ids=False):
        times.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@torch.inference_mode()
def generate_seconds(model, prompt, count):
    ids = torch.tensor([prompt])
    limits = {"min_new_tokens": count, "max_new_tokens": count}
    started = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)
    return time.perf_counter() - started


class Bench:
    def __init__(self, model, client):
        checkpoint = open_checkpoint(model, weights=True)
        weights = Weights(checkpoint.folder)
        self.client = client
        self.shape = read_architecture(checkpoint)
        self.weights_bytes = weights.parameters * weights.dtype.itemsize
        self.kernels = open_kernels(choose_tier(), 1)
        self.memory = resident_zeros((self.weights_bytes,), torch.uint8)
        cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]
        self.prefill_core, self.decode_core = cores[0], cores[-1]
        for worker, core in zip(client.workers(), (cores[0], cores[-1]), strict=True):
            on_core(core, worker["pid"])

        torch.set_num_threads(1)
        peers = [
            AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
            for dtype in (torch.bfloat16, torch.float32)
        ]
        # The peer at its best: whichever dtype is faster here, for each phase.
        self.prefill_peer, self.stream_peer = (
            min(peers, key=lambda peer: min(generate_seconds(peer, *work) for _ in range(2)))
            for work in ((self.prompt(128), 1), (self.prompt(2), 8))
        )

    def prompt(self, length):
        return random.choices(range(self.shape.vocabulary), k=length)

    def round(self):
        on_core(self.prefill_core)
        peak = max(rate(lambda: self.kernels.probe_multiply_add(30_000_000)) for _ in range(3))
        peer_prefill = generate_seconds(self.prefill_peer, self.prompt(PROMPT), 1)
        on_core(self.decode_core)  # The client stays off whichever core is being measured.
        ttft, second, *later = token_gaps(self.client, self.prompt(PROMPT), 12)
        _, long_second, *long_later = token_gaps(self.client, self.prompt(LONG_PROMPT), 12)

        bandwidth = max(
            rate(lambda n=streams: sum(self.kernels.probe_read(self.memory, n) for _ in range(8)))
            for streams in (1, 2, 4, 8)
        )
        short = self.prompt(16)
        first_only = generate_seconds(self.stream_peer, short, 1)
        peer_gap = (generate_seconds(self.stream_peer, short, STREAM + 1) - first_only) / STREAM
        on_core(self.prefill_core)
        gap = statistics.mean(token_gaps(self.client, short, STREAM + 2)[2:])

        return {
            "multiply-add peak, GFLOP/s": peak / 1e9,
            "read bandwidth, GB/s": bandwidth / 1e9,
            f"prefill of {PROMPT}, tokens/s": PROMPT / ttft,
            "  % of the peak (target 65)": 100
            * prefill_operations(self.shape, PROMPT)
            / ttft
            / peak,
            f"  times transformers in {self.prefill_peer.dtype}": peer_prefill / ttft,
            "lone stream, tokens/s": 1 / gap,
            "  % of the bandwidth (target 75)": 100 * self.weights_bytes / gap / bandwidth,
            f"  times transformers in {self.stream_peer.dtype} ": peer_gap / gap,
            f"second token's gap after {PROMPT}, ms": 1000 * second,
            "  times a normal gap": second / statistics.median(later),
            f"second token's gap after {LONG_PROMPT}, ms": 1000 * long_second,
            "  times a normal gap ": long_second / statistics.median(long_later),
        }

    def report_idle(self):
        services = psutil.Process(self.client.process.popen.pid).children()
        names = {worker["pid"]: worker["id"] for worker in self.client.workers()}
        before = [sum(service.cpu_times()[:2]) for service in services]
        time.sleep(IDLE_SECONDS)
        shape = self.shape
        pool = POOL_TOKENS * 4 * shape.layers * shape.kv_heads * shape.head_dim
        print(f"\nIdle (weights {self.weights_bytes / 1e6:.0f} MB, each pool {pool / 1e6:.0f} MB)")
        for service, start in zip(services, before, strict=True):
            share = 100 * (sum(service.cpu_times()[:2]) - start) / IDLE_SECONDS
            resident = service.memory_info().rss / 1e6
            name = names.get(service.pid, "gateway")
            print(f"  {name:<10} {share:4.1f}% of a core  {resident:5.0f} MB resident")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if choose_tier() == REFERENCE:
        sys.exit("The benchmark needs the C kernels: install a compiler, then `make clean bench`.")

    flags = f"--threads 1 --kv-tokens {POOL_TOKENS}"
    with up(arguments.model, prefill_args=flags, decode_args=flags) as client:
        bench = Bench(arguments.model, client)
        rounds = []
        for number in range(1, arguments.rounds + 1):
            print(f"round {number} of {arguments.rounds}", file=sys.stderr)
            rounds.append(bench.round())
        print(f"\n{arguments.model}, {bench.kernels.tier} kernels, one core per phase")
        print(f"{'':<44}{'median':>9}{'lowest':>9}{'highest':>9}")
        for name in rounds[0]:
            values = [each[name] for each in rounds]
            figures = (statistics.median(values), min(values), max(values))
            print(f"{name:<44}" + "".join(f"{figure:9.2f}" for figure in figures))
        bench.report_idle()


if __name__ == "__main__":
    main()
