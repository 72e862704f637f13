"""Parts of `make gpu-check`: same bits and speed on real shapes, with no services.

In Triton's interpreter the shapes are tiny, which only shows that the code runs.
"""

import gc
import random
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import profile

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

ON_GPU = torch.cuda.is_available()
PROMPT, CONTEXT, STREAMS = (2048, 4000, (32, 128)) if ON_GPU else (5, 8, (2,))
ROUNDS, STEPS, SIZING_STREAMS, BLOCK = (5, 10, 64, 16) if ON_GPU else (1, 1, 2, 16)
_TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 272}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
LLAMA, HYBRID = SHAPES["8b"], SHAPES["qwen3.5-1b"]
if not ON_GPU:
    LLAMA = LLAMA | _TINY | {"max_position_embeddings": 256}
    HYBRID = HYBRID | _TINY | {"num_hidden_layers": 2, "full_attention_interval": 2}
    HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


def load(config, tokens, streams=1, **flags):
    gc.collect()
    torch.cuda.empty_cache()
    settings = {"load_format": "random", "kv_tokens": tokens, "max_num_seqs": streams}
    engine = Engine(Checkpoint(Path(), config), EngineSettings(**settings | flags), CUDA)
    engine.scheduler = DecodeScheduler(engine.context)
    return engine


def has_the_same_bits(config, context, crowd=40):
    """Alone, and then together in other chunks and blocks, which takes other tiles and graphs."""
    sampling = SamplingParams(max_tokens=8, temperature=1, top_p=0.9, seed=1, top_logprobs=2)
    requests = [
        EngineRequest(random.choices(range(256), k=length), sampling, dict.fromkeys(range(n), ()))
        for length, n in ((1, 1), (context // 7, 3), (context, 1), (context // 3, crowd))
    ]
    tokens = 4 * context + 5000 * (crowd + 5)  # With every recurrent state, so none is preempted.
    engine = load(config, tokens, 64)
    alone = [generate(engine, request)[0] for request in requests]
    return alone == generate(load(config, tokens, 64, block_size=7, chunk_tokens=300), *requests)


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
    return lambda: engine.runner.run(output, output)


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
    ratio = speed_ratio(steps_of(engine, 1, 1, 16), lambda: memory.sum().item(), rounds, steps)
    return ratio * weights_in_a_step(shape) * 2 / size


def print_profile(step):
    """Each kernel's time in a step. What they leave of the whole, the device has waited."""
    with profile() as recorded:
        seconds(step, STEPS)
    kernels = [each for each in recorded.key_averages() if each.device_type.name == "CUDA"]
    for each in sorted(kernels, key=lambda each: -each.device_time_total)[:8]:
        calls, ms = each.count / (STEPS + 1), each.device_time_total / (STEPS + 1) / 1000
        print(f"    {each.key[:40]}: {ms:.2f} ms in {calls:.0f} calls")


def step_costs(config):
    """Of the whole model, if it fits. Returns the lone stream's share of bandwidth."""
    engine = load(config, SIZING_STREAMS * CONTEXT, SIZING_STREAMS, chunk_tokens=CONTEXT)
    works = {f"a prompt of {CONTEXT:,}": (1, CONTEXT, CONTEXT), "a lone stream": (1, 1, 16)}
    works |= {f"{n} at {CONTEXT:,}": (n, 1, CONTEXT) for n in (1, SIZING_STREAMS)}
    for name, work in works.items():
        times = [seconds(steps_of(engine, *work), STEPS) for _ in range(ROUNDS)]
        print(f"A step of {name}: {1000 * statistics.median(times):.1f} ms")
        print_profile(steps_of(engine, *work))
    return lone_stream(engine, config)


def against_torch(config, prompt, context, streams, rounds=ROUNDS, steps=STEPS):
    engine = load(config, max(streams) * (context + BLOCK), max(streams), chunk_tokens=context)
    peer = TorchStep(
        shape_of(read_config(Checkpoint(Path(), config))), engine.runner.kernels.device
    )
    ours = steps_of(engine, 1, prompt, prompt)
    yield f"Prefill of {prompt:,}", speed_ratio(ours, peer.prefill(prompt), rounds, steps)
    for count in streams:
        ours = steps_of(engine, count, 1, context)
        ratio = speed_ratio(ours, peer.decode(count, context), rounds, steps)
        yield f"{count} streams at {context:,}", ratio


def cost_of_the_fixed_order(config, context, rounds=ROUNDS, steps=STEPS):
    """A hybrid's prefill, over the same with no scans. No chunked form could gain more."""
    times = []
    for replaced in ({}, {ops.Scan: lambda op, step: None}):
        unchecked = mock.patch("kvrelay_kernels.cuda.backend.Shadow", return_value=None)
        with mock.patch.dict("kvrelay_kernels.cuda.backend.REPLAY", replaced), unchecked:
            engine = load(config, 2 * context + 64 * BLOCK, chunk_tokens=context)
            step = steps_of(engine, 1, context, context)
            times.append(statistics.median(seconds(step, steps) for _ in range(rounds)))
    return times[0] / times[1]


def with_layers_that_fit(config, copies, tokens):
    if not ON_GPU:
        return config
    shape = shape_of(read_config(Checkpoint(Path(), config)))
    tables = 4 * shape.vocabulary * shape.hidden
    layer = (2 * weights_in_a_step(shape) - tables // 2) // shape.layers
    layer += 4 * shape.kv_heads * shape.head_dim * tokens
    room = 0.75 * torch.cuda.mem_get_info()[1] / copies - tables
    return config | {"num_hidden_layers": max(min(int(room / layer), shape.layers), 1)}


def check_bits():
    same = True
    for name, config in (("Llama", LLAMA), ("Qwen3.5", HYBRID)):
        layers = {"num_hidden_layers": min(config["num_hidden_layers"], 4)}
        same &= (own := has_the_same_bits(config | layers, CONTEXT, 40 if ON_GPU else 2))
        print(f"{name}: the same bits alone and batched: {'yes' if own else 'NO'}")
    raise SystemExit(not same)


def time_steps():
    config = with_layers_that_fit(LLAMA, 1, SIZING_STREAMS * CONTEXT)
    share, layers = step_costs(config), config["num_hidden_layers"]
    print(f"A lone stream ({layers} layers): {share:.0%} of read bandwidth; the target is 75%")
    cost = cost_of_the_fixed_order(HYBRID, CONTEXT)
    print(f"Qwen3.5: a prompt of {CONTEXT:,} takes {cost:.2f} times what it would with no scans")


def time_beside_yardsticks():
    config = with_layers_that_fit(LLAMA, 2, max(STREAMS) * CONTEXT)
    for work, ratio in against_torch(config, PROMPT, CONTEXT, STREAMS):
        layers, target = config["num_hidden_layers"], 90 if "Prefill" in work else 85
        print(f"{work} ({layers} layers): {ratio:.0%} of cuBLAS and SDPA; the target is {target}%")


if __name__ == "__main__":
    {"bits": check_bits, "steps": time_steps, "yardsticks": time_beside_yardsticks}[sys.argv[1]]()
