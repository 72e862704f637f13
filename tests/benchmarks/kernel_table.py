"""Each op of the real model, as a share of what one core can do, by step shape and tier.

An op's limit is the longer of two times: its multiply-adds at the core's peak, and its weights and
KV at the core's read bandwidth.
"""

import argparse
import statistics
import time
from collections import defaultdict

import torch

from kvrelay.checkpoint import open_checkpoint
from kvrelay.engine.architecture import read_architecture
from kvrelay.engine.llama import Llama
from kvrelay.engine.weights import Weights
from kvrelay.flags import DEFAULT_MODEL
from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch, Span
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.kv_cache import KvCache, KvLayout
from kvrelay_kernels.tiers import REFERENCE, available_tiers, open_kernels
from tests.benchmarks.limits import Limits

# Sequences, the new tokens of each, and where they end.
STEPS = {
    "1 at 4,096": (1, 1, 4096),
    "16 at 128": (16, 1, 128),
    "256 to 256": (1, 256, 256),
    "256 to 4,096": (1, 256, 4096),
}
BLOCK_SIZE, CONTEXT, MOST_SEQUENCES = 16, 4096, 16
SECONDS_PER_CELL = 0.3


def name_of(op):
    if isinstance(op, ops.Matmul):
        weights = op.weights
        return f"matmul {weights.inputs} x {weights.outputs * (1 + weights.gated)}"
    return {ops.Attend: "attention", ops.RopeStore: "RoPE and KV store"}.get(type(op))


def work_of(op):
    """Operations, and bytes that cannot come from a cache."""
    batch, layout = op.batch, op.batch.cache.layout
    if isinstance(op, ops.Matmul):
        columns = op.weights.outputs * (1 + op.weights.gated)
        return 2 * batch.rows * op.weights.inputs * columns, op.weights.data.nbytes
    token_bytes = layout.block_bytes // (layout.layers * layout.block_size)
    if isinstance(op, ops.RopeStore):
        return 0, batch.rows * (token_bytes + op.qkv[0].nbytes)
    pairs = int(batch.positions[: batch.rows].sum()) + batch.rows
    read = sum(span.start + len(span.tokens) for span in batch.spans)
    return 4 * pairs * op.query_heads * layout.head_dim, read * token_bytes


def load_step(batch, outputs, sequences, tokens, end):
    blocks = end // BLOCK_SIZE
    tables = [range(index * blocks, (index + 1) * blocks) for index in range(sequences)]
    batch.load([Span(range(100, 100 + tokens), end - tokens, table) for table in tables])
    last_rows = [(index + 1) * tokens - 1 for index in range(sequences)]
    outputs.load([Span([0], end - 1, table) for table in tables], last_rows)


def seconds_of(run, limits):
    times = []
    while sum(times) < SECONDS_PER_CELL and len(times) < 7:
        limits.empty_caches()
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def measure(model, tier, dtype):
    """For each op and step: its milliseconds in that step, and its share of the limit."""
    checkpoint = open_checkpoint(model, weights=True)
    shape, kernels = read_architecture(checkpoint), open_kernels(tier, Cores.exactly(1))
    layout = KvLayout(shape.layers, shape.kv_heads, shape.head_dim, BLOCK_SIZE, torch.bfloat16)
    cache = KvCache.allocate(layout, CONTEXT // BLOCK_SIZE)
    bounds = {"max_spans": MOST_SEQUENCES, "max_context": CONTEXT, "max_source_rows": 256}
    batch, outputs = (
        Batch(cache, vocabulary=shape.vocabulary, max_rows=rows, **bounds)
        for rows in (256, MOST_SEQUENCES)
    )
    llama = Llama(shape, Weights(checkpoint.folder), kernels, dtype)
    groups = defaultdict(list)
    for op in llama.step_ops(batch, outputs, torch.zeros(MOST_SEQUENCES, shape.vocabulary)):
        if name := name_of(op):
            groups[name].append(op)

    limits, table = Limits(tier, 1), defaultdict(dict)
    for step, sizes in STEPS.items():
        load_step(batch, outputs, *sizes)
        peaks = {integers: limits.operations(integers) for integers in {False, dtype == torch.int8}}
        bandwidth = limits.bytes()
        for name, group in groups.items():
            peak = peaks[dtype == torch.int8 and name.startswith("matmul")]
            least = sum(max(done / peak, read / bandwidth) for done, read in map(work_of, group))
            seconds = seconds_of(kernels.record(group), limits)
            table[name][step] = {"ms": 1000 * seconds, "share": least / seconds}
    return table


def markdown(table):
    lines = [f"| Op | {' | '.join(STEPS)} |", "|---|" + "--:|" * len(STEPS)]
    for name, cells in table.items():
        shares = (f"{cell['share']:.0%} ({cell['ms']:.1f} ms)" for cell in cells.values())
        lines.append(f"| {name} | {' | '.join(shares)} |")
    return "\n".join(lines)


def report(model, tiers):
    torch.set_num_threads(1)
    return "\n\n".join(
        f"### {tier}, {name} weights\n\n{markdown(measure(model, tier, dtype))}"
        for tier in tiers
        for name, dtype in (("bf16", torch.bfloat16), ("int8", torch.int8))
    )


def c_tiers():
    return [tier for tier in available_tiers() if tier != REFERENCE]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiers", nargs="+", choices=c_tiers(), default=c_tiers())
    arguments = parser.parse_args()
    print(report(arguments.model, arguments.tiers))
