"""A GPU's next step is queued while one runs. Here a CPU's kernels stand in for it."""

import itertools
import time
from copy import copy
from functools import partial

import pytest

from kvrelay.engine import grammars
from kvrelay.scheduler.output import MASK_WAS_LATE
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import generate_in_loop, load_engine, prompt_of


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
async def test_prompts_streams_and_late_masks_keep_their_bits(tmp_path, monkeypatch, name):
    options = {"temperature": 1, "top_logprobs": 1, "frequency_penalty": 0.2}
    requests = [
        EngineRequest(
            prompt_of(length, length),
            SamplingParams(length // 2 + 9, grammar="start: /[a-f]+/" * (length % 2), **options),
            dict.fromkeys(range(1 + length % 3), ()),
            arrival=length,
        )
        for length in (1, 4, 9, 30, 45, 62)
    ]
    folder, flags = models.save(CASES[name].model(), tmp_path), {"chunk_tokens": 11}
    expected = await generate_in_loop(load_engine(folder, **flags), *requests)

    engine, steps, calls = load_engine(folder, **flags), [], itertools.count()
    runner, real_run, real_masks = engine.runner, engine.runner.run, grammars._Guide.masks
    engine._most_under_way = 2
    runner.tell_followers = lambda step: None  # Then it waits for the samples before it goes on.
    runner.kernels.queue_sample = lambda *given: partial(copy, runner.kernels.sample(*given))

    def run(output, following):
        steps.append((following, sampled := real_run(output, following), copy(sampled.tokens)))
        return sampled

    def masks(guide, tokens):
        time.sleep(0.05 if next(calls) % 7 == 6 else 0)
        return real_masks(guide, tokens)

    runner.run = run
    monkeypatch.setattr(grammars._Guide, "masks", masks)
    assert await generate_in_loop(engine, *requests) == expected
    was_late = any(MASK_WAS_LATE in tokens for *_, tokens in steps)
    assert was_late == (not engine.capacity.state_blocks)
    assert any(following and following.chunks for following, *_ in steps) or not was_late
