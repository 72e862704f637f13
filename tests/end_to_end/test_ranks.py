"""A worker of several ranks: the bits of one, and a prompt end when any of them is lost."""

import signal

import psutil
import pytest

from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import free_ports, wait_until
from tests.support.fleet import Fleet
from tests.support.streams import calm, cold

BRIEF = {"max_tokens": 12, "min_tokens": 12}


def ranks_of(service):
    leader = psutil.Process(service.process.pid)
    return [leader, *leader.children()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("weights", [pytest.param("bf16", marks=pytest.mark.thorough), "int8"])
def test_ranks_that_divide_nothing_evenly_give_the_same_bits(fleet, weights):
    fleet.add_worker("decode0", f"--weights-dtype {weights}")
    fleet.add_worker("decode1", f"--weights-dtype {weights} --tensor-parallel 3")
    client = fleet.add_gateway()
    assert cold(client, **BRIEF) == cold(client, **BRIEF)
    assert all(worker["tokens_generated"] for worker in client.workers())


def test_followers_read_the_config_as_their_leader_does(tmp_path):
    """Kimi K2 is a DeepSeek V3 under another model_type."""
    folder = models.save(CASES["deepseek-v3"].model().bfloat16(), tmp_path)
    models.edit_json(folder / "config.json", model_type="kimi_k2")
    with Fleet(folder) as fleet:
        client = fleet.start(prefill=0, decode_flags="--tensor-parallel 2")
        assert client.complete([1, 2, 3], **BRIEF)["usage"]["completion_tokens"] == 12


def test_ranks_meet_on_loopback_and_a_death_ends_the_worker_with_its_cause(fleet):
    [port] = free_ports(1)
    client = fleet.start(prefill=0, decode_flags=f"--tensor-parallel 2 --dist-port {port}")
    calm(client, **BRIEF)
    leader, follower = ranks = ranks_of(fleet["decode0"])
    listening = {c.laddr for r in ranks for c in r.net_connections() if c.status == "LISTEN"}
    assert ("127.0.0.1", port) in listening
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

    follower.kill()
    assert fleet["decode0"].exit_code() == 1
    cause = f"rank 1 (pid {follower.pid}) is lost, so this worker ends: it was ended by SIGKILL"
    assert cause in fleet["decode0"].output()

    fleet.restart("decode0")
    leader, follower = ranks_of(fleet["decode0"])
    leader.kill()
    wait_until(lambda: has_ended(follower))


def test_a_frozen_rank_is_a_stalled_worker(fleet):
    fleet.add_worker("decode0", "--tensor-parallel 2 --stall-seconds 4")
    fleet.add_worker("decode1")
    client = fleet.add_gateway()
    follower = ranks_of(fleet["decode0"])[1]
    follower.send_signal(signal.SIGSTOP)
    try:
        assert cold(client, **BRIEF) == cold(client, **BRIEF)
        assert client.workers()[0]["state"] != "ready"
    finally:
        follower.send_signal(signal.SIGCONT)
