"""Fitting the cost of a step, and the formulas for how many workers a load needs."""

import itertools
import math
import random

import numpy as np
import pytest

from kvrelay.planning import estimate
from kvrelay.planning.costs import StepSums, Terms, step_terms
from kvrelay.planning.least_squares import solve_nonnegative
from kvrelay.planning.proto import describe_sums, sums_from
from kvrelay.worker.pull_times import PullTimes
from tests.support.plans import SMALL


def steps_of(costs, draw, count=400, noise=0.0):
    sums = StepSums()
    for _ in range(count):
        length = draw.choice([50, 2000])
        streams = [draw.randrange(length) for _ in range(draw.randrange(1, 30))]
        chunks = [(draw.randrange(4000), draw.randrange(1, 300))] * draw.randrange(2)
        terms = step_terms(streams, chunks)
        sums.add_step(terms, costs.dot(terms) * draw.uniform(1 - noise, 1 + noise))
    return sums


def test_a_chunk_attends_to_what_is_before_it_and_to_half_of_itself():
    assert step_terms([5, 7], [(100, 10), (0, 4)]) == Terms(0, 1, 14, 1050 + 8, 2, 12)
    assert step_terms([5], []) == Terms(1, 0, 0, 0, 1, 5)


@pytest.mark.parametrize("seed", range(5))
def test_a_fit_finds_the_costs_from_the_sums_of_several_workers(seed):
    draw = random.Random(seed)
    costs = Terms(*(each * draw.choice([0, 1, 3]) for each in SMALL.costs))._replace(stream=0.002)
    sums = steps_of(costs, draw).plus(sums_from(describe_sums(steps_of(costs, draw))))
    for found, true, usual in zip(sums.fit(), costs, SMALL.costs, strict=True):
        assert found == pytest.approx(true, abs=(usual or SMALL.costs.prompt_token) / 1000)


def test_noise_makes_no_cost_negative_and_a_held_up_step_counts_in_the_total():
    sums = steps_of(
        SMALL.costs._replace(prompt_step=0, stream_context=0), random.Random(0), 50, 0.5
    )
    sums.add_step(step_terms([9], []), 5)
    assert min(costs := sums.fit()) >= 0
    assert costs.dot(sums.terms) == pytest.approx(sums.seconds)


@pytest.mark.parametrize("free_tokens", [75, 160, 256, 400])
def test_a_fit_follows_a_device_whose_first_tokens_cost_nothing(free_tokens):
    def seconds(terms):
        return 0.025 * max(1, (terms.prompt_token + terms.stream) / free_tokens)

    sums, draw = StepSums(), random.Random(free_tokens)
    for _ in range(500):
        chunks = [(0, int(2 ** draw.uniform(4, 11)))] * draw.randrange(2)
        terms = step_terms([100] * draw.randrange(1, 128), chunks)
        sums.add_step(terms, seconds(terms))
    for streams, tokens in itertools.product([1, 120], [0, 50, 200, 350, 2000]):
        terms = step_terms([100] * streams, [(0, tokens)])
        assert sums.fit().dot(terms) == pytest.approx(seconds(terms), rel=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_no_other_choice_of_unknowns_fits_better(seed):
    rng = np.random.default_rng(seed)
    rows, values = rng.random((8, 5)) * 10.0 ** rng.integers(-4, 5, 5), rng.random(8)
    rows[:, 4] = rows[:, seed % 5]

    def error(unknowns):
        return np.linalg.norm(rows @ unknowns - values) if unknowns.min() >= 0 else math.inf

    choices = itertools.product([0, 1], repeat=5)
    least = min(error(np.linalg.lstsq(rows * each, values)[0] * each) for each in choices)
    found = solve_nonnegative(rows.T @ rows, rows.T @ values, np.ones(5, bool))
    assert error(found) == pytest.approx(least)


@pytest.mark.parametrize(
    ("steps", "beyond"),
    [
        ([(50, 150), *[(50, 0)] * 20], (136, 72)),
        ([(100, 150), *[(100, 0)] * 20], (150, 122)),
        ([(10, 0), (200, 0)], (0, 0)),
    ],
)
def test_prompts_answer_for_all_beyond_a_knee_that_the_streams_alone_would_not(steps, beyond):
    sums = StepSums()
    for streams, tokens in steps:
        sums.add_step(step_terms([9] * streams, [(0, tokens)]), 1)
    own = sums.terms.of_prompts()
    assert (own.stream, own.beyond_64, own.beyond_128) == (0, *beyond)


def test_a_knee_that_no_step_was_below_gets_no_cost():
    sums, draw = StepSums(), random.Random(0)
    for _ in range(300):
        terms = step_terms([draw.randrange(999) for _ in range(draw.randrange(150, 200))], [])
        sums.add_step(terms, SMALL.costs.dot(terms))
    few = step_terms([500] * 20, [])
    assert sums.fit().dot(few) == pytest.approx(SMALL.costs.dot(few), rel=0.01)


def test_no_steps_give_no_costs():
    assert StepSums.of([], [], 0).fit() == Terms()


@pytest.mark.parametrize("busy", [0.1, 0.8, 3, 40])
def test_prompts_get_the_fewest_workers_with_which_few_are_late(busy):
    def late(count):
        """Erlang's C in its textbook form, for prompts of a second that may wait for two."""
        queued = busy**count / math.factorial(count) * count / (count - busy)
        waits = queued / (queued + sum(busy**k / math.factorial(k) for k in range(count)))
        return waits * math.exp(-2 * (count - busy))

    fewest = next(n for n in range(1, 99) if 0.9 * n > busy and late(n) <= 0.05)
    assert estimate.for_prompts(rate=busy, busy=busy, ttft_seconds=3) == fewest


def test_a_workers_streams_are_bounded_by_the_gap_its_pool_and_its_seats():
    def most(context, gap):
        return estimate.Streams(SMALL.costs, SMALL.capacity(), context, gap).most()

    assert most(500, 0.1) == pytest.approx((0.1 - 0.02) / 0.0025)
    assert most(4000, 9) == pytest.approx(0.9 * 2048 / 250)
    assert most(16, 9) == 64


@pytest.mark.parametrize(("gap", "most"), [(0.0565, 100), (0.0305, 74), (0.0205, 74), (0.001, 74)])
def test_streams_beyond_a_knee_count_toward_the_gap(gap, most):
    capacity = SMALL.model_copy(update={"max_num_seqs": 256}).capacity()
    costs = Terms(stream_step=0.02, beyond_64=0.001)
    assert estimate.Streams(costs, capacity, 16, gap).most() == pytest.approx(most, rel=0.06)


def test_a_pull_is_tried_until_it_is_known_to_be_slow_and_again_after_a_minute():
    times = PullTimes()
    times.note("peer", 1000, 9.0)  # The first has to connect.
    assert times.is_quicker("peer", 1000, 0.001)
    times.note("peer", 1000, 0.51)
    assert times.is_quicker("peer", 1000, 0.001)
    assert not times.is_quicker("peer", 1000, 0.0004)
    assert not times.is_quicker("peer", 16, 0.001)  # Its latency outweighs so few.
    assert times.ratio(0.001) == pytest.approx(0.5, abs=0.01)
    times.note_failure("other")
    assert not times.is_quicker("other", 1000, 1)
    for _ in range(121):
        times.tick()
    assert times.is_quicker("other", 1000, 1)
    assert times.is_quicker("peer", 1000, 0.0004)
