"""Cache groups: which blocks a sliding window holds, gives back, and finds again."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.specs import FULL, CacheSpec, Capacity, group_layers
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import size_engine
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.scheduler import DecodeScheduler
from tests.support.shapes import SHAPES
from tests.support.symbolic import (
    SymbolicEngine,
    context_for,
    groups_of,
    not_finite,
    run_without_a_model,
    true_answer,
)

GROUPS = groups_of(0, 10, 10)
LONG = list(range(300))


def groups_of_model(config):
    checkpoint = Checkpoint(Path(), config)
    return build_decoder(checkpoint, read_config(checkpoint)).cache_groups


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(groups_of(0, 4, 9)), min_size=1, max_size=70))
def test_each_layer_has_its_own_place_in_a_group_of_its_kind(layers):
    specs, size, places = group_layers(layers)
    assert [specs[group] for group, _ in places] == layers
    assert len(set(places)) == len(layers) >= len(specs) * size * 8 / 9
    assert max(index for _, index in places) < size


def test_full_attention_alone_is_one_group_and_so_is_a_window_that_covers_the_context():
    assert group_layers([FULL] * 3) == ((FULL,), 3, [(0, 0), (0, 1), (0, 2)])
    config = {"model_type": "mistral", "max_position_embeddings": 4096}
    assert groups_of_model(config).specs == (FULL,)
    assert groups_of_model(config | {"sliding_window": 4095}).specs == (CacheSpec(4095),)


@pytest.mark.parametrize("chunk_tokens", [256, 2048])
def test_gemma_3_at_32768_tokens_holds_a_quarter_of_every_layers_kv(chunk_tokens):
    specs, layers, _ = groups_of_model(SHAPES["gemma-1b"])
    quarter = 26 * 32768 / 4
    scheduler = DecodeScheduler(context_for(Capacity(20_000, 16, 32768, 4, chunk_tokens, specs)))
    request = EngineRequest([1] * 32_000, SamplingParams(768), cache_root=b"root")
    assert run_without_a_model(scheduler, request) * layers * 16 <= quarter
    scheduler.submit(EngineRequest([2] * 32_767, SamplingParams(1), computes_from=32_767))
    assert scheduler.pool.held * layers * 16 <= 0.7 * quarter  # These are what a transfer fills.


def test_the_default_pool_serves_one_full_context_or_many_short_ones():
    specs, layers, _ = groups_of_model(SHAPES["gemma-1b"])
    memory = {"weights_bytes": 0, "total_memory": 400 << 20, "free_memory": 400 << 20}
    block_bytes = layers * 16 * 2 * 256 * 2  # Every layer's KV for one context would be 832 MiB.
    capacity = size_engine(
        EngineSettings(), block_bytes, on_gpu=False, model_context=32768, groups=specs, **memory
    )
    assert capacity.max_context == 32768
    scheduler = DecodeScheduler(context_for(capacity))
    run_without_a_model(scheduler, EngineRequest([1] * 32_700, SamplingParams(68), cache_root=b"r"))
    assert scheduler.context.tokens_generated == 68
    for token in range(60):
        scheduler.submit(EngineRequest([token] * 90, SamplingParams(1)))
    assert len(scheduler.running) == 60


def test_a_long_answer_holds_no_more_of_a_window_as_it_grows():
    engine = SymbolicEngine(blocks=12, groups=groups_of(10))
    request = engine.submit(LONG, 200)
    engine.finish()
    assert len(engine.answers[request]) == 200


@pytest.mark.parametrize("groups", [GROUPS, groups_of(10)])
def test_a_prefix_is_hit_wherever_its_window_is_still_cached(groups):
    engine = SymbolicEngine(groups=groups)
    assert engine.cost_of(LONG, 21) == 300
    assert engine.cost_of(LONG) == 4
    assert engine.cost_of([*LONG, *true_answer(LONG, 0, 21), 1]) == 2
    assert engine.cost_of([*LONG[:130], 1]) == 3


def crowded():
    """Its pool holds the long prompt's full attention, and a part of its windows."""
    engine = SymbolicEngine(blocks=200, groups=groups_of(0, 4, 4))
    assert engine.cost_of([*LONG, *LONG[:100]], 9) == 400
    return engine


def test_under_pressure_windows_stay_at_a_prompts_end_and_at_an_answers_end():
    prompt = [*LONG, *LONG[:100]]
    assert crowded().cost_of([*prompt[:-60], 1]) == 1
    assert crowded().cost_of([*prompt, *true_answer(prompt, 0, 9)]) == 1


def test_and_at_intervals_and_where_two_prompts_were_seen_to_part():
    engine = SymbolicEngine(blocks=1000, groups=groups_of(0, 40))
    long = [token % 997 for token in range(2800)]
    engine.cost_of(long)
    # The window at 1,800 has been evicted, but not the one at 1,600, which is five intervals.
    assert engine.cost_of([*long[:1800], *[1] * 200]) == 2000 - 1600
    assert engine.cost_of([*long[:1800], 2]) == 1


def test_requests_that_arrive_together_compute_a_windowed_prefix_once():
    engine = SymbolicEngine(groups=GROUPS)
    for tail in range(4):
        engine.submit([*LONG[:100], *[tail] * 50], 3)
    assert engine.finish() == 100 + 4 * 50


@pytest.mark.parametrize("groups", [GROUPS, groups_of(10)])
def test_logits_that_are_not_finite_also_invalidate_the_blocks_that_windows_have_left(groups):
    scheduler = (engine := SymbolicEngine(groups=groups)).scheduler
    engine.submit(LONG)
    while output := scheduler.schedule():
        scheduler.update(output, not_finite(engine.runner.run(output)))
    assert engine.cost_of(LONG) == len(LONG)


def test_a_waiting_prompt_is_not_looked_up_again_each_time_that_a_window_slides(monkeypatch):
    engine, lookups = SymbolicEngine(blocks=40, groups=groups_of(0, 10)), []
    engine.submit(LONG[:20], 90)
    engine.submit(LONG[100:220])
    for _ in range(20):
        engine.step()
    monkeypatch.setattr(PromptBlocks, "find", lambda prompt: lookups.append(prompt) or 0)
    for _ in range(40):
        engine.step()
    assert engine.scheduler.waiting
    assert not lookups
