"""What the chart renders for a pool whose workers span hosts."""

import re

import pytest

from tests.helm import chart
from tests.helm.chart import FailedError, container, env, pod, render

WIDE = {"role": "decode", "nodes": 2, "tensorParallel": 2}
LWS = "leaderworkerset.sigs.k8s.io/"


@pytest.fixture(scope="module")
def example():
    return render(file=chart.VALUES_FILES["deepseek-v3"])


def labels(rendered, pool, node=0):
    """With those that the controller adds to a node of the fourth worker."""
    added = {f"{LWS}group-index": "3", f"{LWS}worker-index": str(node)}
    return pod(rendered, pool)["metadata"]["labels"] | added


def expanded(rendered, pool, node):
    """A node's variables. Each may refer only to earlier ones, and the controller's come first."""
    known = {"LWS_LEADER_ADDRESS": "leader", "LWS_WORKER_INDEX": str(node)}
    fields = {f"metadata.labels['{k}']": v for k, v in labels(rendered, pool, node).items()}
    fields["metadata.name"] = f"pod-{node}"
    for each in container(rendered, pool)["env"]:
        text = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        known[each["name"]] = re.sub(r"\$\((\w+)\)", lambda name: known[name[1]], text)
    return {k.removeprefix("KVRELAY_"): v for k, v in known.items() if k.startswith("KVRELAY_")}


def test_a_pool_of_several_nodes_is_a_leader_worker_set(example):
    assert example["Deployment"].keys() == {"kvrelay-gateway", "kvrelay-h200"}
    [group] = example["LeaderWorkerSet"].values()
    spec = group["spec"]
    assert spec["startupPolicy"] == "LeaderCreated"
    assert spec["leaderWorkerTemplate"]["size"] == 2
    assert spec["leaderWorkerTemplate"]["restartPolicy"] == "RecreateGroupOnPodRestart"
    rollout = spec["rolloutStrategy"]["rollingUpdateConfiguration"]
    assert rollout == {"maxSurge": 1, "maxUnavailable": 0}
    probe = container(example, "h100")["readinessProbe"]
    assert (probe["successThreshold"] - 1) * probe["periodSeconds"] == 60  # minReadySeconds
    assert pod(example, "h100")["spec"]["terminationGracePeriodSeconds"] == 86415

    assert "replicas" not in spec
    target = example["HorizontalPodAutoscaler"]["kvrelay-h100"]["spec"]["scaleTargetRef"]
    assert target == {k: group[k] for k in ("apiVersion", "kind")} | {"name": "kvrelay-h100-group"}
    [down] = (rule for rule in chart.alerts(example) if rule["alert"] == "KvrelayWorkerDown")
    assert down["for"] == "120m"


def test_its_nodes_differ_only_in_their_rank(example):
    first, second = (expanded(example, "h100", node) for node in (0, 1))
    assert (first.pop("NODE_RANK"), second.pop("NODE_RANK")) == ("0", "1")
    assert first == second
    layout = {"TENSOR_PARALLEL": "8", "EXPERT_PARALLEL": "8", "PIPELINE_PARALLEL": "2"}
    meeting = {"NNODES": "2", "DIST_ADDRESS": "leader:8102", "WORKER_ID": "kvrelay-h100-group-3"}
    assert first.items() >= (layout | meeting).items()
    alone = expanded(example, "h200", 0)
    assert (alone["TENSOR_PARALLEL"], alone.get("NNODES")) == ("8", None)


def test_gateways_find_only_leaders_and_the_budget_covers_every_pod(example):
    service = {"matchLabels": example["Service"]["kvrelay-h100"]["spec"]["selector"]}
    budget = example["PodDisruptionBudget"]["kvrelay-h100"]["spec"]["selector"]
    pods = [labels(example, "h100", node) for node in (0, 1)]
    assert [chart.selects(service, each) for each in pods] == [True, False]
    assert [chart.selects(budget, each) for each in pods] == [True, True]


