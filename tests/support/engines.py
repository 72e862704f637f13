"""Drives an engine in this process, with no event loop."""

import random
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import torch

from kvrelay.cache.manager import CacheManager
from kvrelay.cache.specs import Capacity
from kvrelay.cache.writer import PoolWriter
from kvrelay.engine import loading
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.tasks import first_of, until
from kvrelay.scheduler.events import Sampled
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.speculation.setup import speculator_for
from kvrelay_kernels.backends import CUDA, available_backends

C_BACKENDS = available_backends()[:-1]
WITH_8_BIT_INPUTS = 0.35
"""A bound on `distance` for quantized weights. The tiny models magnify any rounding."""


class Pick(NamedTuple):
    token: int
    logprob: float | None = None
    top: tuple = ()
    rank: int = 0
    experts: bytes = b""


def load_engine(model, backend=C_BACKENDS[0], **flags):
    """With a decode worker's scheduler, which serves whole requests."""
    settings = EngineSettings(**{"threads": 1, "kv_tokens": 4096, "weights_cache": "off"} | flags)
    engine = Engine(open_checkpoint(str(model)), settings, backend)
    engine.scheduler = DecodeScheduler(engine.context)
    engine.speculator = speculator_for(engine, engine.scheduler, settings)
    return engine


def with_shadow(kernels):
    """In the interpreter too, the cuda kernels then check themselves as they do on a GPU."""
    from kvrelay_kernels.cuda.shadow import Shadow

    kernels.shadow = Shadow()
    return kernels


def load_with_shadow(model, **flags):
    real = loading.open_kernels
    with mock.patch.object(loading, "open_kernels", lambda *given: with_shadow(real(*given))):
        return load_engine(model, CUDA, **flags)


def step(engine):
    if output := engine.scheduler.schedule():
        engine.scheduler.update(output, engine.runner.run(output))
    return output


def generate(engine, *requests):
    """Runs the requests together. Returns each one's picks, by choice."""
    for request in requests:
        engine.scheduler.submit(request)
    while step(engine):
        pass
    return picks_of(engine, requests)


async def generate_in_loop(engine, *requests):
    """The same through the engine's own loop, which also drafts."""
    for request in requests:
        engine.scheduler.submit(request)
    idle = until(lambda: not (engine.scheduler.states or engine.is_busy()))
    await first_of(engine.run(lambda: engine.scheduler, lambda: None), idle)
    return picks_of(engine, requests)


def picks_of(engine, requests):
    picks = {request: defaultdict(list) for request in requests}
    for event in engine.scheduler.events:
        for choice, _, token, logprobs, _ in event if isinstance(event, Sampled) else ():
            picks[choice.request][choice.index].append(Pick(token, *logprobs or ()))
    engine.scheduler.events.clear()
    engine.scheduler.pool.check()
    assert engine.scheduler.pool.held == 0
    return [dict(picks[request]) for request in requests]


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def answer_logits(engine, prompt, count, **request):
    engine.scheduler.submit(EngineRequest(prompt, SamplingParams(max_tokens=count), **request))
    logits = []
    while output := step(engine):
        if output.decodes.choices or output.chunks[0].samples:
            logits.append(engine.runner.logits[0].to("cpu", copy=True))
    engine.scheduler.events.clear()
    return torch.stack(logits)


@torch.no_grad()
def distance(engine, oracle, length=70, count=6, **request):
    """The largest difference between their logits, along the engine's greedy answer."""
    ours = answer_logits(engine, prompt := prompt_of(length), count, **request)
    tokens = prompt + ours.argmax(-1).tolist()[:-1]
    return float(
        (ours - oracle(torch.tensor([tokens]), use_cache=False).logits[0, -count:]).abs().max()
    )


def draft_logits(engine, stream, count):
    """Of each token of a draft by the attached drafter."""
    drafter, logits, draft = engine.speculator.drafter._otherwise, [], engine.runner.draft

    def keep_logits(output):
        sampled = draft(output)
        logits.append(engine.runner.logits[: len(sampled.tokens)].to("cpu", copy=True))
        return sampled

    engine.runner.draft = keep_logits
    drafter.prepare(wanted := {stream: engine.scheduler.make_room(stream, count)})
    drafter.draft(wanted)
    drafter.finish()
    del engine.runner.draft
    return torch.cat(logits)


def writer_for(blocks):
    """Over a pool in which every block has a holder."""
    cache = CacheManager(Capacity(blocks, 1, 1, 1, 1))
    for _ in range(blocks):
        cache.allocate(0)
    return PoolWriter(cache, list)


def compact_distance(model, oracle):
    """With quantized weights held as they are served, but with no matmul's input rounded to 8 bits.

    That rounding would hide small errors in the weights. The kernels' own tests hold it exactly.
    """
    with mock.patch("kvrelay_kernels.reference.backend.as_input_of", lambda x, _: x):
        return distance(load_engine(model, "reference"), oracle)
