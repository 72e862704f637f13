"""What a worker refuses of a gateway's commands."""

import math
from types import SimpleNamespace

import pytest

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Leases
from kvrelay.cache.specs import Capacity
from kvrelay.worker.attempt import Link
from kvrelay.worker.context import WorkerContext
from kvrelay_decode.role import DecodeRole
from kvrelay_prefill.role import PrefillRole
from kvrelay_proto.v1 import worker_pb2 as pb
from tests.support.symbolic import context_for


def new_context(start_pull=None):
    sizes = {"max_context": 32, "max_sequences": 4, "block_size": 4, "kv_blocks_total": 8}
    info, scheduling = pb.WorkerInfo(vocabulary=100, **sizes), context_for(Capacity(8, 4, 32, 4, 8))
    no_tiers = SimpleNamespace(holds=lambda key: False)
    return WorkerContext(info, scheduling, Leases(4), Landmarks(), start_pull, no_tiers, list, 9)


def obey(*commands, **sampling):
    """Starts an answer and sends the commands. Returns why it ended, and whom it pulled from."""
    events, pulls = [], []

    def start_pull(pull, _):
        pulls.append(pull.peer.boot_id)
        return list

    role, link = DecodeRole(new_context(start_pull)), Link(events.append)
    start = {
        "part": pb.PART_ANSWER,
        "prompt": [1],
        "choices": [{}],
        "sampling": {"max_tokens": 3} | sampling,
    }
    for command in ({"start": start}, *commands):
        role.obey(link, pb.Command(attempt=1, **command))
    return events[-1].ended.detail, pulls


def test_kv_is_pulled_only_from_a_peer_on_the_latest_list():
    lease = {"lease": {"id": "l", "address": "a:1"}}
    paired, unpaired = (
        {"pair": {"peers": [{"address": a, "boot_id": "b"}]}} for a in ("a:1", "a:2")
    )
    assert obey(paired, lease) == ("", ["b"])
    for commands in ([], [unpaired], [paired, unpaired]):
        assert obey(*commands, lease) == ("the lease is not from a paired worker", [])


@pytest.mark.parametrize(
    ("sampling", "detail"),
    [
        ({"temperature": math.nan}, "not finite"),
        ({"logit_bias": {1: math.inf}}, "not finite"),
        ({"given": [{"ids": [100]}]}, "a token id is 100"),
        ({"given": [{"ids": [1] * 4}]}, "a given choice's length is 4"),
        ({"given": [{}]}, "a choice's length is 0"),
        ({"top_prompt_logprobs": 101}, "top_logprobs is 101"),
        ({"grammar": "start: /a/", "min_tokens": 2}, "min_tokens"),
        ({"max_tokens": 0}, "no token to answer with"),
    ],
)
def test_a_start_that_would_fail_a_step_is_refused(sampling, detail):
    assert detail in obey(**sampling)[0]


@pytest.mark.parametrize("token", [{"token_id": 100}, {"choice": 1}, {"token_id": 7}])
def test_a_first_token_that_nothing_can_follow_is_refused(token):
    assert "no choice can go on" in obey({"first_token": token}, stop_tokens=[7])[0]


def test_nothing_stamped_with_an_old_generation_is_accepted():
    events, asked = [], []
    old, link = PrefillRole(new_context()), Link(events.append)
    old.attach(link)
    old.give_way_to(role := DecodeRole(old.context))
    role.on_switch_asked = lambda: asked.append(True)
    start = {"part": pb.PART_WHOLE, "prompt": [1], "choices": [{}], "sampling": {"max_tokens": 3}}
    for generation in (0, 1):
        role.obey(
            link, pb.Command(attempt=generation + 1, start=start | {"generation": generation})
        )
        role.obey(link, pb.Command(switch_role={"generation": generation}))
        assert len(role.attempts) == len(asked) == generation
    assert [e.ended.reason for e in events if e.attempt] == [pb.Ended.REASON_HANDED_OVER]
