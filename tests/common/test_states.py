"""Recurrent state in the scheduler: where it is saved, found again and given back."""

import random

import pytest

from kvrelay.cache.specs import FULL
from kvrelay.scheduler.events import Ended, Outcome, Sampled
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.speculation import speculator
from tests.support.symbolic import (
    Oracle,
    SymbolicEngine,
    groups_of,
    not_finite,
    speculate,
    true_answer,
)

pytestmark = pytest.mark.usefixtures("drafting")

STATE = 100  # Blocks, as for a real model: snapshots at intervals are 16,384 tokens apart.
KINDS = [(FULL,), (), groups_of(0, 200)]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


def hybrid(groups=(FULL,), blocks=20_000, chance=None, **options):
    options = {"block_size": 16, "chunk_tokens": 200, "state_blocks": STATE} | options
    engine = SymbolicEngine(blocks, groups=groups, **options)
    if chance is not None:
        engine.scheduler.context.cost.observe(1, 1)
        drafter = Oracle(random.Random(0), chance)
        engine.speculator = speculator.Speculator(engine.scheduler, drafter, 5)
    return engine


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("groups", KINDS)
@pytest.mark.parametrize("chance", [None, 0.7])
@pytest.mark.parametrize("block_size", [1, 7, 16, 32])
def test_a_next_turn_computes_from_at_most_64_tokens_before_it_differs(groups, chance, block_size):
    """It may differ in the prompt's last tokens, where reasoning is dropped, or near the end."""
    rng = random.Random(block_size)
    for _ in range(6):
        engine = hybrid(
            groups, chance=chance, block_size=block_size, chunk_tokens=rng.randint(9, 99)
        )
        prompt, length = tokens(rng.randint(100, 300)), rng.choice([1, 20, 50, 70, 200])
        engine.cost_of(prompt, length)
        whole = [*prompt, *true_answer(prompt, 0, length)]
        for same in (len(whole), len(whole) - 9, len(prompt), len(prompt) - 24):
            assert engine.cost_of([*whole[:same], 1000 + same]) <= 64 + 1
        assert not chance or length == 1 or any(engine.speculator.accepted)


@pytest.mark.parametrize("groups", KINDS[:2])
def test_from_the_third_request_a_shared_system_prompt_is_not_computed(groups):
    engine, system = hybrid(groups), tokens(1008)
    costs = [engine.cost_of([*system, *tokens(300, seed)], 3) for seed in range(1, 5)]
    assert costs == [1308, 1308, 300, 300]


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = hybrid()
    for seed in range(1, 5):
        engine.submit([*tokens(1008), *tokens(300, seed)], 3)
    assert engine.finish() == 1008 + 4 * 300


def test_a_long_prompt_has_snapshots_before_its_last_message_and_at_intervals():
    engine = hybrid(chunk_tokens=4000)
    engine.cost_of(long := tokens(20_400))
    assert engine.cost_of([*long[:20_000], 1000]) == 20_001 - 39 * 512
    assert engine.cost_of([*long[:17_000], 1000]) == 17_001 - 16_384


def test_a_full_pool_still_takes_each_prompts_snapshot():
    engine, prompts = hybrid(blocks=1000), [tokens(100, seed) for seed in range(12)]
    for prompt in prompts:
        engine.submit(prompt)
    assert engine.scheduler.waiting
    while engine.step():
        pass
    assert engine.cost_of(prompts[-1]) <= 64


def test_an_answers_snapshots_cost_no_concurrency():
    engine = hybrid(blocks=12 * (STATE + 20))
    for seed in range(3):
        engine.submit(tokens(10, seed), 300)
    for _ in range(200):
        engine.step()
    assert engine.scheduler.pool.held > 3 * 3 * STATE
    for seed in range(3, 10):
        engine.submit(tokens(10, seed), 5)
    assert not engine.scheduler.waiting
    engine.finish()


def test_a_prompts_snapshot_does_not_age_while_its_answer_runs():
    engine, prompt = hybrid(blocks=4000), tokens(3000)
    engine.submit(prompt, 400)
    for step in range(410):
        if step > 20 and not step % 10:
            engine.submit(tokens(100, step), 2)
        engine.step()
    engine.finish()
    assert engine.cost_of([*prompt[:-3], 1000]) <= 64


