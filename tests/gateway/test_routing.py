"""Which workers a request gets, and the index that says where its prefix is."""

from collections import Counter

import pytest

from kvrelay.cache.keys import root_of
from kvrelay.cache.landmarks import Landmarks
from kvrelay_gateway.routing import cache_index
from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.routing import SimulatedFleet, start_of
from tests.support.symbolic import SymbolicEngine

PREFIX = list(range(1024))


def fresh(number, length=1024):
    return [number + 5000] * length


@pytest.mark.parametrize("size", [3, 40])
def test_a_prompt_goes_where_its_prefix_is_on_both_roles_unless_it_has_another_salt(size):
    fleet = SimulatedFleet(size, size)
    fleet.holds("prefill2", PREFIX)
    fleet.holds("prefill1", PREFIX[:500])
    fleet.holds("decode1", PREFIX)
    assert {fleet.pair_for([*PREFIX, n]) for n in range(9)} == {("prefill2", "decode1")}
    assert len({fleet.pair_for(PREFIX, cache_salt="other") for _ in range(3)}) == 3


def test_with_recurrent_state_a_snapshot_outweighs_longer_kv_and_kv_outweighs_nothing():
    fleet = SimulatedFleet(3, 1, state_blocks=100)

    def computes(name, prompt):
        engine = SymbolicEngine(block_size=16, chunk_tokens=999, state_blocks=100)
        engine.scheduler.pool.watchers.append(landmarks := Landmarks())
        engine.cost_of(prompt, cache_root=root_of(b"space", "", ""))
        fleet.reports(name, landmarks.copies)

    computes("prefill1", PREFIX[:500])  # Its only snapshot is near its end.
    assert {fleet.pair_for([*PREFIX[:400], n])[0] for n in range(9)} == {"prefill1"}
    computes("prefill2", PREFIX[:330])
    assert {fleet.pair_for([*PREFIX[:400], n])[0] for n in range(9)} == {"prefill2"}
    assert {fleet.pair_for([*PREFIX, n])[0] for n in range(9)} == {"prefill1"}


def test_round_robin_takes_turns_whatever_the_caches_hold():
    fleet = SimulatedFleet(2, 1, round_robin=True)
    fleet.holds("prefill0", PREFIX)
    assert [fleet.pair_for(PREFIX)[0] for _ in range(4)] == ["prefill0", "prefill1"] * 2


def test_requests_with_one_new_prefix_meet_on_one_worker():
    fleet = SimulatedFleet(3, 1)
    assert len({fleet.pair_for([*PREFIX, n], keep=True) for n in range(8)}) == 1


def test_a_popular_prefix_spreads_once_its_workers_have_queues():
    fleet = SimulatedFleet(4, 4)
    for name in ("prefill0", "decode0"):
        fleet.holds(name, PREFIX)
    pairs = [fleet.pair_for(PREFIX + fresh(n, 256), keep=True) for n in range(80)]
    assert pairs[:2] == [("prefill0", "decode0")] * 2
    served = Counter(name for pair in pairs for name in pair)
    assert len(served) == 8
    assert max(served.values()) < 32, served


@pytest.mark.parametrize(("speed", "share"), [(3000, 0.75), (1200, 0.5), (0, 0.5)])
def test_work_divides_by_measured_speed_where_it_clearly_differs(speed, share):
    fleet = SimulatedFleet(2, 1)
    fleet["prefill0"].status.prompt_tokens_per_second = speed
    fleet["prefill1"].status.prompt_tokens_per_second = 1000
    served = [fleet.pair_for(fresh(n), keep=True)[0] for n in range(40)]
    assert served.count("prefill0") == pytest.approx(40 * share, abs=1)


@pytest.mark.parametrize(
    ("hardware", "speed", "share"), [("A", 2000, 0.5), ("A", 4000, 0.8), ("B", 2000, 0.67)]
)
def test_like_workers_count_as_equally_fast_unless_one_is_sick(hardware, speed, share):
    fleet = SimulatedFleet(2, 1)
    for name, its in {"prefill0": (hardware, speed), "prefill1": ("A", 1000)}.items():
        fleet[name].info.hardware, fleet[name].status.prompt_tokens_per_second = its
    served = [fleet.pair_for(fresh(n), keep=True)[0] for n in range(40)]
    assert served.count("prefill0") == pytest.approx(40 * share, abs=1)


@pytest.mark.parametrize(
    ("speed", "share", "idle_share"), [(9, 0.9, 1), (2, 0.67, 0.5), (0, 0.5, 0.5)]
)
def test_streams_divide_by_speed_and_a_far_slower_worker_is_left_idle(speed, share, idle_share):
    fleet = SimulatedFleet(1, 2)
    fleet["decode0"].status.answer_tokens_per_second = speed
    fleet["decode1"].status.answer_tokens_per_second = 1
    for keep, expected in ((False, idle_share), (True, share)):
        served = [fleet.pair_for(fresh(n), keep=keep)[1] for n in range(100)]
        assert served.count("decode0") == pytest.approx(100 * expected, abs=1)


