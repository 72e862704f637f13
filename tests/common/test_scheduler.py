"""The scheduler over a pool of labels, where every slot says whose KV it holds."""

import itertools
import random
from dataclasses import replace

import pytest

from kvrelay.cache.pool import BlockPool
from kvrelay.cache.specs import Capacity
from kvrelay.scheduler.events import Ended, Outcome, Sampled
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.speculation.speculator import Speculator
from tests.support.symbolic import (
    Oracle,
    SymbolicEngine,
    SymbolicRunner,
    context_for,
    groups_of,
    spans_of,
    speculate,
    true_answer,
)


def test_the_pool_counts_holders():
    pool = BlockPool(2)
    blocks = [pool.allocate(), pool.allocate()]
    with pytest.raises(ValueError, match="no block is free"):
        pool.allocate()
    pool.share(blocks[:1])
    pool.release(blocks)
    assert pool.held == 1
    with pytest.raises(ValueError, match="not held"):
        pool.release(blocks[1:])


def test_a_step_chunks_several_prompts_and_choices_share_the_prompts_blocks():
    engine = SymbolicEngine(blocks=20, chunk_tokens=12)
    engine.submit([1] * 9, 5, choices={0: (), 1: (), 2: ()})
    assert engine.scheduler.pool.held == 2 + 3
    engine.submit([2] * 7, 5)
    engine.submit([3] * 2, 5)
    assert [len(chunk.tokens) for chunk in engine.scheduler.schedule().chunks] == [2, 7]


def test_blocks_of_a_request_cancelled_mid_step_are_not_reused_until_the_step_ends():
    scheduler = (engine := SymbolicEngine(blocks=2)).scheduler
    first = engine.submit([1] * 6, 2)
    output = scheduler.schedule()
    scheduler.cancel(first)
    second = engine.submit([1] * 6, 2)
    assert not scheduler.running
    scheduler.update(output, engine.runner.run(output))
    assert [state.request for state in scheduler.running] == [second]


def test_a_step_carries_only_what_has_changed_in_the_block_tables():
    engine = SymbolicEngine(chunk_tokens=2000)
    engine.submit(range(2000), 99)
    engine.step(), engine.step()
    entries = 0
    for _ in range(40):
        output = engine.scheduler.schedule()
        entries += sum(len(blocks) for *_, blocks in output.changes.table_updates)
        engine.scheduler.update(output, engine.runner.run(output))
    assert entries == 40 // 4


def test_choices_that_outnumber_the_seats_seldom_change_slots():
    scheduler = (engine := SymbolicEngine(sequences=2)).scheduler
    engine.submit([1], 128, choices=dict.fromkeys(range(4), ()))
    joins = 0
    while output := scheduler.schedule():
        joins += len(output.joined)
        scheduler.update(output, engine.runner.run(output))
    assert joins <= 1 + 4 * 128 // 32


