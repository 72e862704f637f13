import signal
import subprocess
import time

from kvrelay_gateway.settings import GatewaySettings
from tests.support.cluster import KVRELAY, free_ports, transcript, wait_until
from tests.support.streams import OPTIONS, PROMPT, calm, cold, disturbed


def test_a_draining_worker_finishes_what_it_has_and_exits(fleet):
    client = fleet.start()
    expected = calm(client)

    def drain():
        fleet["decode0"].signal(signal.SIGTERM)
        fleet.wait_for("decode0", "draining")
        assert not client.is_ready()

    assert disturbed(client, drain) == expected
    assert fleet["decode0"].exit_code() == 0
    assert client.prompt_tokens() == 2 * len(PROMPT)


def test_what_outlasts_the_drain_time_is_handed_over(fleet):
    client = fleet.start(decode=2, decode_flags="--drain-seconds 0")
    expected, drained = calm(client), []

    def drain():
        drained.append(fleet.busy("decode"))
        drained[0].signal(signal.SIGTERM)
        wait_until(lambda: client.prompt_tokens() > 2 * len(PROMPT))

    assert disturbed(client, drain) == expected
    assert drained[0].exit_code() == 0
    assert client.prompt_tokens() == 3 * len(PROMPT)
    assert "lost" not in fleet["gateway"].output()


def test_a_draining_prefill_worker_waits_for_its_kv_to_be_read(fleet):
    client = fleet.start()
    expected = calm(client)
    fleet["decode0"].switch("late").touch()

    def drain():
        fleet["prefill0"].signal(signal.SIGTERM)
        fleet.wait_for("prefill0", "draining")
        fleet["decode0"].switch("arrive").touch()

    assert disturbed(client, drain, after=2) == expected
    assert fleet["prefill0"].exit_code() == 0
    assert client.prompt_tokens("decode") == 0


def test_a_draining_gateway_finishes_its_streams_and_takes_no_more(fleet):
    client = fleet.start()
    expected = calm(client)

    def drain():
        fleet["gateway"].signal(signal.SIGTERM)
        # It turns unready first, and still takes requests until it says this.
        wait_until(lambda: "gateway: draining" in fleet["gateway"].output())
        assert not client.is_ready()
        assert client.request("/v1/completions", {"prompt": "a"})[0] == 503

    assert disturbed(client, drain) == expected
    assert fleet["gateway"].exit_code() == 0


def test_a_gateway_tells_the_streams_that_outlast_its_drain_time(fleet):
    client = fleet.start(gateway_flags="--drain-seconds 0")
    events = client.stream(PROMPT, max_tokens=4000, ignore_eos=True)
    next(events)
    fleet["gateway"].signal(signal.SIGTERM)
    assert list(events)[-1]["error"]["message"] == "the gateway shut down"
    assert fleet["gateway"].exit_code() == 0


def test_cordon_and_uncordon(fleet):
    client = fleet.start(decode=2)

    def command(*arguments):
        return subprocess.run(
            [*KVRELAY, *arguments, "--url", client.url], capture_output=True, text=True
        )

    assert command("cordon", "decode0").returncode == 0
    assert fleet.status("decode0")["state"] == "draining"
    expected = transcript(client.stream(PROMPT, **OPTIONS))
    assert cold(client) == expected
    assert fleet.status("decode0")["tokens_generated"] == 0

    assert command("uncordon", fleet.addresses["decode0"]).returncode == 0
    assert cold(client) == expected
    assert fleet.status("decode0")["tokens_generated"] > 0
    assert "there are: prefill0, decode0, decode1" in command("cordon", "decode7").stderr


def test_a_stream_with_nowhere_to_go_stays_until_another_worker_can_take_it(fleet):
    fleet.add_worker("decode0", "--drain-seconds 0")
    [port] = free_ports(1)
    workers = f"--workers {fleet.addresses['decode0']},127.0.0.1:{port}"
    client = fleet.client = fleet.add_gateway(flags=f"{workers} --resume-wait-seconds 0")
    expected = calm(client)

    def drain():
        fleet["decode0"].signal(signal.SIGTERM)
        fleet.wait_for("decode0", "draining")
        time.sleep(2)  # Longer than a worker that gave the stream up would keep it.
        assert fleet.status("decode0")["running"] == 1
        fleet.add_worker("decode1", port=port)
        wait_until(lambda: fleet.status("decode1").get("running"))

    assert disturbed(client, drain) == expected
    assert fleet["decode0"].exit_code() == 0


def test_a_workers_drain_has_a_bound(fleet):
    flags = "--drain-seconds 0 --max-drain-seconds 0"
    client = fleet.start(prefill=0, decode_flags=flags, gateway_flags="--resume-wait-seconds 0")
    events = client.stream(PROMPT, max_tokens=4000, ignore_eos=True)
    next(events)
    fleet["decode0"].signal(signal.SIGTERM)
    assert list(events)[-1]["error"]["message"] == "no decode worker is ready"
    assert fleet["decode0"].exit_code() == 0


def test_a_gateways_drain_outlasts_the_longest_answer_at_a_token_a_second():
    assert GatewaySettings().drain_seconds > GatewaySettings().default_max_tokens == 65_536
