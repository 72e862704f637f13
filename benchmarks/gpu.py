"""The last part of `make gpu-check`: same bits and speed on real shapes, with no services."""

import gc
import random
import statistics
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.limits import weights_in_a_step
from benchmarks.torch_step import TorchStep
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.table import BlockTable
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.layers.shape import shape_of
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import read_config
from kvrelay.scheduler.output import Choice, Chunk, Decodes, SchedulerOutput
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_kernels import ops
from kvrelay_kernels.backends import CUDA
from tests.support.engines import generate
from tests.support.shapes import SHAPES

CONTEXT, STREAMS, BLOCK = 4000, (32, 128), 16
ROUNDS, STEPS, SIZING_STREAMS = 5, 10, 64


def load(config, tokens, streams=1, **flags):
    gc.collect()
    torch.cuda.empty_cache()
    settings = {"load_format": "random", "kv_tokens": tokens, "max_num_seqs": streams}
    engine = Engine(Checkpoint(Path(), config), EngineSettings(**settings | flags), CUDA)
    engine.scheduler = DecodeScheduler(engine.context)
    return engine


def has_the_same_bits(config, context):
    """Alone, and then together in other chunks and blocks, which takes other tiles and graphs."""
    sampling = SamplingParams(max_tokens=8, temperature=1, top_p=0.9, seed=1, top_logprobs=2)
    requests = [
        EngineRequest(random.choices(range(256), k=length), sampling, dict.fromkeys(range(n), ()))
        for length, n in ((1, 1), (context // 7, 3), (context, 1), (context // 3, 40))
    ]
    engine = load(config, 4 * context, 64)
    alone = [generate(engine, request)[0] for request in requests]
    return alone == generate(
        load(config, 4 * context, 64, block_size=7, chunk_tokens=300), *requests
    )


def steps_of(engine, streams, new_tokens, context):
    """Each call is a whole step, with its sampling, and prepares the next as a worker does."""
    engine.runner._launched = None  # An earlier measurement may have left a step under way.
    request = EngineRequest([0], SamplingParams(max_tokens=2))
    cache, choice = CacheManager(engine.capacity), Choice(request, 0)
    scattered = [cache.pool.allocate() for _ in range(cache.pool.total)]
    cache.pool.release(random.sample(scattered, len(scattered)))
    tables, start = [BlockTable(cache) for _ in range(streams)], context - new_tokens
    for table in tables:
        table.grow(0, context, cache.pool.free)
    tokens = random.choices(range(256), k=new_tokens)
    if new_tokens == 1:
        work = Decodes([choice] * streams, tables, [start] * streams, tokens * streams), []
    else:
        work = (
            Decodes(),
            [Chunk(request, None, tokens, start, each, [choice.sample()]) for each in tables],
        )
    engine.runner.run(SchedulerOutput.begin(cache, *work))  # This one sends the block tables.
    output = SchedulerOutput.begin(cache, *work)
    return lambda: engine.runner.run(output, output if new_tokens == 1 else None)


def seconds(step, steps):
    step()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    elapsed = time.perf_counter() - started
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # Ours has a step under way, which would slow the next.
    return elapsed / steps


def speed_ratio(ours, theirs, rounds, steps):
    return statistics.median(seconds(theirs, steps) / seconds(ours, steps) for _ in range(rounds))


def lone_stream(engine, config, rounds=ROUNDS, steps=STEPS):
    """Against merely summing as many bytes as its weights have."""
    shape = shape_of(read_config(Checkpoint(Path(), config)))
    size = min(weights_in_a_step(shape) * 2, 4 << 30)
    memory = torch.ones(size // 4, device=engine.runner.kernels.device)
    ratio = speed_ratio(steps_of(engine, 1, 1, 128), lambda: memory.sum().item(), rounds, steps)
    return ratio * weights_in_a_step(shape) * 2 / size


def step_costs(config):
    """Of the whole model, if it fits. Returns the lone stream's share of bandwidth."""
    engine = load(config, SIZING_STREAMS * CONTEXT, SIZING_STREAMS, chunk_tokens=CONTEXT)
    works = {f"a prompt of {CONTEXT:,}": (1, CONTEXT, CONTEXT), "a lone stream": (1, 1, 128)}
    works |= {f"{n} at {CONTEXT:,}": (n, 1, CONTEXT) for n in (1, SIZING_STREAMS)}
    for name, work in works.items():
        times = [seconds(steps_of(engine, *work), STEPS) for _ in range(ROUNDS)]
        print(f"A step of {name}: {1000 * statistics.median(times):.1f} ms")
    return lone_stream(engine, config)


def against_torch(config, context, streams, rounds=ROUNDS, steps=STEPS):
    engine = load(config, max(streams) * (context + BLOCK), max(streams), chunk_tokens=context)
    peer = TorchStep(
        shape_of(read_config(Checkpoint(Path(), config))), engine.runner.kernels.device
    )
    ours = steps_of(engine, 1, context, context)
    yield f"Prefill of {context:,}", speed_ratio(ours, peer.prefill(context), rounds, steps)
    for count in streams:
        ours = steps_of(engine, count, 1, context)
        ratio = speed_ratio(ours, peer.decode(count, context), rounds, steps)
        yield f"{count} streams at {context:,}", ratio


def cost_of_the_fixed_order(config, context, rounds=ROUNDS, steps=STEPS):
    """A hybrid's prefill, over the same with no scans. No chunked form could gain more."""
    times = []
    for replaced in ({}, {ops.Scan: lambda op, step: None}):
        with mock.patch.dict("kvrelay_kernels.cuda.backend.REPLAY", replaced):
            engine = load(config, context, chunk_tokens=context)
            step = steps_of(engine, 1, context, context)
            times.append(statistics.median(seconds(step, steps) for _ in range(rounds)))
    return times[0] / times[1]


def with_layers_that_fit(config, copies, tokens):
    shape = shape_of(read_config(Checkpoint(Path(), config)))
    tables = 4 * shape.vocabulary * shape.hidden
    layer = (2 * weights_in_a_step(shape) - tables // 2) // shape.layers
    layer += 4 * shape.kv_heads * shape.head_dim * tokens
    room = 0.75 * torch.cuda.mem_get_info()[1] / copies - tables
    return config | {"num_hidden_layers": max(min(int(room / layer), shape.layers), 1)}


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    same, hybrid = True, SHAPES["qwen3.5-1b"]
    for name, config in (("Llama", SHAPES["8b"]), ("Qwen3.5", hybrid)):
        same &= (own := has_the_same_bits(config | {"num_hidden_layers": 4}, CONTEXT))
        print(f"{name}: the same bits alone and batched: {'yes' if own else 'NO'}")
    cost = cost_of_the_fixed_order(hybrid, CONTEXT)
    print(f"Qwen3.5: a prompt of {CONTEXT:,} takes {cost:.2f} times what it would with no scans")

    def report(work, config, ratio, target, of):
        layers = config["num_hidden_layers"]
        print(f"{work} ({layers} layers): {ratio:.0%} of {of}; the target is {target:.0%}")

    config = with_layers_that_fit(SHAPES["8b"], 1, SIZING_STREAMS * CONTEXT)
    report("A lone stream", config, step_costs(config), 0.75, "read bandwidth")
    config = with_layers_that_fit(SHAPES["8b"], 2, max(STREAMS) * CONTEXT)
    for work, ratio in against_torch(config, CONTEXT, STREAMS):
        report(work, config, ratio, 0.85, "cuBLAS and SDPA")
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
