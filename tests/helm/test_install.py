"""What a real API server makes of the chart. No node takes these pods."""

import pytest

from tests.helm.chart import CHART, VALUES_FILES, FailedError
from tests.helm.control_plane import GROUPS
from tests.support.cluster import wait_until


@pytest.fixture(scope="module", autouse=True)
def _what_a_cluster_would_have(plane):
    plane.create("/apis/scheduling.k8s.io/v1/priorityclasses", "serving", value=1)
    plane.create("/apis/node.k8s.io/v1/runtimeclasses", "sandbox", handler="sandbox")


def refusals(plane, namespace):
    """Waits until each Deployment's newest pods are admitted or refused, and says why they were."""
    apps = f"/apis/apps/v1/namespaces/{namespace}"

    def settled():
        deployments = plane.items(f"{apps}/deployments")
        return all(
            each["status"].get("observedGeneration") == each["metadata"]["generation"]
            and (each["status"].get("updatedReplicas") or not each["spec"]["replicas"] or why(each))
            for each in deployments
        ) and [deployments]

    def why(deployment):
        conditions = deployment["status"].get("conditions", [])
        return [each["message"] for each in conditions if each["type"] == "ReplicaFailure"]

    [deployments] = wait_until(settled)
    groups = plane.items(f"{GROUPS}/namespaces/{namespace}/leaderworkersets")
    assert len(deployments + groups) >= 3
    return [message for each in deployments for message in why(each)]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", VALUES_FILES)
def test_install_upgrade_and_uninstall(plane, name):
    plane.add_namespace(name, "privileged" if name == "rdma" else "restricted")
    release = ("llm", CHART, "-f", VALUES_FILES[name])
    assert "helm -n" in plane.helm(name, "install", *release)
    assert not refusals(plane, name)

    plane.helm(name, "upgrade", *release, values={"model": {"revision": "next"}})
    assert not refusals(plane, name)
    deployments = plane.items(f"/apis/apps/v1/namespaces/{name}/deployments")
    assert all(each["metadata"]["generation"] > 1 for each in deployments)

    plane.helm(name, "uninstall", "llm")
    kept = {each["metadata"]["name"] for each in plane.items(f"/api/v1/namespaces/{name}/secrets")}
    generated = {"llm-kvrelay-api-keys", "llm-kvrelay-cluster-tls"}
    assert kept == (set() if name == "everything" else generated)
    for kind in ("pods", "services", "configmaps"):
        path = f"/api/v1/namespaces/{name}/{kind}"
        wait_until(lambda path=path: not plane.items(path))


def test_the_restricted_level_is_in_force(plane):
    plane.add_namespace("strict")
    plane.helm("strict", "install", "llm", CHART, "-f", VALUES_FILES["rdma"])
    messages = refusals(plane, "strict")
    assert len(messages) == 2
    assert all("PodSecurity" in message and "IPC_LOCK" in message for message in messages)
    plane.helm("strict", "uninstall", "llm")


def test_the_host_network_and_the_longest_names(plane):
    plane.add_namespace("host", "privileged")
    pools = {"p" * 20: {"role": "prefill"}, "d" * 20: {"role": "decode"}}
    release = "r." + "r" * 51
    values = {"workers": {"hostNetwork": True, "trustedNetwork": True}, "pools": pools}
    values["secrets"] = {"clusterTls": {"step": 1}}  # Each pool has a copy, with a name of its own.
    plane.helm("host", "install", release, CHART, values=values)
    assert not refusals(plane, "host")
    specs = [pod["spec"] for pod in plane.items("/api/v1/namespaces/host/pods")]
    assert [spec["dnsPolicy"] for spec in specs if spec.get("hostNetwork")] == 4 * [
        "ClusterFirstWithHostNet"
    ]
    plane.helm("host", "uninstall", release)


def test_a_misspelling_deep_in_a_pod_field_is_refused(plane):
    values = {"gateway": {"securityContext": {"readOnlyRootFileSystem": True}}}
    with pytest.raises(FailedError, match="readOnlyRootFileSystem"):
        plane.helm("default", "install", "llm", CHART, values=values)