def test_snapshots_that_a_stream_gives_up_stay_in_the_cache():
    engine, prompt = hybrid(blocks=1000), tokens(200)
    engine.submit(prompt, 600)
    for _ in range(500):
        engine.step()
    engine.scheduler.cancel(engine.submit(tokens(12_500, 5)))
    engine.finish()
    assert engine.cost_of([*prompt, *true_answer(prompt, 0, 500), 1000]) <= 64 + 1


def test_short_prompts_do_not_flush_the_cache():
    engine, prompt = hybrid(blocks=4000), tokens(3000)
    engine.cost_of(prompt)
    for seed in range(1, 41):
        engine.cost_of(tokens(50, seed), 2)
    assert engine.cost_of([*prompt, 1000]) <= 64


def test_without_a_prefix_cache_no_room_is_left_for_snapshots():
    engine = hybrid(blocks=4 * (STATE + 2))
    for seed in range(4):
        engine.submit(tokens(10, seed), 5, cache_root=b"")
    assert not engine.scheduler.waiting
    engine.finish()


def test_a_decode_step_between_snapshots_changes_no_table():
    engine = hybrid(groups=())
    engine.submit(tokens(10), 1000)
    for _ in range(200):
        engine.step()
    for _ in range(200):
        output = engine.scheduler.schedule()
        assert not output.changes.table_updates
        engine.scheduler.update(output, engine.runner.run(output))


@pytest.mark.parametrize("groups", KINDS[:2])
def test_logits_that_are_not_finite_invalidate_the_snapshots(groups):
    scheduler = (engine := hybrid(groups)).scheduler
    engine.submit(prompt := tokens(100), 500)
    for _ in range(200):
        engine.step()
    scheduler.update(output := scheduler.schedule(), not_finite(engine.runner.run(output)))
    assert not scheduler.pool.cached
    assert engine.cost_of([*prompt, *true_answer(prompt, 0, 200)]) == 300


@pytest.mark.quick_cases(30)
@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_choices_drafts_and_steps_ahead_gives_true_answers_in_any_pool(seed):
    """A preempted request is submitted again with the tokens that it has, as a gateway would."""
    rng = random.Random(seed)
    groups, state, size = (
        rng.choice([*KINDS[:2], groups_of(0, 9)]),
        rng.choice([1, 9]),
        rng.choice([4, 16]),
    )
    options = {"state_blocks": state, "block_size": size, "chunk_tokens": rng.choice([3, 50])}
    least = hybrid(groups, **options).scheduler.capacity.blocks_needed(250, 4)
    blocks = least + rng.choice([0, 0, state, 4 * state, 500])
    engine = hybrid(
        groups, blocks, rng.choice([None, 0.7]), sequences=rng.choice([2, 16]), **options
    )
    scheduler, answers = engine.scheduler, {}

    def submit(arrival, prompt, most):
        own = {i: list(answer) for i, answer in enumerate(answers[arrival]) if len(answer) < most}
        scheduler.submit(EngineRequest(prompt, SamplingParams(most), own, arrival, cache_root=b"r"))

    asked = [
        (tokens(rng.randint(1, 100), rng.randint(0, 1)), rng.randint(1, 150)) for _ in range(4)
    ]
    for arrival, (prompt, most) in enumerate(asked):
        answers[arrival] = [[] for _ in range(rng.choice([1, 1, 2, 4]))]
        submit(arrival, prompt, most)
    output = None
    while output or (speculate(engine.speculator), output := scheduler.schedule())[1]:
        following = None if engine.speculator or seed % 2 else scheduler.schedule()
        scheduler.update(output, engine.runner.run(output, following))
        output = following
        while scheduler.events:
            event = scheduler.events.pop(0)
            for choice, _, token, *_ in event if isinstance(event, Sampled) else ():
                answers[choice.request.arrival][choice.index].append(token)
            if isinstance(event, Ended) and event.outcome is Outcome.PREEMPTED:
                submit(event.request.arrival, *asked[event.request.arrival])
    for own, (prompt, most) in zip(answers.values(), asked, strict=True):
        assert own == [true_answer(prompt, index, most) for index in range(len(own))]
    assert not scheduler.pool.held
    assert not scheduler.cache.reclaimable
    scheduler.pool.check()
