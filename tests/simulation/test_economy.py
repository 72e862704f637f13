"""When the balancer moves a worker, and when it does not."""

import itertools

import pytest

from kvrelay_gateway.cluster import balancer
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.simulation.economy import Costs, Economy, Phase, Request, compare

PROMPTS, ANSWERS = Phase(150, 600, 4, 0.9), Phase(150, 10, 400, 0.9)


def roles_taken(economy, *phases):
    economy.run(phases)
    return [role for _, role in economy.switches]


@pytest.mark.thorough
def test_a_load_that_changes_gets_more_goodput_than_from_any_fixed_division():
    fixed, balanced, switches = compare()
    assert balanced > 1.1 * max(fixed.values())
    assert len(switches) < 25


@pytest.mark.parametrize("load", [0, 0.1])
def test_an_idle_or_quiet_cluster_never_changes_roles(load):
    assert not roles_taken(Economy(4, 2), PROMPTS._replace(load=load), ANSWERS._replace(load=load))


@pytest.mark.parametrize(("phase", "role"), [(PROMPTS, pb.ROLE_PREFILL), (ANSWERS, pb.ROLE_DECODE)])
def test_the_last_worker_of_a_role_stays_whatever_the_pressure(phase, role):
    assert roles_taken(Economy(2, 3, workers=4), phase._replace(load=2)) == [role]


def test_several_gateways_move_one_worker_at_a_time_and_never_back():
    economy = Economy(2, 4)
    assert set(roles_taken(economy, PROMPTS._replace(load=0.6))) == {pb.ROLE_PREFILL}
    times = [time for time, _ in economy.switches]
    assert min(b - a for a, b in itertools.pairwise(times)) > balancer.WINDOW_PERIODS / 2


def test_a_switch_that_was_measured_to_cost_more_than_it_gains_is_not_made():
    economy = Economy(2, 1, workers=4)
    economy.machines[0].pressure.switch_seconds = 600
    assert not roles_taken(economy, PROMPTS)
    economy = Economy(2, 1, workers=4)
    economy.machines[0].pressure.switch_seconds = 600
    assert roles_taken(economy, *[PROMPTS] * 4), "but it is forgotten in time"


def test_a_lone_stream_that_misses_its_gap_draws_no_workers():
    economy = Economy(7, 1, Costs(0.5, 0.01, 0.09), workers=8)
    economy.later(1, lambda: economy.send(Request(1, 10, 300, 10), pb.ROLE_PREFILL))
    assert not roles_taken(economy, PROMPTS._replace(load=0))
    assert economy.machines[-1].pressure.steps > 200


@pytest.mark.parametrize(("prefills", "taken"), [(3, [pb.ROLE_DECODE]), (0, [])])
def test_an_idle_cluster_changes_only_if_it_could_not_serve(prefills, taken):
    assert roles_taken(Economy(prefills, 2, workers=3), PROMPTS._replace(load=0)) == taken


def test_unlike_workers_stay_as_they_are():
    economy = Economy(2, 1, workers=4)
    economy.later(
        0.1, lambda: setattr(economy.views[0][economy.machines[0]].info, "numerics_id", "x")
    )
    assert not roles_taken(economy, PROMPTS)
