"""What keeps a gateway's messages few among many workers and gateways."""

from collections import Counter

import pytest

from kvrelay.runtime.tasks import Keepalive, Outbox
from kvrelay.worker.attempt import Link
from kvrelay.worker.token_hold import TokenHold
from kvrelay_cli.bench import workload
from kvrelay_cli.plan.fleet import Fleet, QuietDecodeRole
from kvrelay_gateway.cluster.balancer import Balancer
from kvrelay_gateway.routing.group import Seat, WorkerGroup
from kvrelay_gateway.routing.pacer import Pacer
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.plans import SMALL
from tests.support.routing import SimulatedFleet, start_of

SLOW = SMALL.model_copy(
    update={"step_seconds": SMALL.step_seconds.model_validate({"stream_step": 1})}
)


@pytest.mark.parametrize(("count", "gateways"), [(250, 32), (100, 7), (64, 16)])
def test_every_worker_is_home_to_about_two_gateways(count, gateways):
    workers = list(SimulatedFleet(0, count).router.workers.values())
    homes = Counter(
        worker
        for rank in range(gateways)
        for worker in WorkerGroup(
            pb.ROLE_DECODE, workers[:: (-1) ** rank], Seat(rank, gateways)
        ).home
    )
    assert len(homes) == count
    assert set(homes.values()) <= {2, 3}


def test_gateways_that_keep_in_step_do_not_all_try_the_same_other_workers():
    workers = list(SimulatedFleet(0, 250).router.workers.values())
    groups = [WorkerGroup(pb.ROLE_DECODE, workers, Seat(rank, 32)) for rank in range(32)]
    for turn in range(5):
        tried = [w for g in groups for w in g.sample(lambda _: True, turn) if w not in g.home]
        assert set(Counter(tried).values()) == {1}


def streams_after(gateways, senders):
    """For each of 48 decode workers, how many streams each gateway has there."""
    fleet = Fleet(coarser=4, gateways=gateways)
    workers = [fleet.add(QuietDecodeRole, SLOW) for _ in range(48)]
    fleet.clock.run_until(2)
    everyone, fleet.gateways = fleet.gateways, fleet.gateways[:senders]
    fleet.send(workload.Shape(2 + number / 20, 20, 999) for number in range(48 * 12))
    fleet.clock.run_until(32)
    return [[g.router.workers[w.info.id].open_attempts for g in everyone] for w in workers]


def test_a_workers_streams_come_from_few_gateways_and_load_stays_even():
    streams = streams_after(12, 12)
    assert sum(sum(sorted(each)[-2:]) for each in streams) > 0.85 * 48 * 12
    assert max(map(sum, streams)) <= 1.25 * 12


def test_a_gateway_that_has_all_the_load_uses_all_the_workers():
    streams = list(map(sum, streams_after(12, 1)))
    assert min(streams) >= 6
    assert max(streams) <= 1.5 * 12


def test_the_seats_of_a_gateway_that_drains_go_to_the_others():
    fleet = Fleet(gateways=3)
    fleet.add(QuietDecodeRole, SMALL)
    fleet.clock.run_until(2)
    assert {each.router._seat for each in fleet.gateways} == {Seat(rank, 3) for rank in range(3)}
    fleet.gateways[0].dispatcher.pacer.give_up_seat()
    fleet.clock.run_until(4)
    assert {each.router._seat for each in fleet.gateways[1:]} == {Seat(0, 2), Seat(1, 2)}


@pytest.mark.parametrize(
    ("workers", "streams", "idle_periods", "hold_ms"),
    [
        (8, 1, 1, 0),
        (32, 0, 1, 0),
        (128, 0, 4, 0),
        (500, 0, 16, 0),
        (500, 1, 16, 125),
        (500, 8, 16, 0),
        (2000, 1, 16, 250),
    ],
)
def test_only_a_large_fleet_is_paced(workers, streams, idle_periods, hold_ms):
    fleet = SimulatedFleet(0, workers)
    for worker in fleet.router.workers.values():
        worker.info.protocol.version = 2
        for _ in range(streams):
            worker.start(start_of([1]), print)
    Pacer(fleet.router).tick()
    pace = fleet.commands[-1].pace
    assert (pace.idle_periods, pace.hold_ms) == (idle_periods, hold_ms)
    assert fleet["decode0"].keepalive_periods() == (1 if streams else idle_periods)


async def test_held_tokens_leave_when_there_are_enough_or_with_another_event_or_in_time():
    outbox = Outbox()
    hold = TokenHold(link := Link(outbox.put, pace=pb.Pace(hold_ms=20)), outbox)

    async def message_after(*tokens, then=None):
        """Returns it, and whether it was ready at once."""
        hold.on_sending()
        for token in tokens:
            link.send_token(token)
        if then:
            link.send(then)
        at_once = outbox._woken.is_set()
        return await outbox.take(), at_once

    assert await message_after(1, 2) == ([1, 2], False)
    assert await message_after(*range(8)) == ([*range(8)], True)
    assert await message_after(1, then="end") == ([1, "end"], True)
    link.pace.hold_ms = 0
    assert await message_after(1) == ([1], True)


def test_a_slow_keepalive_beats_and_gives_up_after_as_many_more_periods():
    beats, period = [], 0
    keepalive = Keepalive(lambda: beats.append(period), lambda: 4)
    while not keepalive.gone_silent.is_set() and period < 99:
        period += 1
        keepalive.tick()
    assert (beats, period) == (list(range(beats[0], 33, 4)), 32)
    assert beats[0] <= 4


def test_streams_that_open_together_beat_in_different_periods():
    beats = Counter()
    keepalives = [Keepalive(lambda: beats.update([period]), lambda: 16) for _ in range(1600)]
    for period in range(16):  # noqa: B007 (a beat reads it)
        for each in keepalives:
            each.tick()
    assert beats.total() == 1600
    assert max(beats.values()) < 200


def test_a_gateway_learns_what_its_own_request_cached_before_the_next_keepalive():
    fleet = Fleet()
    for _ in range(500):
        fleet.add(QuietDecodeRole, SMALL)
    fleet.send([workload.Shape(9, 200, 1)])
    fleet.clock.run_until(10)
    [gateway] = fleet.gateways
    assert not gateway.dispatcher.requests
    assert gateway.router.placement.index_entries


def test_roles_are_balanced_although_idle_workers_report_seldom_and_at_different_times():
    workers, moves = list(SimulatedFleet(20, 0).router.workers.values()), []
    balancer = Balancer(workers, lambda worker, role: moves.append(role))
    for period in range(200):
        for number, worker in enumerate(workers):
            worker.pace.idle_periods = 16
            if not (period + number) % 16:
                worker.take_status(pb.WorkerStatus(pressure={"elapsed_seconds": period + 1}))
        balancer.tick()
    assert set(moves) == {pb.ROLE_DECODE}


def test_after_a_busy_worker_is_lost_every_other_must_soon_be_heard_from():
    fleet = Fleet()
    workers = [fleet.add(QuietDecodeRole, SLOW) for _ in range(128)]
    fleet.send([workload.Shape(1, 20, 999)])
    [gateway] = fleet.gateways

    def periods_at(time):
        fleet.clock.run_until(time)
        return max(each.keepalive_periods() for each in gateway.router.workers.values())

    assert periods_at(2) == 4
    [busy] = (each for each in workers if each.role.attempts)
    gateway.detach(fleet.workers.pop(busy.info.id))
    assert [periods_at(time) for time in (2.5, 7, 12)] == [1, 1, 4]
