"""One shape's prefill and lone stream, on servers that take turns or at a long context."""

import contextlib
import tempfile
import timeit
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks import works
from benchmarks.limits import Limits
from kvrelay.runtime.host import usable_cores
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.backends import choose_backend
from tests.support.engines import load_engine, prompt_of, step
from tests.support.models import save_tokenizer
from tests.support.shapes import save_shape

PROMPT, ANSWER = 2048, 48


class Turn(NamedTuple):
    server: str
    ttft: float
    gap: float
    peak: float
    """Each limit is the better of a probe before its work and one after."""
    bandwidth: float


@contextlib.asynccontextmanager
async def started(own, options, shape):
    """Our server and the peers that were given for the shape."""
    servers = [own, *options.peers_on[shape]]
    with contextlib.ExitStack() as running:
        for server in servers:
            async with running.enter_context(server).turn() as client:
                await works.alone(client, 40, 8)
        yield servers


async def turns(servers):
    limits = Limits(choose_backend(), usable_cores())
    for server in servers:
        async with server.turn() as client:
            peak = limits.operations()
            ttft = works.ttft(await works.alone(client, PROMPT, 2))
            peak, bandwidth = max(peak, limits.operations()), limits.bytes()
            gap = (await works.alone(client, 32, ANSWER)).mean_gap
            bandwidth = max(bandwidth, limits.bytes())
        yield Turn(server.name, ttft, gap, peak, bandwidth)


def stream_at(context, shape, **changes):
    """Returns a function that times a lone stream's step, in this process and with random weights.

    Computing so long a prompt would take many minutes, so its kernels are skipped, and the cache
    holds noise in its place.
    """
    with tempfile.TemporaryDirectory() as folder:
        save_shape(folder, shape, **changes)
        save_tokenizer(folder)
        flags = {"load_format": "random", "kv_tokens": context + 1000, "threads": usable_cores()}
        engine = load_engine(folder, choose_backend(), no_prefix_cache=True, **flags)
    engine.runner.cache.memory.view(torch.bfloat16).normal_()
    engine.scheduler.submit(EngineRequest(prompt_of(context), SamplingParams(max_tokens=900)))
    with mock.patch.object(engine.runner, "_programs", [lambda: None]):
        while not step(engine).decodes.choices:
            pass
    return lambda: timeit.timeit(lambda: step(engine).decodes.choices[0], number=8) / 8
