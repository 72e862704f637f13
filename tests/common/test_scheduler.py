"""The scheduler over a pool of labels, where every slot says whose KV it holds."""

import random
from dataclasses import replace

import pytest

from kvrelay.engine.job import Ended, Job, Outcome, Part, Sampled, Sampling
from kvrelay.engine.policy import Policy
from kvrelay.engine.scheduler import Capacity, Scheduler
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.kv.pool import BlockPool, room_per_choice
from tests.support.symbolic import Oracle, SymbolicRunner, speculate, true_answer


def test_the_pool_counts_holders():
    pool = BlockPool(3)
    blocks = pool.allocate(2)
    pool.share(blocks[:1])
    pool.release(blocks)
    assert pool.held == 1
    with pytest.raises(ValueError, match="not held"):
        pool.release(blocks[1:])
    with pytest.raises(ValueError, match="3 blocks wanted, 2 free"):
        pool.allocate(3)


def test_a_step_chunks_several_prompts_and_choices_share_the_prompts_blocks():
    scheduler = Scheduler(
        Capacity(20, block_size=4, max_context=80, max_sequences=9, chunk_tokens=12)
    )
    scheduler.submit(Job(Part.WHOLE, [1] * 9, Sampling(5), {0: (), 1: (), 2: ()}, arrival=1))
    assert scheduler.pool.held == 2 + 3
    scheduler.submit(Job(Part.WHOLE, [2] * 7, Sampling(5), arrival=2))
    scheduler.submit(Job(Part.WHOLE, [3] * 2, Sampling(5), arrival=3))
    assert [len(chunk.tokens) for chunk in scheduler.plan().chunks] == [2, 7]


def test_blocks_of_a_job_cancelled_mid_step_are_not_reused_until_the_step_ends():
    scheduler = Scheduler(Capacity(2, block_size=4, max_context=8, max_sequences=2, chunk_tokens=8))
    first, second = (Job(Part.WHOLE, [1] * 6, Sampling(2), arrival=age) for age in (1, 2))
    scheduler.submit(first)
    plan = scheduler.plan()
    scheduler.cancel(first)
    scheduler.submit(second)
    assert not scheduler.running
    scheduler.record(plan, SymbolicRunner(4).run(plan))
    assert [request.job for request in scheduler.running] == [second]


@pytest.mark.parametrize("seed", range(150))
def test_random_loads_finish_with_the_right_tokens_and_an_empty_pool(seed):
    rng = random.Random(seed)
    size, blocks = rng.choice([1, 3, 4]), rng.randint(8, 24)
    capacity = Capacity(blocks, size, blocks * size, rng.randint(3, 8), rng.randint(1, 9))
    mixed = rng.choice(["skip", "shared", "2", "fair"])
    policy = Policy(mixed, interleave=rng.choice([None, 1]), most_per_prompt=rng.choice([None, 3]))
    scheduler, runner = Scheduler(capacity, policy), SymbolicRunner(size)
    speculator = Speculator(scheduler, Oracle(rng, 0.8), 5) if seed % 3 else None
    policy.cost.observe(1, 1)
    live, unsent = {}, []
    for arrival in range(12):
        prompt, n = rng.choices(range(50), k=rng.randint(1, blocks * size // 2)), rng.randint(1, 3)
        if unsent and rng.random() < 0.7:
            earlier = rng.choice(unsent).prompt
            chat = [*earlier, *true_answer(earlier, 0, 5)][: rng.randint(1, len(earlier) + 5)]
            prompt = (chat + prompt)[: rng.randint(1, blocks * size // 2)]
        sampling = Sampling(rng.randint(1, room_per_choice(len(prompt), n, blocks, size)))
        choices, root = dict.fromkeys(range(n), ()), rng.choice([b"", b"a", b"a", b"a"])
        unsent.append(Job(Part.WHOLE, prompt, sampling, choices, arrival, cache_root=root))

    def submit(job):
        live[job] = {index: list(tokens) for index, tokens in job.choices.items()}
        scheduler.submit(job)

    def read_notes():
        while scheduler.notes:
            match note := scheduler.notes.pop(0):
                case Sampled() if note.job in live:
                    tokens = live[note.job][note.choice]
                    tokens.append(note.pick.token)
                    assert tokens == true_answer(note.job.prompt, note.choice, len(tokens))
                    if note.finish:
                        assert len(live[note.job].pop(note.choice)) == note.job.sampling.max_tokens
                case Ended(outcome=Outcome.PREEMPTED):
                    job = note.job
                    assert job.arrival > min(other.arrival for other in live)
                    submit(replace(job, choices=live.pop(job)))
                case Ended():
                    assert live.pop(note.job) == {}

    following = None
    for _ in range(20_000):
        if unsent and rng.random() < 0.4:
            submit(unsent.pop(0))
        speculate(not following and speculator)
        plan = following or scheduler.plan()
        following = scheduler.plan_following(plan) if plan and seed % 2 else None
        read_notes()
        assert plan or not live or scheduler.running, "work is waiting, but none was admitted"
        if live and rng.random() < 0.02:
            victim = rng.choice(list(live))
            del live[victim]
            scheduler.cancel(victim)
        if plan:
            assert len(plan.chunks) <= capacity.max_sequences
            assert sum(len(chunk.tokens) - 1 for chunk in plan.chunks) <= capacity.chunk_tokens
            scheduler.record(plan, runner.run(plan, following))
        read_notes()
        if not (plan or live or unsent):
            break
    assert not live
    assert scheduler.pool.held == 0
    scheduler.pool.check()
