"""Who is in each step, and who waits."""

import random

import pytest

from kvrelay.engine.job import PRIORITY_STEP_NS, Ended, Job, Outcome, Part, Sampling
from kvrelay.engine.policy import Policy
from kvrelay.engine.scheduler import Capacity, Scheduler
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.step_cost import StepCost
from kvrelay.errors import StartupError
from tests.support.symbolic import SymbolicEngine, SymbolicRunner


def steps_beside_a_stream(policy, count, chunk_tokens=8):
    """Each step's tokens, of the stream and of a prompt of hundreds of chunks."""
    engine = SymbolicEngine(policy, chunk_tokens=chunk_tokens)
    stream = engine.submit([1], 500)
    engine.step()
    prompt = engine.submit(range(2400))
    steps = (engine.step() for _ in range(count))
    return [(step.get(stream, 0), step.get(prompt, 0)) for step in steps]


@pytest.mark.parametrize(
    ("policy", "pattern"),
    [
        (Policy("shared"), [(1, 8)]),
        (Policy("3"), [(1, 3)]),
        (Policy("shared", most_per_prompt=5), [(1, 5)]),
        (Policy("skip"), [(0, 8)] * 4 + [(1, 0)]),
        (Policy("skip", interleave=2), [(0, 8), (0, 8), (1, 0)]),
        (Policy("shared", interleave=1), [(1, 8), (1, 0)]),
    ],
)
def test_each_policy_divides_the_steps_its_own_way(policy, pattern):
    assert steps_beside_a_stream(policy, 60) == pattern * (60 // len(pattern))


@pytest.mark.parametrize(("gap", "tokens"), [(0.1, 66), (0.05, 22), (0.001, 16), (9, 128)])
def test_fair_takes_the_largest_chunk_that_keeps_the_gap_and_never_none(gap, tokens):
    policy = Policy("fair", gap_seconds=gap)
    policy.cost.fixed, policy.cost.per_token = 0.02, 0.001
    assert steps_beside_a_stream(policy, 1, chunk_tokens=128) == [(1, tokens)]


def test_the_cost_is_fitted_to_noisy_steps_and_follows_a_change():
    cost, rng = StepCost(), random.Random(1)
    for fixed, per_token in ((0.02, 0.0005), (0.01, 0.004)):
        for _ in range(300):
            tokens = rng.choice([1, 4, 60, 200])
            cost.observe(tokens, (fixed + per_token * tokens) * rng.uniform(0.9, 1.1))
        assert (cost.fixed, cost.per_token) == pytest.approx((fixed, per_token), rel=0.15)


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
    engine = SymbolicEngine(Policy(most_per_prompt=4))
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
    assert [job for _ in range(4) for job in engine.step()][1:] == [old, urgent, new]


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
    scheduler, runner = Scheduler(Capacity(40, 4, 160, 8, 8)), SymbolicRunner(4)
    wide = Job(Part.WHOLE, [1] * 6, Sampling(120), dict.fromkeys(range(8), ()), arrival=0)
    scheduler.submit(wide)
    for step in range(120):
        if step == 60:
            scheduler.submit(late := Job(Part.WHOLE, [2] * 40, Sampling(9), arrival=1))
        scheduler.record(plan := scheduler.plan(), runner.run(plan))
    assert [note for note in scheduler.notes if isinstance(note, Ended)] == [
        Ended(late, Outcome.DONE)
    ]
