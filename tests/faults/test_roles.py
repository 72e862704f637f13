"""Workers that change roles, under load."""

import random
import re
import secrets
import signal
import subprocess
import threading

import pytest
from click.testing import CliRunner

from kvrelay_cli.http_client import call
from kvrelay_cli.main import main
from tests.support.cluster import KVRELAY, wait_until
from tests.support.streams import PROMPT, calm, cold, disturbed, in_background

LONG_PROMPT = PROMPT * 12
BRIEF = {"max_tokens": 30, "min_tokens": 30}


def role(fleet, *arguments):
    result = CliRunner().invoke(main, ["role", "--url", fleet.client.url, *arguments])
    return result.exit_code, result.output


def switch(fleet, name, to):
    code, output = role(fleet, name, to, "--force")
    assert code == 0, output
    wait_until(lambda: fleet.status(name)["role"] == to.lower())
    fleet.wait_for(name, "ready")


def test_a_worker_hands_over_its_stream_and_serves_the_other_role_in_the_same_process(fleet, tiny):
    client = fleet.start(decode=2)
    assert disturbed(client, lambda: switch(fleet, fleet.busy("decode").name, "Prefill")) == calm(
        tiny
    )
    [moved] = [worker for worker in client.workers("prefill") if worker["generation"] == 1]
    assert moved["pid"] == fleet[moved["id"]].process.pid
    assert moved["last_switch_seconds"] < 10
    switch(fleet, "prefill0", "decode")
    assert cold(client) == calm(tiny)
    assert fleet.status(moved["id"])["prompt_tokens_computed"] == len(PROMPT)
    assert "in generation 1" in role(fleet, "prefill0", "decode")[1]
    assert "lost" not in fleet["gateway"].output()
    client.wait_until_idle()


def test_what_would_stop_the_service_or_makes_no_sense_is_refused(fleet):
    fleet.start()
    assert "no decode worker but decode0 is ready" in role(fleet, "decode0", "prefill")[1]
    assert "no prefill worker but" in role(fleet, fleet.addresses["prefill0"], "decode")[1]
    respelt = fleet.addresses["decode0"].replace("127.0.0.1", "localhost")
    assert "no worker is called" in role(fleet, respelt, "prefill")[1]
    assert "not prefill or decode" in role(fleet, "decode0", "both")[1]
    assert "there are: prefill0, decode0" in role(fleet, "decode9", "prefill")[1]
    assert role(fleet, "decode0", "prefill", "--force")[0] == 0
    wait_until(lambda: not fleet.client.is_ready())


def test_two_orders_at_once_leave_a_role_a_worker(fleet):
    client = fleet.start(decode=2)
    command = [*KVRELAY, "role", "--url", client.url]
    orders = [subprocess.Popen([*command, f"decode{n}", "prefill"]) for n in (0, 1)]
    assert 1 in [order.wait() for order in orders]
    wait_until(lambda: "ready" in [worker["state"] for worker in client.workers("decode")])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("cache", ["", "--no-prefix-cache"])
def test_no_prompt_is_prefilled_twice_whichever_side_changes_during_its_chunks(fleet, tiny, cache):
    client = fleet.start(2, 2, prefill_flags=f"--chunk-tokens 8 {cache}", decode_flags=cache)
    expected = calm(tiny, LONG_PROMPT, **BRIEF)
    for side, to in (("decode", "prefill"), ("prefill", "decode")):
        before = client.total("prompt_tokens_computed")
        held = [fleet[w["id"]].switch("frozen") for w in client.workers("prefill")]
        for each in held:
            each.touch()
        stream = in_background(cold, client, LONG_PROMPT, **BRIEF)
        fleet.busy("prefill")
        name = fleet.busy(side).name
        switching = in_background(switch, fleet, name, to)
        fleet.wait_for(name, "switching")
        for each in held:
            each.unlink()
        switching.result()
        assert stream.result() == expected
        # A stream that was handed over has its prompt in a cache, but for the last block.
        assert client.total("prompt_tokens_computed") - before <= len(LONG_PROMPT) + 16


def test_a_switch_waits_for_its_tier_writes_but_only_for_the_drain_time(fleet, tmp_path):
    flags = f"--kv-disk-dir {tmp_path} --drain-seconds 3"
    client = fleet.start(prefill_flags=flags)
    fleet["prefill0"].switch("stuck_disk").touch()
    expected = calm(client, **BRIEF)
    switch(fleet, "prefill0", "decode")
    status = fleet.status("prefill0")
    assert (status["last_switch_seconds"] > 2.5, status["tiers"][0]["blocks_written"]) == (True, 0)
    fleet["prefill0"].switch("stuck_disk").unlink()
    wait_until(lambda: fleet.status("prefill0")["tiers"][0]["blocks_written"] >= len(PROMPT) // 16)
    assert calm(client, **BRIEF) == calm(client, **BRIEF) == expected


@pytest.mark.thorough
def test_a_hundred_switches_under_load_change_no_bits(fleet, tiny):
    client = fleet.start(prefill=2, decode=2, prefill_flags="--chunk-tokens 24")
    other = fleet.add_gateway("gateway2")
    prompts, stop = [PROMPT[skip:] for skip in range(4)], threading.Event()
    expected = [calm(tiny, prompt, **BRIEF) for prompt in prompts]

    def load(index):
        served = 0
        while not stop.is_set():
            salt = secrets.token_hex() if served % 2 else "warm"
            through = (client, other)[index % 2]
            assert calm(through, prompts[index], cache_salt=salt, **BRIEF) == expected[index]
            served += 1
        return served

    loads, rng = [in_background(load, index) for index in range(4)], random.Random(0)
    try:
        for _ in range(100):
            decodes = client.workers("decode")
            worker = rng.choice(
                [w for w in client.workers() if [w["id"]] != [d["id"] for d in decodes]]
            )
            switch(fleet, worker["id"], "decode" if worker["role"] == "prefill" else "prefill")
    finally:
        stop.set()
    assert min(each.result() for each in loads) > 1
    assert client.total("generation") == 100
    with call(client.url + "/metrics") as response:
        resumes = dict(re.findall(r'resumes_total{reason="(\w+)"} (\S+)', response.read().decode()))
    assert float(resumes["drained"]) > 10
    assert {reason for reason, count in resumes.items() if float(count)} <= {
        "drained",
        "no_prefill",
    }
    client.wait_until_idle()


@pytest.mark.thorough
def test_balancing_gateways_move_a_worker_to_a_flood_of_prompts_and_mend_an_empty_role(fleet):
    fleet.start_with("hasty", "gateway", "gateway2")
    flags = {"prefill_flags": "--chunk-tokens 32", "gateway_flags": "--balance-roles"}
    client = fleet.start(decode=2, **flags)
    fleet.add_gateway("gateway2", "--balance-roles")

    def flood():
        while not client.total("generation"):
            cold(client, LONG_PROMPT, max_tokens=1, min_tokens=1)

    for each in [in_background(flood) for _ in range(6)]:
        each.result(timeout=200)
    wait_until(lambda: all(worker["state"] == "ready" for worker in client.workers()))
    [left] = client.workers("decode")
    fleet[left["id"]].signal(signal.SIGKILL)
    wait_until(lambda: client.total("generation") > 1 and client.is_ready())
    assert sorted(w["role"] for w in client.workers() if w["state"] == "ready") == [
        "decode",
        "prefill",
    ]
