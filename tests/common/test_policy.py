"""Who is in each step, and who waits."""

import random

import pytest

from kvrelay.engine.settings import EngineSettings
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.events import Ended, Outcome
from kvrelay.scheduler.request import PRIORITY_STEP_NS, EngineRequest, SamplingParams
from kvrelay.scheduler.step_cost import StepCost
from tests.support.symbolic import SymbolicEngine


def steps_beside_a_stream(engine, count):
    """Each step's tokens, of the stream and of a prompt of hundreds of chunks."""
    stream = engine.submit([1], 500)
    engine.step()
    prompt = engine.submit(range(2400))
    steps = (engine.step() for _ in range(count))
    return [(step.get(stream, 0), step.get(prompt, 0)) for step in steps]


@pytest.mark.parametrize(
    ("policy", "pattern"),
    [
        ({"mixed": "shared"}, [(1, 8)]),
        ({"mixed": "3"}, [(1, 3)]),
        ({"mixed": "shared", "most_per_prompt": 5}, [(1, 5)]),
        ({"mixed": "skip"}, [(0, 8)] * 4 + [(1, 0)]),
        ({"mixed": "skip", "interleave": 2}, [(0, 8), (0, 8), (1, 0)]),
        ({"mixed": "shared", "interleave": 1}, [(1, 8), (1, 0)]),
    ],
)
def test_each_policy_divides_the_steps_its_own_way(policy, pattern):
    assert steps_beside_a_stream(SymbolicEngine(**policy), 60) == pattern * (60 // len(pattern))


@pytest.mark.parametrize(("gap", "tokens"), [(0.1, 66), (0.05, 22), (0.001, 16), (9, 128)])
def test_fair_takes_the_largest_chunk_that_keeps_the_gap_and_never_none(gap, tokens):
    engine = SymbolicEngine(chunk_tokens=128, mixed="fair", gap_seconds=gap)
    cost = engine.scheduler.context.cost
    cost.fixed, cost.per_token = 0.02, 0.001
    assert steps_beside_a_stream(engine, 1) == [(1, tokens)]


def test_the_cost_is_fitted_to_noisy_steps_and_follows_a_change():
    cost, rng = StepCost(), random.Random(1)
    for fixed, per_token in ((0.02, 0.0005), (0.01, 0.004)):
        for _ in range(300):
            tokens = rng.choice([1, 4, 60, 200])
            cost.observe(tokens, (fixed + per_token * tokens) * rng.uniform(0.9, 1.1))
        assert (cost.fixed, cost.per_token) == pytest.approx((fixed, per_token), rel=0.15)


def test_the_usual_cost_ignores_a_few_slow_steps_and_follows_many():
    cost = StepCost()
    for steps, seconds, usual in ((100, 1, 1), (4, 4, 1.1), (200, 4, 4)):
        for _ in range(steps):
            cost.observe(100, seconds)
        assert cost.seconds(100) == pytest.approx(seconds, rel=0.2)
        assert cost.usual_seconds(100) == pytest.approx(usual, rel=0.05)


def test_a_short_prompt_passes_a_long_one_which_endless_short_ones_do_not_starve():
    engine = SymbolicEngine()
    long = engine.submit(range(80))
    engine.step()
    short = engine.submit([1] * 8, cache_root=b"")
    assert engine.step() == {short: 8}
    for _ in range(9 * 4):
        engine.submit([1] * 8, cache_root=b"")
        engine.step()
    assert engine.answers[long]


def test_the_threshold_lets_long_prompts_share_a_step():
    engine = SymbolicEngine(most_per_prompt=4)
    first, second = engine.submit(range(80)), engine.submit(range(1, 90))
    assert engine.step() == {first: 4, second: 4}


def test_a_request_that_lacks_room_is_passed_by_smaller_ones_but_not_for_ever():
    engine = SymbolicEngine(blocks=10)
    engine.submit([1], 6)
    large = engine.submit(range(39))
    small = engine.submit([2], 6)
    assert small in engine.step()
    for _ in range(40):
        engine.submit([3], 6)
        engine.step()
    assert engine.answers[large]


def test_a_lower_priority_goes_first_unless_another_has_waited_a_minute_more():
    engine = SymbolicEngine(sequences=1)
    engine.submit([0])
    old, new, urgent = (
        engine.submit([1], arrival=int(minutes * PRIORITY_STEP_NS), priority=priority)
        for minutes, priority in ((0, 0), (1.2, 0), (1.5, -1))
    )
    assert [request for _ in range(4) for request in engine.step()][1:] == [old, urgent, new]


@pytest.mark.parametrize("typed", ["0", "-4", "fairly", "1.5", ""])
def test_a_policy_is_read_in_any_case_or_refused_by_name(typed):
    assert EngineSettings(mixed_prefill=" Skip").mixed_prefill == "skip"
    with pytest.raises(StartupError, match=f"--mixed-prefill is '{typed}', not skip"):
        EngineSettings(mixed_prefill=typed)


def test_a_request_that_may_run_long_is_let_by_like_any_other():
    engine = SymbolicEngine(blocks=1000)
    engine.submit([1] * 600, 3000)
    engine.submit([2] * 3600, 300)
    open_ended = engine.submit([3], 3999)
    assert open_ended in engine.step()


def test_choices_that_outgrow_the_pool_leave_room_for_a_newcomer():
    engine = SymbolicEngine(blocks=40, sequences=8)
    scheduler, runner = engine.scheduler, engine.runner
    wide = EngineRequest([1] * 6, SamplingParams(120), dict.fromkeys(range(8), ()), arrival=0)
    scheduler.submit(wide)
    for step in range(120):
        if step == 60:
            scheduler.submit(late := EngineRequest([2] * 40, SamplingParams(9), arrival=1))
        scheduler.update(plan := scheduler.schedule(), runner.run(plan))
    assert [note for note in scheduler.events if isinstance(note, Ended)] == [
        Ended(late, Outcome.DONE)
    ]