def test_only_its_own_pods_reach_every_port(example):
    def ports(source, target):
        pods = labels(example, source, 1), labels(example, target)
        policies = example["NetworkPolicy"].values()
        return [port for port in (8100, 8102, 8365, 40000) if chart.admits(policies, *pods, port)]

    assert ports("h100", "h100") == [8100, 8102, 8365, 40000]
    assert ports("gateway", "h100") == [8100]
    assert ports("h200", "h100") == ports("h100", "h200") == ports("h200", "h200") == [8100, 8365]
    for pool in ("h100", "h200"):
        assert env(example, pool)["UCX_TCP_PORT_RANGE"] == "8110-8365"


def test_it_needs_a_trusted_network_even_with_kv_over_mutual_tls():
    pool = WIDE | {"args": ["--transport", "grpc"]}
    with pytest.raises(FailedError, match=r"(?s)hostNetwork, and with nodes 2.*trustedNetwork"):
        render({"pools": {"a": pool | {"hostNetwork": True}}})
    pools = {"a": pool, "b": pool | {"hostNetwork": True, "trustedNetwork": True}}
    rendered = render({"pools": pools})
    assert all(env(rendered, name)["KVRELAY_TRUSTED_NETWORK"] == "true" for name in pools)


@pytest.mark.parametrize("release", ["kvrelay", "r" * 53])
def test_its_name_is_no_services_and_fits_the_controllers_labels(release):
    pools = {"a": WIDE, "a-group": {"role": "decode"}, "p" * 19: WIDE}
    values = {"pools": pools, "secrets": {"clusterTls": {"step": 1}}}
    rendered = render(values, release=release)
    names = rendered["LeaderWorkerSet"].keys()
    assert len(names) == 4
    assert not names & rendered["Service"].keys()
    assert all(len(f"{name}-999-0123456789") <= 63 for name in names)


def test_a_fraction_of_a_core_is_a_string_as_its_schema_demands():
    resources = {"resources": {"limits": {"cpu": 1.5, "memory": 2**35}}}
    rendered = render({"pools": {"a": WIDE | resources | {"initContainers": [resources]}}})
    for each in (container(rendered, "a"), *pod(rendered, "a")["spec"]["initContainers"]):
        assert each["resources"]["limits"] == {"cpu": "1.5", "memory": 2**35}


@pytest.mark.parametrize(
    ("pool", "complaint"),
    [
        ({"nodes": 0}, "nodes"),
        ({"nodes": 3}, "nodes 3, but nodes must divide a worker's ranks: .* is 2"),
        ({"expertParallel": 3}, "tensorParallel 2 and expertParallel 3, but one must divide"),
        (
            {"expertParallel": 8, "resources": {"limits": {"nvidia.com/gpu": 2}}},
            "expertParallel 8, nodes 2, but its nvidia.com/gpu limit is 2: each pod needs 4",
        ),
        ({"args": ["--nnodes", 2]}, "set the value nodes"),
        ({"args": ["--pipeline-parallel=2"]}, "set the value pipelineParallel"),
        ({"args": ["--dist-port", 9000]}, "set the value ports.dist"),
        ({"ports": {"dist": 8101}}, "8101 as both ports.dist and ports.metrics"),
        ({"ports": {"dist": 8141}}, "up to 8141, which includes its ports.dist 8141"),
        ({"ports": {"ucx": 65500}, "pipelineParallel": 2}, "ports.ucx 65500.*past 65535"),
        ({"strategy": {"type": "Recreate"}}, "strategy.type cannot be Recreate"),
        ({"disruptionBudget": {"minAvailable": 2}}, "minAvailable 2 would count pods"),
        ({"disruptionBudget": {"maxUnavailable": "50%"}}, "maxUnavailable 50% would count pods"),
    ],
)
def test_mistakes_are_named(pool, complaint):
    with pytest.raises(FailedError, match=complaint):
        render({"pools": {"a": WIDE | pool}})
