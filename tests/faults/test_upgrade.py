"""Services of different releases work together, or say which to upgrade."""

import signal
from pathlib import Path

import pytest

from tests.support.cluster import wait_until
from tests.support.streams import calm


def release(fleet, **protocols):
    """Each service's version, and the oldest that it works with."""
    for name, versions in protocols.items():
        Path(fleet.folder, f"{name}.protocol").write_text("{} {}".format(*versions))


def test_neighbouring_releases_serve_together(fleet, tiny):
    release(fleet, decode0=(2, 1))
    client = fleet.start()
    assert calm(client) == calm(tiny)
    assert client.total("kv_bytes_received") > 0
    assert fleet.status("decode0")["protocol"] == {"version": 2, "oldest": 1}


def test_a_worker_in_conflict_is_left_out_until_it_is_upgraded(fleet, tiny):
    release(fleet, gateway=(3, 2), decode0=(3, 2), decode1=(1, 1), decode2=(5, 4))
    for name in ("decode0", "decode1", "decode2"):
        fleet.add_worker(name)
    client = fleet.client = fleet.add_gateway(flags="--min-workers 1")
    reasons = {
        "decode1 speaks protocol 1, but the gateway needs 2 or newer: upgrade decode1",
        "the gateway speaks protocol 3, but decode2 needs 4 or newer: upgrade the gateway",
    }
    wait_until(lambda: reasons < {worker["connection_error"] for worker in client.workers()})
    assert calm(client) == calm(tiny)

    release(fleet, decode1=(2, 1))
    fleet["decode1"].signal(signal.SIGKILL)
    fleet["decode1"].exit_code()
    fleet["decode1"].start()
    fleet.wait_for("decode1", "ready")
    assert not fleet.status("decode1")["connection_error"]
    assert [fleet["gateway"].output().count(reason) for reason in reasons] == [1, 1]


@pytest.mark.thorough
def test_workers_in_conflict_pass_no_kv(fleet, tiny):
    release(fleet, gateway=(2, 1), prefill0=(1, 1), decode0=(3, 2))
    client = fleet.start()
    assert calm(client) == calm(tiny)
    assert client.total("kv_bytes_received") == 0
    probed = client.request("/status/probe", {"prefill": "prefill0", "decode": "decode0"})[1]
    assert "the source speaks protocol 1, but the reader needs 2 or newer" in probed["error"]