@pytest.mark.parametrize(
    ("waiting", "priority", "chosen"), [(0, 0, "prefill0"), (1, 0, "prefill1"), (0, 1, "prefill1")]
)
def test_a_long_queue_counts_in_full_where_a_short_prompt_cannot_pass_it(waiting, priority, chosen):
    fleet = SimulatedFleet(2, 1)
    fleet.holds("prefill0", PREFIX)
    busy = pb.WorkerStatus(foreign_attempts=9, queued_tokens=90_000, waiting=waiting)
    fleet["prefill0"].status.MergeFrom(busy)
    assert fleet.pair_for([*PREFIX, 1], priority=priority)[0] == chosen


def test_another_gateways_queue_counts():
    fleet = SimulatedFleet(2, 1)
    fleet["prefill0"].status.MergeFrom(pb.WorkerStatus(foreign_attempts=2, queued_tokens=900))
    assert {fleet.pair_for(fresh(n))[0] for n in range(4)} == {"prefill1"}


@pytest.mark.parametrize(
    ("pull_back", "ratio", "chosen"), [(True, 0, "1"), (True, 1, "0"), (False, 0, "0")]
)
def test_a_prompt_leaves_a_busy_holder_if_another_can_pull_its_prefix(pull_back, ratio, chosen):
    fleet = SimulatedFleet(2, 1, pull_back=pull_back)
    for worker in fleet.router.workers.values():
        worker.info.protocol.version = 2
    fleet.holds("prefill0", PREFIX)
    fleet["prefill0"].status.MergeFrom(pb.WorkerStatus(foreign_attempts=2, queued_tokens=900))
    fleet["prefill1"].status.pull_time_ratio = ratio
    _, booking = fleet.router.route(RoutingRequest(start_of(PREFIX + fresh(0, 200))))
    assert booking.worker.address == f"prefill{chosen}"


def test_a_long_prompt_that_is_nearly_done_counts_for_what_is_left():
    fleet = SimulatedFleet(2, 1)
    first, second = (
        fleet.pair_for(fresh(n, size), keep=True)[0] for n, size in [(0, 9000), (1, 900)]
    )
    assert fleet.pair_for(fresh(2, 5000))[0] == second
    for _ in range(3):
        fleet[first].take_status(pb.WorkerStatus(queued_tokens=100))
        fleet[second].take_status(pb.WorkerStatus(queued_tokens=900))
    assert fleet.pair_for(fresh(2, 5000))[0] == first


def test_a_missed_event_empties_a_workers_entries_until_it_has_sent_them_all_again():
    fleet = SimulatedFleet(2, 1)
    placement, worker = fleet.router.placement, fleet["prefill0"]
    fleet.holds("prefill0", PREFIX)
    for sequence in (3, 4):
        placement.update_cache(worker, pb.CacheNews(sequence=sequence, stored=[sequence]))
    assert placement.index_entries == 0
    assert [command.WhichOneof("command") for command in fleet.commands] == ["report_cache"]
    placement.update_cache(worker, pb.CacheNews(sequence=4, whole=True, stored=[3, 4]))
    placement.update_cache(worker, pb.CacheNews(sequence=5, stored=[5, 6], removed=[3]))
    assert placement.index_entries == 3
    fleet.router.forget(worker)
    assert placement.index_entries == 0


def test_the_index_is_bounded_at_the_cost_of_the_fullest_workers_oldest(monkeypatch):
    monkeypatch.setattr(cache_index, "MAX_ENTRIES", 200)
    fleet = SimulatedFleet(2, 1)
    fleet.holds("prefill1", PREFIX)
    for number in range(50):
        fleet.holds("prefill0", fresh(number))
        assert fleet.router.placement.index_entries <= 200
    assert {fleet.pair_for([*PREFIX, 1])[0] for _ in range(2)} == {"prefill1"}
    assert {fleet.pair_for([*fresh(49), 1])[0] for _ in range(2)} == {"prefill0"}


@pytest.mark.parametrize("size", [3, 40])
def test_a_cache_key_picks_the_same_pair_on_every_gateway_unless_another_is_better_placed(size):
    fleet, other_gateway = SimulatedFleet(size, size), SimulatedFleet(size, size)
    keys = [bytes([number]) for number in range(12)]
    pairs = [fleet.pair_for(PREFIX, routing_key=key) for key in keys]
    assert [other_gateway.pair_for(PREFIX, routing_key=key) for key in keys[::-1]] == pairs[::-1]
    assert len(set(pairs)) > 3

    holder = next(name for name in ("prefill0", "prefill1") if name != pairs[0][0])
    other_gateway.holds(holder, PREFIX[:200])
    assert other_gateway.pair_for(PREFIX, routing_key=keys[0])[0] == holder
    burst = [fleet.pair_for(fresh(n), keep=True, routing_key=keys[0]) for n in range(6)]
    assert all(len(set(role)) > 2 for role in zip(*burst, strict=True))
