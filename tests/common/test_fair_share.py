"""How a worker is divided among tenants."""

import random
from collections import Counter

import pytest

from kvrelay.cache.specs import Capacity
from kvrelay.runtime.occupancy import Occupancy
from kvrelay.scheduler.request import Adapter, EngineRequest, SamplingParams
from kvrelay_prefill.scheduler import PrefillScheduler
from kvrelay_prefill.turns import Turns
from tests.support.symbolic import SymbolicEngine, context_for


def flood(engine, weights, steps, prompts=(5, 40), answers=(1, 30), **fields):
    """Keeps each tenant's queue long. Returns the tokens that each had computed."""
    rng, computed = random.Random(0), Counter()
    for _ in range(steps):
        open_ = Counter(request.tenant for request in engine.scheduler.states)
        for tenant, weight in weights.items():
            for _ in range(24 - open_[tenant]):
                prompt = rng.choices(range(99), k=rng.randint(*prompts))
                own = {"tenant": tenant, "weight": weight} | fields.get(tenant, {})
                engine.submit(prompt, rng.randint(*answers), **own)
        for request, tokens in engine.step().items():
            computed[request.tenant] += tokens
    return computed


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("weights", [{"a": 1, "b": 1}, {"a": 3, "b": 1}, {"a": 1, "b": 2, "c": 5}])
@pytest.mark.parametrize(
    ("limit", "load"),
    [
        ({"sequences": 64}, {"answers": (1, 1)}),
        ({"sequences": 8, "chunk_tokens": 64}, {"prompts": (1, 3), "answers": (10, 60)}),
        ({"sequences": 64, "blocks": 90, "chunk_tokens": 64}, {}),
    ],
    ids=["steps", "seats", "blocks"],
)
def test_tenants_that_flood_share_by_weight_whatever_is_short_and_whatever_their_priority(
    weights, limit, load
):
    computed = flood(SymbolicEngine(**limit), weights, 1200, **load, b={"priority": -1000})
    shares = {name: tokens / computed.total() for name, tokens in computed.items()}
    assert shares == pytest.approx({n: w / sum(weights.values()) for n, w in weights.items()}, 0.05)


def test_prompts_that_prefill_computed_count_in_the_share_of_decodes_seats():
    scheduler, lengths = SymbolicEngine(sequences=4).scheduler, {"short": 8, "long": 40}
    for tenant, length in [*lengths.items()] * 200:
        own = {"tenant": tenant, "computes_from": length}
        scheduler.submit(EngineRequest([1] * length, SamplingParams(2), **own))
    pulled = Counter()
    for _ in range(200):
        request = scheduler.running[0].request
        scheduler.receive_prompt(request, len(request.prompt), pulled=True)
        pulled[request.tenant] += len(request.prompt)
        scheduler.cancel(request)
        scheduler.admit()
    assert pulled["short"] == pytest.approx(pulled["long"], rel=0.1)


def test_idle_share_goes_to_others_and_is_neither_owed_nor_saved_up():
    engine = SymbolicEngine(sequences=64)
    engine.submit([1], 10**4, tenant="b")  # It is there all along, but asks for little.
    assert flood(engine, {"a": 1}, 300, answers=(1, 1))["a"] > 0.8 * 300 * 8
    both = flood(engine, {"a": 1, "b": 1}, 100, answers=(1, 1))
    assert both["a"] == pytest.approx(both["b"], rel=0.1)


@pytest.mark.parametrize("limit", [{"sequences": 4}, {"sequences": 64, "blocks": 60}], ids=str)
@pytest.mark.parametrize("weight", [1, 100])
def test_a_light_tenant_is_in_the_next_step_though_long_answers_fill_the_worker(limit, weight):
    engine = SymbolicEngine(**limit)
    flood(engine, {"heavy": weight}, 60, prompts=(30, 40), answers=(150, 190))
    light = engine.submit([1] * 8, 3, tenant="light", cache_root=b"")
    assert engine.step()[light] == 8


