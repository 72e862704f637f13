"""Installs the chart with an encode pool, on a node that runs its pods."""

import psutil
import pytest

from tests.helm import chart
from tests.helm.control_plane import inside
from tests.helm.release import running, values
from tests.support import pictures, vision

ROLES = ("encode", "prefill", "decode")


@pytest.mark.thorough
def test_a_picture_crosses_the_pods_by_connections_that_the_policy_admits(plane, tmp_path):
    vision.save(vision.FAMILIES["qwen3-vl"], model := tmp_path / "model")
    (folder := tmp_path / "node").mkdir()
    with running(plane, "pictures", folder, {"main": model}) as release:
        given = values() | {"pools": {"encode": {"role": "encode"}}}
        release.helm("install", "kvrelay", chart.CHART, values=given)
        release.connect(api_key=release.generated_key())
        client = release.client
        release.wait(lambda: [each["state"] for each in client.workers()] == 3 * ["ready"])
        pictures.ask(client, pictures.noise(50, 37), "What?")
        assert [client.total("media_encoded", role) for role in ROLES] == [1, 0, 0]
        assert "Succeeded" in release.helm("test", "kvrelay")

        policies = plane.items("/apis/networking.k8s.io/v1/namespaces/pictures/networkpolicies")
        labels, calls = {pod.address: pod.labels for pod in release.node.live()}, set()
        for pod in release.pods(*ROLES):
            with open(f"/proc/{pod.process().pid}/ns/net") as network, inside(network):
                sockets = pod.process().net_connections("tcp")
            listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
            for each in sockets:
                source = each.raddr and labels.get(each.raddr.ip.removeprefix("::ffff:"))
                if source and each.laddr.port in listening:
                    assert chart.admits(policies, source, pod.labels, each.laddr.port), each
                    calls.add((source["kvrelay/pool"], pod.labels["kvrelay/pool"], each.laddr.port))
        assert {("gateway", "encode", 8100), ("prefill", "encode", 8100)} <= calls
