"""What one worker reuses, and what it evicts."""

import gc
import itertools
import random
import weakref

import pytest

from kvrelay.cache.keys import Chain, landmark_of, landmarks, packed, root_of
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support.symbolic import SymbolicEngine, not_finite, true_answer

PROMPT = list(range(100, 121))  # Five blocks and a token.


def test_a_key_covers_the_space_the_origin_the_salt_and_every_token_before_it():
    roots = [(b"s", "n", ""), (b"t", "n", ""), (b"s", "m", ""), (b"s", "n", "a"), (b"s", "", "n")]
    prompts = [[1, 2, 3, 4], [0, 2, 3, 4], [1 << 16 | 1, 2, 3, 4]]
    keys = [
        Chain(root_of(*root), 2).extend(prompt)[-1]
        for root, prompt in itertools.product(roots, prompts)
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("size", [1, 7, 16])
def test_the_gateway_and_a_worker_find_the_same_landmarks_however_the_tokens_came(size):
    rng = random.Random(size)
    prompt, chain, keys = rng.choices(range(10**5), k=5000), Chain(b"root", size), []
    for start, end in itertools.pairwise([0, *sorted(rng.sample(range(5000), 300)), 5000]):
        keys += chain.extend(prompt[start:end])
    marks = [(size * depth, landmark_of(key)) for depth, key in enumerate(keys, 1)]
    marks = [mark for mark in marks if mark[1] is not None]
    assert marks == list(landmarks(b"root", size, packed(prompt)))
    assert len(marks) < 90
    assert marks[-1][0] > 5000 * 7 / 8


def test_keys_keep_nothing_of_their_request_alive():
    class Tokens(list):
        pass

    engine = SymbolicEngine()
    request = engine.submit(PROMPT, 9)
    object.__setattr__(request, "prompt", Tokens(PROMPT))
    remains = weakref.ref(request), weakref.ref(request.prompt)
    engine.finish()
    del engine.answers[request], request
    gc.collect()
    assert [each() for each in remains] == [None, None]
    assert {(type(key), len(key)) for key in engine.scheduler.pool.cached} == {(bytes, 32)}


def test_a_turn_costs_what_is_new_and_always_its_last_token():
    engine = SymbolicEngine()
    assert engine.cost_of(PROMPT, 8) == 21
    assert engine.cost_of([*PROMPT, *true_answer(PROMPT, 0, 8), 1, 2]) == 3
    assert engine.cost_of(PROMPT[:20]) == 4
    assert engine.cost_of(PROMPT, cache_root=b"another") == 21
    assert engine.scheduler.context.prompt_tokens_cached == 28 + 16


def test_an_answer_is_not_kept_where_its_bits_would_differ_from_a_prompts():
    engine = SymbolicEngine()
    engine.cost_of(PROMPT, 8, caches_answer=False)
    assert engine.cost_of([*PROMPT, *true_answer(PROMPT, 0, 8)]) == 9


@pytest.mark.parametrize(("score_from", "computed"), [(1, 21), (8, 17), (9, 13), (20, 5)])
def test_positions_that_need_logits_are_computed(score_from, computed):
    engine = SymbolicEngine()
    engine.cost_of(PROMPT)
    assert engine.cost_of(PROMPT, score_from=score_from) == computed


def test_the_tail_of_the_least_recently_used_goes_first():
    engine, other = SymbolicEngine(blocks=11), list(range(21))
    for prompt in (PROMPT, other, PROMPT, [7] * 11):
        engine.cost_of(prompt)
    assert engine.cost_of(other[:13]) == 1
    assert engine.cost_of(PROMPT) == 1
    assert engine.cost_of(other) == 9


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = SymbolicEngine()
    for tail in range(5):
        engine.submit([*PROMPT, tail], 3)
    assert engine.finish() == 20 + 5 * 2


def test_a_long_prompt_is_as_urgent_as_a_short_one_that_waits_for_its_prefix():
    engine = SymbolicEngine()
    engine.submit(range(200, 260))
    long = engine.submit([*PROMPT, *range(400)])
    short = engine.submit(PROMPT)
    assert [list(engine.step()) for _ in range(3)] == [[long]] * 3
    engine.step(), engine.step()
    assert engine.answers[short]


@pytest.mark.parametrize("mid_step", [False, True])
def test_one_takes_over_from_another_that_is_cancelled(mid_step):
    engine = SymbolicEngine(chunk_tokens=6)
    first, second = engine.submit(PROMPT), engine.submit([*PROMPT, 1], 2)
    assert engine.step() == {first: 6}
    plan = mid_step and engine.scheduler.schedule()
    engine.scheduler.cancel(first)
    if plan:
        engine.scheduler.update(plan, engine.runner.run(plan))
    engine.finish()
    # It goes on from the last full block that the first had finished.
    assert engine.scheduler.context.prompt_tokens_computed == 6 + 6 * mid_step + 22 - 4
    assert len(engine.answers[second]) == 2


@pytest.mark.parametrize(
    ("shared", "priority", "waits"), [(20, 0, True), (12, 0, False), (20, -1, False)]
)
@pytest.mark.parametrize("arrives", [True, False])
def test_a_prefix_that_is_on_its_way_is_waited_for_if_little_else_comes_with_it(
    shared, priority, waits, arrives
):
    scheduler = SymbolicEngine().scheduler

    def submit(prompt, priority=0):
        request = EngineRequest(
            prompt,
            SamplingParams(2),
            priority=priority,
            cache_root=b"root",
            computes_from=len(prompt),
        )
        scheduler.submit(request)
        return request

    first = submit(PROMPT)
    others = [submit([*PROMPT[:shared], tail], priority) for tail in range(1 + waits)]
    assert set(map(scheduler.is_waiting, others)) == {waits}
    assert not scheduler.is_waiting(submit([0] * 99))
    scheduler.receive_prompt(first, 21) if arrives else scheduler.cancel(first)
    scheduler.schedule()
    known = [scheduler.states[each].prompt.computed for each in others]
    assert set(known) == {20 if waits and arrives else 0}
    # If the first was cancelled, one of those that waited brings the prefix for the other.
    assert list(map(scheduler.is_waiting, others)) == [False, not arrives][: len(others)]


@pytest.mark.parametrize("arrives", [True, False])
def test_one_that_shares_a_prefix_which_is_being_loaded_still_gets_to_load_the_rest(arrives):
    engine = SymbolicEngine()
    scheduler, first = engine.scheduler, engine.submit(PROMPT, paused=True)
    second = engine.submit([*PROMPT[:8], *range(13)], paused=True)
    if arrives:
        scheduler.receive_prompt(first, 20)
        scheduler.proceed(first)
    else:
        scheduler.cancel(first)
    scheduler.schedule()
    assert not scheduler.is_waiting(second)
    assert scheduler.states[second].prompt.lacking == range(8 * arrives, 20)


def test_a_request_that_replaces_another_keeps_its_room_and_its_prefix():
    engine = SymbolicEngine(blocks=8)
    engine.cost_of(PROMPT)
    reserved = engine.submit(PROMPT, paused=True)
    engine.submit([7] * 27)
    engine.scheduler.cancel(reserved)
    replacement = engine.submit(PROMPT, arrival=reserved.arrival)
    assert engine.step() == {replacement: 1}


def test_kv_that_gave_logits_which_were_not_finite_is_never_reused():
    engine = SymbolicEngine()
    engine.cost_of(PROMPT)
    engine.submit(PROMPT)
    output = engine.scheduler.schedule()
    engine.scheduler.update(output, not_finite(engine.runner.run(output)))
    assert engine.cost_of(PROMPT) == 21
