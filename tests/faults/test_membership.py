import signal
import sys
from pathlib import Path

import pytest

from tests.support.cluster import free_ports, wait_until
from tests.support.streams import calm, cold, disturbed, in_background


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_workers_come_and_go_by_dns_and_a_failed_lookup_changes_nothing(fleet):
    [port], records = free_ports(1), Path(fleet.folder, "dns")
    hosts = {f"decode{index}": f"127.0.0.{index + 1}" for index in range(3)}
    for name, host in hosts.items():
        fleet.add_worker(name, host=host, port=port)

    def publish(*names):
        Path(f"{records}.new").write_text(" ".join(hosts[name] for name in names))
        Path(f"{records}.new").replace(records)

    def members():
        return [worker["id"] for worker in client.workers() if worker["state"] == "ready"]

    publish("decode0")
    client = fleet.client = fleet.add_gateway(
        flags=f"--workers workers.test:{port} --min-workers 1"
    )
    expected = calm(client, max_tokens=900)
    publish(*hosts)
    wait_until(lambda: members() == list(hosts))
    for _ in range(2):
        cold(client, max_tokens=2, min_tokens=2)
    assert all(worker["tokens_generated"] for worker in client.workers())

    # The worker that is serving this stream leaves the list, and still finishes it.
    assert disturbed(client, lambda: publish("decode1"), max_tokens=900) == expected
    wait_until(lambda: members() == ["decode1"])
    assert "lost" not in fleet["gateway"].output()

    records.unlink()
    wait_until(lambda: "cannot resolve" in fleet["gateway"].output())
    assert members() == ["decode1"]
    assert client.is_ready()

    # The last worker is replaced by one that is not up yet, and a new request waits for it.
    hosts["decode3"] = "127.0.0.4"
    publish("decode3")
    wait_until(lambda: not client.is_ready())
    waiting = in_background(calm, client, max_tokens=900)
    fleet.add_worker("decode3", host=hosts["decode3"], port=port)
    assert waiting.result() == expected


def test_equals_take_turns_in_the_order_given_whichever_lookup_ends_first(fleet):
    fleet.add_worker("decode0")
    fleet.add_worker("decode1")
    fleet.addresses["decode0"] = fleet.addresses["decode0"].replace("127.0.0.1", "workers.test")
    client = fleet.add_gateway(wait=False)
    wait_until(lambda: "attached to decode1" in fleet["gateway"].output())
    Path(fleet.folder, "dns").write_text("127.0.0.1")
    wait_until(client.is_ready)
    client.complete([1, 2, 3], max_tokens=2)
    assert [each["id"] for each in client.workers() if each["tokens_generated"]] == ["decode0"]


def test_the_workers_of_a_pool_that_is_scaled_to_zero_leave_once_they_have_stopped(fleet):
    records = Path(fleet.folder, "dns")
    records.write_text("127.0.0.1")
    fleet.add_worker("prefill0")
    fleet.add_worker("decode0")
    fleet.addresses["prefill0"] = fleet.addresses["prefill0"].replace("127.0.0.1", "workers.test")
    client = fleet.client = fleet.add_gateway()
    records.write_text("")
    wait_until(lambda: "cannot resolve" in fleet["gateway"].output())
    assert client.request("/status")[1]["mode"] == "split"
    fleet["prefill0"].signal(signal.SIGTERM)
    wait_until(lambda: [worker["id"] for worker in client.workers()] == ["decode0"], timeout=20)