@pytest.mark.quick_cases(50)
@pytest.mark.parametrize(
    ("stages", "seed"), [*((1, n) for n in range(300)), *((2 + n % 3, n) for n in range(150))]
)
def test_random_loads_finish_with_the_right_tokens_and_an_empty_pool(stages, seed):
    rng = random.Random(seed)
    groups = groups_of(*rng.choice([[0], [0], [0], [3], [0, 2], [0, 7, 7]]))
    size = rng.choice([1, 3, 4])
    context = size * rng.randint(8, 24) * (2 if groups[-1].window else 1)
    capacity = Capacity(0, size, context, rng.randint(3, 8), rng.randint(1, 9), groups)
    capacity = replace(capacity, state_blocks=rng.choice([0, 2]))
    capacity = replace(capacity, blocks=capacity.blocks_needed(context))
    options = {"mixed": rng.choice(["skip", "shared", "2", "fair"])}
    options |= {"interleave": rng.choice([None, 1]), "most_per_prompt": rng.choice([None, 3])}
    runner = SymbolicRunner(capacity)
    scheduler = DecodeScheduler(context_for(capacity, runner, stages=stages, **options))
    speculator = Speculator(scheduler, Oracle(rng, 0.8), 5) if seed % 3 else None
    scheduler.context.cost.observe(1, 1)
    live, unsent = {}, []
    for arrival in range(12):
        prompt, n = rng.choices(range(50), k=rng.randint(1, context // 2)), rng.randint(1, 3)
        if unsent and rng.random() < 0.7:
            earlier = rng.choice(unsent).prompt
            chat = [*earlier, *true_answer(earlier, 0, 5)][: rng.randint(1, len(earlier) + 5)]
            prompt = (chat + prompt)[: rng.randint(1, context // 2)]
        n = n if capacity.longest_request(n) > len(prompt) else 1
        most = rng.randint(1, capacity.longest_request(n) - len(prompt))
        sampling = SamplingParams(most, grammar="any" * (seed % 5 < 2 and rng.random() < 0.5))
        choices, root = dict.fromkeys(range(n), ()), rng.choice([b"", b"a", b"a", b"a"])
        unsent.append(EngineRequest(prompt, sampling, choices, arrival, cache_root=root))

    def submit(request):
        live[request] = {index: list(tokens) for index, tokens in request.choices.items()}
        scheduler.submit(request)

    def take(choice, position, token, logprobs, finish):
        if (request := choice.request) in live:
            (tokens := live[request][choice.index]).append(token)
            assert tokens == true_answer(
                request.prompt, choice.index, position + 1 - len(request.prompt)
            )
            if finish:
                assert len(live[request].pop(choice.index)) == request.sampling.max_tokens

    def read_events():
        while scheduler.events:
            match event := scheduler.events.pop(0):
                case Sampled():
                    for each in event:
                        take(*each)
                case Ended(outcome=Outcome.PREEMPTED):
                    request = event.request
                    assert request.arrival > min(other.arrival for other in live)
                    submit(replace(request, choices=live.pop(request)))
                case Ended():
                    assert live.pop(event.request) == {}

    following, under_way = None, []
    for _ in range(20_000):
        if unsent and rng.random() < 0.4:
            submit(unsent.pop(0))
        for request, choices in list(scheduler.awaiting_masks()):
            for index, choice in choices.items() if rng.random() < 0.7 else ():
                scheduler.receive_masks(request, index, len(choice.generated), [b"\xff"])
        speculate(not (following or under_way) and speculator)
        while stages > 1 and len(under_way) <= stages and not (under_way and rng.random() < 0.2):
            if not (another := scheduler.schedule(rng.choice([1, stages, stages]))):
                break
            under_way.append(another)
        if stages > 1:
            output = under_way.pop(0) if under_way else None
        else:
            output = following or scheduler.schedule()
            following = scheduler.schedule() if output and seed % 2 else None
        read_events()
        assert output or not live or scheduler.running, "work is waiting, but none was admitted"
        if live and rng.random() < 0.02:
            victim = rng.choice(list(live))
            del live[victim]
            scheduler.cancel(victim)
        if output:
            assert len(output.slots) <= capacity.max_sequences
            assert sum(len(chunk.tokens) - 1 for chunk in output.chunks) <= capacity.chunk_tokens
            scheduler.update(output, runner.run(output, following))
        read_events()
        if not (output or live or unsent):
            break
    assert not live
    assert scheduler.pool.held == 0
    scheduler.pool.check()


def test_a_gpu_always_has_a_step_queued_through_prompts_and_grammars():
    engine = SymbolicEngine()
    scheduler, steps = engine.scheduler, []
    guided = EngineRequest([1, 2], SamplingParams(7, grammar="any"))
    scheduler.submit(guided)
    scheduler.receive_masks(guided, 0, 0, [b"\xff"])
    engine.submit(range(46))
    output, choice = scheduler.schedule(), scheduler.states[guided].choices[0]
    while output:
        if len(steps) != 3:  # One mask is late.
            scheduler.receive_masks(guided, 0, len(choice.generated), [b"\xff"])
        following = scheduler.schedule()
        steps.append([(start, count) for _, _, start, count in spans_of(output)])
        scheduler.update(output, engine.runner.run(output, following))
        output = following
    assert steps == [
        [(0, 2)],
        [(0, 8)],
        [(2, 1), (8, 8)],
        [(3, 1), (16, 8)],
        [(24, 8)],
        [(3, 1), (32, 8)],
        [(4, 1), (40, 6)],
        *([(position, 1)] for position in range(5, 8)),
    ]
    assert choice.generated == true_answer([1, 2], 0, 7)


def test_a_pipeline_is_filled_with_a_prompts_next_chunks_and_with_batches_of_streams():
    engine = SymbolicEngine(stages=2)
    scheduler, long = engine.scheduler, engine.submit(range(20))

    def fill():
        outputs = list(iter(lambda: scheduler.schedule(2), None))
        for output in outputs:
            scheduler.update(output, engine.runner.run(output))
        return [[(start, count) for _, _, start, count in spans_of(each)] for each in outputs]

    assert fill() == [[(0, 8)], [(8, 8)], [(16, 4)]]
    assert long not in scheduler.states
    for length in range(1, 6):
        engine.submit([length] * length, tokens=5)
    fill()
    assert fill() == [[(1, 1), (2, 1), (3, 1)], [(4, 1), (5, 1)]]


def test_many_choices_in_a_pipeline_leave_a_later_request_its_seat():
    engine = SymbolicEngine(sequences=4, stages=2)
    scheduler, choices = engine.scheduler, dict.fromkeys(range(40), ())
    scheduler.submit(EngineRequest([1], SamplingParams(20), choices))
    scheduler.submit(later := EngineRequest([2], SamplingParams(5), arrival=1))
    for _ in range(8):
        for output in list(itertools.islice(iter(lambda: scheduler.schedule(2), None), 3)):
            scheduler.update(output, engine.runner.run(output))
    assert later not in scheduler.states