def test_a_backlog_does_not_lengthen_the_step_of_anothers_first_token():
    engine = SymbolicEngine(sequences=64, chunk_tokens=32)
    flood(engine, {"heavy": 1}, 5, prompts=(4, 8), answers=(1, 1))
    few = [engine.submit([n] * 3, tenant=f"light {n}") for n in range(3)]
    assert engine.step() == dict.fromkeys(few, 3)


def test_a_short_pool_takes_from_the_tenant_that_holds_most_and_not_from_the_newest():
    engine = SymbolicEngine(blocks=24, chunk_tokens=64)
    for index in range(4):
        engine.submit([index] * 8, 40, tenant="heavy", priority=-1000)
    light = engine.submit([9] * 8, 30, tenant="light")
    while engine.step():
        pass
    assert len(engine.answers[light]) == 30


def test_a_prompts_turn_does_not_wait_for_another_tenants_queue():
    turns = Turns(PrefillScheduler(context_for(Capacity(999, 4, 999, 16, 8))))
    requests = [
        EngineRequest([index] * 16, SamplingParams(2), arrival=index, tenant=tenant)
        for index, tenant in enumerate("aaaab")
    ]
    for request in requests:
        turns.add(request)
    assert turns.call() == [requests[0], requests[-1]]


def test_running_requests_adapters_always_fit_and_none_starves():
    engine, rng = SymbolicEngine(adapters=3, adapter_parameters=10), random.Random(0)
    adapters = [Adapter(bytes([size]), parameters=size) for size in (1, 2, 3, 4, 10)]
    engine.submit([1], 9, adapter=adapters[0])
    largest = engine.submit([2], 9, adapter=adapters[-1])
    for _ in range(200):
        engine.submit([3], 9, adapter=rng.choice(adapters[:-1]))
        engine.step()
        in_use = engine.scheduler.adapters_in_use()
        assert 0 < len(in_use) <= 3
        assert sum(each.parameters for each in in_use) <= 10
    assert len(engine.answers[largest]) == 9


@pytest.mark.parametrize("tenant", ["base", "other"])
def test_waiting_for_an_adapters_room_neither_preempts_nor_holds_up_the_base_model(tenant):
    engine = SymbolicEngine(adapters=1, adapter_parameters=10)
    streams = [engine.submit([n] * 8, 20, tenant="base") for n in range(3)]
    engine.submit([7], 60, tenant="long", adapter=Adapter(b"a", parameters=1))
    engine.submit([8], 2, tenant=tenant, adapter=Adapter(b"b", parameters=1))
    streams.append(engine.submit([9] * 8, 20, tenant="base"))
    for _ in range(30):
        engine.step()
    assert [len(engine.answers[each]) for each in streams] == [20] * 4


def test_a_tenant_whose_long_answers_fill_the_room_for_adapters_gives_up_one():
    engine = SymbolicEngine(adapters=3, adapter_parameters=10)
    for name in b"aabbcc":
        engine.submit([name], 60, tenant="heavy", adapter=Adapter(bytes([name]), parameters=1))
    engine.step()
    light = engine.submit([1], 3, tenant="light", adapter=Adapter(b"d", parameters=1))
    assert light in engine.step()
    assert {each.digest for each in engine.scheduler.adapters_in_use()} == {b"a", b"b", b"d"}


def test_a_full_queue_refuses_only_tenants_that_hold_their_share_and_stays_bounded():
    queue = Occupancy(12)

    def fill(tenant, weight):
        while queue.has_room(tenant, weight):
            queue.take(tenant, weight)
        return queue.total

    assert [fill("a", 2), fill("b", 1), fill("a", 2)] == [12, 16, 16]
    assert max(fill(str(tenant), 1) for tenant in range(99)) == 24
    queue.give_back("a", 12)
    assert queue.has_room("a", 2)
