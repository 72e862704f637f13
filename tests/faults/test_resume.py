"""Whatever happens to a worker, the stream is the calm run's and the blocks come back."""

import signal

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.cluster import wait_until
from tests.support.faulty import POISON
from tests.support.streams import PROMPT, calm, cold, disturbed, in_background

SHORT = {"max_tokens": 5, "min_tokens": 5}


def is_healthy(address):
    with grpc.insecure_channel(address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def test_decode_is_killed_and_returns_at_the_same_address(fleet):
    client = fleet.start(decode=2)
    expected = calm(client)
    assert disturbed(client, lambda: fleet.busy("decode").signal(signal.SIGKILL)) == expected
    [dead] = [worker["id"] for worker in client.workers() if worker["state"] == "down"]
    fleet.restart(dead)
    assert [cold(client), cold(client)] == [expected] * 2
    assert fleet.status(dead)["tokens_generated"] > 0
    client.wait_until_idle()


def test_decode_is_stopped_and_continued(fleet):
    client = fleet.start(decode=2)
    expected = calm(client)
    assert disturbed(client, lambda: fleet.busy("decode").signal(signal.SIGSTOP)) == expected
    [frozen] = [worker["id"] for worker in client.workers() if worker["state"] == "down"]
    fleet[frozen].signal(signal.SIGCONT)
    fleet.wait_for(frozen, "ready")
    client.wait_until_idle()
    before = fleet.status(frozen)["tokens_generated"]
    assert [cold(client), cold(client)] == [expected] * 2
    assert fleet.status(frozen)["tokens_generated"] > before


def test_with_no_decode_worker_requests_wait_a_while_and_then_fail(fleet):
    client = fleet.start(gateway_flags="--worker-wait-seconds 1")
    expected = calm(client)

    def kill_and_restart():
        fleet["decode0"].signal(signal.SIGKILL)
        fleet.restart("decode0")

    assert disturbed(client, kill_and_restart) == expected
    fleet["decode0"].signal(signal.SIGKILL)
    wait_until(lambda: not client.is_ready())
    status, body = client.request("/v1/completions", {"prompt": "a", "stream": True})
    assert (status, body["error"]["message"]) == (503, "no decode worker is ready")


def test_prefill_is_killed_in_mid_prompt_and_decode_fills_in_until_it_returns(fleet):
    client = fleet.start(prefill_flags="--chunk-tokens 16")
    prompt = PROMPT * 40
    expected = calm(client, prompt, **SHORT)
    received = client.total("kv_bytes_received")
    (stuck := fleet["prefill0"].switch("stuck_prompt")).touch()
    stream = in_background(cold, client, prompt, **SHORT)
    wait_until(lambda: not stuck.exists() and client.total("kv_bytes_received") > received)
    fleet["prefill0"].signal(signal.SIGKILL)
    assert stream.result() == expected
    assert client.prompt_tokens("decode") == len(prompt)
    assert client.request("/status")[1]["mode"] == "colocated"
    assert "decode workers compute prompts" in fleet["gateway"].output()

    fleet.restart("prefill0")
    assert calm(client, prompt, **SHORT) == expected
    assert client.prompt_tokens("prefill") == len(prompt)
    client.wait_until_idle()


@pytest.mark.thorough
def test_a_survivor_keeps_nothing_for_its_dead_peers(fleet):
    client = fleet.start()
    survivor = psutil.Process(fleet["decode0"].process.pid)
    counts = []
    for _ in range(6):
        calm(client, **SHORT)
        counts.append(survivor.num_fds() + survivor.num_threads())
        fleet["prefill0"].signal(signal.SIGKILL)
        fleet.restart("prefill0")
    calm(client, **SHORT)
    wait_until(lambda: survivor.num_fds() + survivor.num_threads() <= counts[1] + 2)


def test_a_flag_keeps_decode_from_filling_in(fleet):
    client = fleet.start(gateway_flags="--no-local-prefill --worker-wait-seconds 0")
    fleet["prefill0"].signal(signal.SIGKILL)
    wait_until(lambda: not client.is_ready())
    status, body = client.request("/v1/completions", {"prompt": "a"})
    assert status == 503
    assert "--no-local-prefill" in body["error"]["message"]


def test_prefill_frees_its_lease_when_decode_dies_after_the_prompt_is_done(fleet):
    client = fleet.start()
    fleet["decode0"].switch("late").touch()
    fleet["prefill0"].switch("no_lapse").touch()
    events = client.stream(PROMPT, max_tokens=9)
    next(events)
    assert fleet.status("prefill0")["kv_blocks_held"] == 5
    fleet["decode0"].signal(signal.SIGKILL)
    wait_until(lambda: fleet.status("prefill0")["kv_blocks_held"] == 0)


def test_a_read_that_comes_after_its_blocks_were_reused_is_recomputed(fleet):
    client = fleet.start()
    expected = calm(client, **SHORT)
    fleet["decode0"].switch("late").touch()

    def reuse_the_blocks():
        wait_until(lambda: not fleet["decode0"].switch("late").exists())
        fleet["prefill0"].switch("lapse").touch()
        wait_until(lambda: fleet.status("prefill0")["kv_blocks_held"] == 0)
        client.complete([7] * 4090, max_tokens=1)
        fleet["decode0"].switch("arrive").touch()

    assert disturbed(client, reuse_the_blocks, after=2, cache_salt="cold", **SHORT) == expected
    assert "checksum" in fleet["gateway"].output()
    client.wait_until_idle()


def test_a_pair_whose_transfers_keep_failing_is_out_until_a_probe_passes(fleet):
    client = fleet.start()
    expected = calm(client, **SHORT)
    older = client.stream(PROMPT, max_tokens=3000, ignore_eos=True)  # Its tokens prove nothing.
    next(older), next(older)
    fleet["decode0"].switch("damage").touch()
    assert calm(client, **SHORT) == expected
    assert client.request("/status")[1]["broken_pairs"] == [["prefill0", "decode0"]]
    assert client.prompt_tokens("decode") == len(PROMPT)
    fleet["decode0"].switch("damage").unlink()
    wait_until(lambda: client.request("/status")[1]["mode"] == "split")
    assert calm(client, **SHORT) == expected
    assert client.prompt_tokens("decode") == len(PROMPT)
    older.close()
    client.wait_until_idle()


def test_a_request_gets_through_though_every_one_of_many_pairs_is_bad(fleet):
    client = fleet.start(prefill=2, decode=2)
    expected = calm(client, **SHORT)
    for name in ("decode0", "decode1"):
        fleet[name].switch("damage").touch()
    assert calm(client, **SHORT) == expected


def test_a_read_that_never_ends_is_given_up(fleet):
    fleet.start_with("real_timing", "decode0")
    client = fleet.start()
    expected = calm(client, **SHORT)
    fleet["decode0"].switch("late").touch()
    assert calm(client, **SHORT) == expected
    assert "a read did not end" in fleet["gateway"].output()
    client.wait_until_idle()


def test_a_worker_with_bad_logits_is_out_until_a_probe_passes(fleet):
    client = fleet.start(decode=2)
    expected = calm(client)
    assert disturbed(client, lambda: fleet.busy("decode").switch("nan").touch()) == expected
    [unfit] = [worker["id"] for worker in client.workers() if worker["state"] == "down"]
    assert not is_healthy(fleet.addresses[unfit])
    fleet[unfit].switch("nan").unlink()
    fleet.wait_for(unfit, "ready")
    client.wait_until_idle()


def test_a_frozen_engine_is_stalled_and_names_what_is_stuck(fleet):
    client = fleet.start(decode_flags="--stall-seconds 2 --max-num-seqs 1")
    expected, worker = calm(client, n=1), fleet["decode0"]

    client.hold.touch()
    (frozen := fleet["prefill0"].switch("frozen")).touch()  # Until both have come.
    streams = [in_background(cold, client, n=1) for _ in range(2)]
    wait_until(lambda: client.total("waiting", "decode") == 1)
    frozen.unlink()
    fleet.wait_for("decode0", "stalled")
    assert not is_healthy(fleet.addresses["decode0"])
    client.hold.unlink()
    assert [stream.result() for stream in streams] == [expected] * 2
    stuck = [
        line.split("waiting for ")[1] for line in worker.output().splitlines() if "stuck" in line
    ]
    assert stuck == ["a decode step", "admission"]
    assert is_healthy(fleet.addresses["decode0"])
    client.wait_until_idle()


def test_a_step_longer_than_every_timeout_is_no_fault(fleet):
    client = fleet.start(prefill_flags="--stall-seconds 4")
    expected = calm(client, **SHORT)
    fleet["prefill0"].switch("long_step").touch()
    assert calm(client, **SHORT) == expected  # Meanwhile decode's stream idles for 12 periods.
    assert client.prompt_tokens() == 2 * len(PROMPT)
    assert "WARNING" not in fleet["gateway"].output()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("innocents", [0, 4])
def test_a_request_that_kills_workers_is_failed_and_the_others_survive(fleet, innocents):
    client = fleet.start(decode=5)
    expected = calm(client)
    others = [in_background(calm, client) for _ in range(innocents)]
    status, body = client.request("/v1/completions", {"prompt": POISON, "ignore_eos": True})
    assert status == 503
    assert "3 workers went down" in body["error"]["message"]
    assert [worker["state"] for worker in client.workers()].count("down") == 3
    assert [other.result() for other in others] == [expected] * innocents


@pytest.mark.thorough
def test_resumes_are_not_refused_by_a_full_queue(fleet):
    client = fleet.start(decode=2, decode_flags="--max-num-seqs 2 --max-waiting 1")
    expected, streams = calm(client), []
    for name in ("decode0", "decode1"):
        fleet[name].switch("frozen").touch()
    for count in range(1, 5):
        streams.append(in_background(cold, client))
        wait_until(lambda count=count: client.total("running", "decode") == count)
    fleet["decode0"].signal(signal.SIGKILL)
    wait_until(lambda: client.total("waiting", "decode") == 2)
    fleet["decode1"].switch("frozen").unlink()
    assert [stream.result() for stream in streams] == [expected] * 4
