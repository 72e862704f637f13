"""KV that a caller asks to keep is evicted last, for a time, and within a share of the pool."""

import random

import pytest

from kvrelay.cache.pool import BlockPool
from kvrelay.cache.specs import FULL
from tests.support.symbolic import SymbolicEngine, groups_of

CHAT = list(range(100, 241))


def flood(engine, prompts=20, **fields):
    for number in range(prompts):
        engine.cost_of([500 + number] * 41, **fields)


@pytest.mark.parametrize(
    ("groups", "state_blocks"), [((FULL,), 0), (groups_of(0, 8), 0), ((FULL,), 2)]
)
def test_a_retained_chat_outlasts_other_traffic_until_its_time_is_up(groups, state_blocks):
    def cost_of_next_turn(retention, ticks, others=20):
        engine = SymbolicEngine(blocks=150, groups=groups, state_blocks=state_blocks)
        request = engine.submit(CHAT, 9, retention=retention)
        engine.finish()
        for _ in range(ticks):
            engine.scheduler.pool.tick()
        flood(engine, others)
        return engine.cost_of([*CHAT, *engine.answers[request], 7])

    assert cost_of_next_turn(retention=3, ticks=2) == cost_of_next_turn(0, 0, others=0) < 64
    assert cost_of_next_turn(retention=3, ticks=3) == cost_of_next_turn(0, 0) == len(CHAT) + 10


def test_use_by_a_request_that_asks_for_nothing_does_not_end_it():
    engine = SymbolicEngine(blocks=100)
    engine.cost_of(CHAT, retention=3)
    engine.cost_of([*CHAT, 1])
    flood(engine)
    assert engine.cost_of(CHAT) == 1


def test_half_of_the_pool_stays_a_cache_for_others_and_a_prompt_can_take_all():
    engine = SymbolicEngine(blocks=100)
    flood(engine, retention=99)
    others = [[700 + number] * 41 for number in range(4)]
    assert [engine.cost_of(prompt) for prompt in others * 2] == [41] * 4 + [1] * 4
    assert engine.cost_of([519] * 41) == 1
    assert engine.cost_of([900] * 399) == 399


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_calls_loses_a_block(seed):
    rng, pool, held = random.Random(seed), BlockPool(8), []
    for _ in range(500):
        some = rng.sample(held, min(len(held), 2))
        match rng.randrange(8):
            case 0 | 1 if pool.free:
                held.append(pool.allocate())
                pool.cache(held[-1], bytes([rng.randrange(16)]))
            case 2:
                held += pool.share(rng.sample(list(pool.cached.values()), bool(pool.cached)))
            case 3 | 4:
                pool.retain(some, rng.randrange(4))
                pool.release(some)
                for block in some:
                    held.remove(block)
            case 5:
                pool.tick()
            case 6:
                pool.invalidate([bytes([rng.randrange(16)])])
            case 7:
                pool.end_retention()
        pool.check()
        assert pool.held == len(set(held))
