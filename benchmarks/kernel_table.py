"""Each op of the real model, as a share of what one core can do, by step shape and tier.

An op's limit is the longer of two times: its multiply-adds at the core's peak, and its weights and
KV at the core's read bandwidth.
"""

import argparse
import statistics
import time
from collections import defaultdict

import torch

from benchmarks.limits import Limits
from benchmarks.step import BLOCK_SIZE, Step
from benchmarks.tables import table
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay_kernels import ops
from kvrelay_kernels.backends import REFERENCE, available_backends
from kvrelay_kernels.batch import Span
from kvrelay_kernels.quantized import WeightQuant

# Sequences, the new tokens of each, and where they end.
STEPS = {
    "1 at 4,096": (1, 1, 4096),
    "16 at 128": (16, 1, 128),
    "256 to 256": (1, 256, 256),
    "256 to 4,096": (1, 256, 4096),
}
MOST_SEQUENCES = 16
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
    read = sum(span.start + len(span.tokens) for span in batch.spans())
    return 4 * pairs * op.query_heads * layout.head_dim, read * token_bytes


def load_step(batch, outputs, sequences, tokens, end):
    blocks = end // BLOCK_SIZE
    tables = [range(index * blocks, (index + 1) * blocks) for index in range(sequences)]
    batch.load([Span(range(100, 100 + tokens), end - tokens, table) for table in tables])
    last_rows = [(index + 1) * tokens - 1 for index in range(sequences)]
    outputs.load([Span([0], end - 1, table) for table in tables], last_rows)


def measure_cell(run, group, limits, integers):
    """The limits are probed between the runs, since a shared machine's change by the second."""
    times, shares = [], []
    while sum(times) < SECONDS_PER_CELL and len(times) < 3:
        bandwidth, peak = limits.bytes(), limits.operations(integers)  # This empties the caches.
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
        peak = max(peak, limits.operations(integers))
        least = sum(max(done / peak, read / bandwidth) for done, read in map(work_of, group))
        shares.append(least / times[-1])
    return f"{statistics.median(shares):.0%} ({1000 * statistics.median(times):.1f} ms)"


def measure(model, tier, dtype):
    """For each op, a cell for each step."""
    step = Step(model, tier, dtype, threads=1, most_outputs=MOST_SEQUENCES)
    groups = defaultdict(list)
    for op in step.ops:
        if (name := name_of(op)) and (dtype != WeightQuant.INT8 or isinstance(op, ops.Matmul)):
            groups[name].append(op)

    limits, rows = Limits(tier, 1), defaultdict(list)
    for sizes in STEPS.values():
        load_step(step.batch, step.outputs, *sizes)
        for name, group in groups.items():
            run = step.kernels.record(group)
            rows[name].append(measure_cell(run, group, limits, dtype == WeightQuant.INT8))
    return rows


def markdown(rows):
    return table(["Op", *STEPS], [[name, *cells] for name, cells in rows.items()])


def report(model, tiers):
    return "\n\n".join(
        f"### {tier}, {name} weights\n\n{markdown(measure(model, tier, dtype))}"
        for tier in tiers
        for name, dtype in (("bf16", torch.bfloat16), ("int8", WeightQuant.INT8))
    )


def c_tiers():
    return [tier for tier in available_backends() if tier != REFERENCE]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiers", nargs="+", choices=c_tiers(), default=c_tiers())
    arguments = parser.parse_args()
    print(report(arguments.model, arguments.tiers))
