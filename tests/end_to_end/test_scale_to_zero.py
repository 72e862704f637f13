"""With --min-workers 0, requests wait for a pool that has no worker, and ask for one."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from kvrelay_cli.http_client import call
from tests.support.cluster import free_ports, wait_until

ASKED = {"prompt": [5] * 20, "max_tokens": 4, "ignore_eos": True, "temperature": 0}


def needed(client, role):
    """By pool."""
    with call(f"{client.url}/metrics") as response:
        pattern = rf'^kvrelay_workers_needed{{role="{role}",worker_pool="(.*)"}} (\d+)'
        return {pool: int(n) for pool, n in re.findall(pattern, response.read().decode(), re.M)}


def empty_gateway(fleet, flags=""):
    [port] = free_ports(1)
    fleet.addresses["decode0"] = f"127.0.0.1:{port}"
    return fleet.add_gateway(flags=f"--min-workers 0 {flags}"), port


def test_a_request_asks_for_a_worker_and_is_answered_by_it_also_the_second_time(fleet):
    client, port = empty_gateway(fleet)
    assert needed(client, "decode") == {"": 0}
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.choice, **ASKED)
        wait_until(lambda: needed(client, "decode") == {"": 1})
        assert (needed(client, "prefill"), needed(client, "encode")) == ({"": 1}, {"": 0})
        fleet.add_worker("decode0", "--pool big", port=port)
        assert len(first.result()["token_ids"]) == 4
        assert list(needed(client, "decode")) == ["big"]

        fleet["decode0"].signal(signal.SIGTERM)
        assert fleet["decode0"].exit_code() == 0
        wait_until(lambda: needed(client, "decode") == {"": 1})
        assert client.is_ready()
        second = threads.submit(client.choice, **ASKED)
        fleet["decode0"].start()
        assert second.result() == first.result()


def test_the_wait_is_bounded(fleet):
    client, _ = empty_gateway(fleet, "--worker-wait-seconds 0.5")
    status, body = client.request("/v1/completions", ASKED)
    assert status == 503
    assert "worker" in body["error"]["message"]
    assert client.is_ready()


def test_a_gateway_that_cannot_connect_to_running_workers_is_not_ready(fleet):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        fleet.addresses["decode0"] = f"127.0.0.1:{mute.getsockname()[1]}"
        client = fleet.add_gateway(flags="--min-workers 0", wait=False)
        fleet.addresses["decode0"] = f"127.0.0.1:{free_ports(1)[0]}"
        wait_until(lambda: "serving" in fleet["gateway"].output())
        fleet.add_gateway("later", "--min-workers 0")
        assert client.request("/ready")[0] == 503
    wait_until(client.is_ready)
