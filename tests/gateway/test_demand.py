"""kvrelay_workers_needed, from simulated workers under a load."""

import pytest

from kvrelay.runtime.keepalive import PERIOD_SECONDS
from kvrelay_cli.bench import workload
from kvrelay_cli.plan.fleet import Fleet, QuietDecodeRole
from kvrelay_gateway.cluster.demand import Demand
from kvrelay_prefill.role import PrefillRole
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.plans import SMALL

PREFILL, DECODE = (pb.ROLE_PREFILL, "prefill"), (pb.ROLE_DECODE, "decode")


class Watched(Fleet):
    def __init__(self, prefills, decodes, gateways=1, ttft_seconds=2):
        super().__init__(coarser=4, gateways=gateways)
        for role, count in ((PrefillRole, prefills), (QuietDecodeRole, decodes)):
            for _ in range(count):
                self.add(role, SMALL)
        self.demand = Demand(self.gateways[0].router.workers.values(), ttft_seconds)

    def needed_after(self, seconds):
        for _ in range(int(seconds / PERIOD_SECONDS)):
            self.clock.run_until(self.clock.time() + PERIOD_SECONDS)
            self.demand.tick()
        return self.demand.needed()

    def needed_for(self, rate, prompt, answer, seconds=60):
        self.send(workload.poisson(int(rate * seconds), prompt, answer, rate))
        return self.needed_after(seconds)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("prefills", "gateways"), [(4, 1), (12, 1), (4, 3)])
def test_the_need_does_not_depend_on_how_many_there_are(prefills, gateways):
    """Prompts keep 2.6 workers busy."""
    needed = Watched(prefills, 2, gateways).needed_for(5, 500, 10)
    assert (needed[PREFILL], needed[DECODE]) == (4, 1)


def test_a_shorter_target_for_the_first_token_needs_more_workers():
    assert Watched(4, 2, ttft_seconds=0.6).needed_for(5, 500, 10)[PREFILL] > 4


def test_a_pool_that_is_too_small_asks_for_enough_to_work_off_its_queue():
    assert Watched(1, 2).needed_for(5, 500, 10)[PREFILL] >= 4


def test_long_answers_grow_decode_alone():
    """At a gap of 100 ms, 600 tokens a second take 1.6 workers."""
    needed = Watched(2, 4).needed_for(3, 50, 200, 90)
    assert (needed[PREFILL], needed[DECODE]) == (1, 2)


def test_a_token_takes_a_step_for_each_pipeline_stage():
    """Four fixed parts of 20 ms leave a quarter as much of the gap for streams."""
    fleet = Watched(2, 4)
    for worker in fleet.gateways[0].router.workers.values():
        worker.info.pipeline_parallel = 4
    assert fleet.needed_for(3, 50, 200, 90)[DECODE] >= 5


def test_colocated_workers_count_their_prompts():
    needed = Watched(0, 6).needed_for(5, 500, 10)
    assert 4 <= needed[DECODE] <= 6


def test_it_falls_to_one_and_only_after_five_idle_minutes_to_none():
    fleet = Watched(4, 1)
    fleet.needed_for(5, 500, 10, 30)
    assert fleet.needed_after(200)[PREFILL] == 1
    assert fleet.needed_after(150)[PREFILL] == 0


def test_a_role_with_no_worker_is_needed_for_five_minutes_after_a_request_wants_it():
    fleet, empty = Watched(0, 0), (pb.ROLE_DECODE, "")
    assert fleet.needed_after(1)[empty] == 0
    fleet.demand.want(pb.ROLE_DECODE)
    assert fleet.needed_after(290)[empty] == 1
    assert fleet.needed_after(20)[empty] == 0


def test_decode_is_still_needed_for_answers_of_one_token_although_they_give_it_no_work():
    fleet = Watched(1, 1)
    assert fleet.needed_for(0.1, 50, 1, 400)[DECODE] == 0
    fleet.demand.want(pb.ROLE_DECODE)
    assert fleet.needed_after(290)[DECODE] == 1
    assert fleet.needed_after(20)[DECODE] == 0


def test_nothing_is_said_of_a_role_that_has_a_worker_of_the_first_release():
    fleet = Watched(2, 1)
    assert PREFILL in fleet.needed_after(1)
    fleet.gateways[0].router.workers["worker0"].status.ClearField("steps")
    assert pb.ROLE_PREFILL not in {role for role, _ in fleet.demand.needed()}
