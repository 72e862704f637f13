"""Upgrades against a real API server: what the chart keeps, and what it refuses. No pod runs."""

import contextlib
import json
import re
from urllib.error import HTTPError

import pytest

from tests.helm.chart import CHART, FIRST_CHART, FailedError
from tests.helm.control_plane import GROUPS
from tests.support.cluster import wait_until

NO_WAITS = {"gateway": {"minReadySeconds": 0, "replicas": 1}, "workers": {"minReadySeconds": 0}}

pytestmark = pytest.mark.thorough


class Namespace:
    def __init__(self, plane, name):
        plane.add_namespace(name)
        self.plane, self.name, self.api = plane, name, f"/api/v1/namespaces/{name}"

    def helm(self, command, *arguments, **options):
        return self.plane.helm(self.name, command, "kvrelay", *arguments, **options)

    def upgrade(self, *settings):
        return self.helm("upgrade", CHART, "--reset-then-reuse-values", *settings)

    def secrets(self):
        found = self.plane.items(f"{self.api}/secrets")
        return {s["metadata"]["name"]: s["data"] for s in found if "helm" not in s["type"]}

    def deployments(self):
        found = self.plane.items(f"/apis/apps/v1/namespaces/{self.name}/deployments")
        return {each["metadata"]["name"].removeprefix("kvrelay-"): each for each in found}

    def state(self):
        specs = {name: each["spec"] for name, each in self.deployments().items()}
        return specs, self.plane.items(f"{self.api}/secrets")  # Helm's history is in Secrets too.

    def finish_rollout(self):
        """Reports every pod as ready, until the Deployments have replaced their old ones."""
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}

        def is_over():
            for pod in self.plane.items(f"{self.api}/pods"):
                with contextlib.suppress(HTTPError):  # It may have gone meanwhile.
                    path = f"{self.api}/pods/{pod['metadata']['name']}/status"
                    self.plane.call("PATCH", path, {"status": {"conditions": [ready]}})
            return all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and each["status"].get(count) == 1
                for each in self.deployments().values()
                for count in ("replicas", "updatedReplicas", "availableReplicas")
            )

        wait_until(is_over)


def test_the_key_and_certificates_outlast_upgrades_rollbacks_and_reinstalls(plane):
    space = Namespace(plane, "kept")
    assert "get secret kvrelay-api-keys" in space.helm("install", CHART)
    first = space.secrets()
    assert first.keys() == {"kvrelay-api-keys", "kvrelay-cluster-tls"}
    space.helm("upgrade", CHART, "--set", "logFormat=text")
    assert space.secrets() == first

    # A rollback must not bring back a key that was replaced.
    plane.call("PATCH", f"{space.api}/secrets/kvrelay-api-keys", {"stringData": {"keys": "new"}})
    edited = space.secrets()
    assert edited != first
    for command in (["upgrade", CHART], ["rollback", 1], ["uninstall"], ["install", CHART]):
        space.helm(*command)
        assert space.secrets() == edited, command
    space.helm("uninstall")


def test_a_named_secret_of_keys_is_not_dropped_for_a_new_one(plane):
    space = Namespace(plane, "named")
    space.helm("install", CHART, "--set", "secrets.apiKeys.name=own")
    with pytest.raises(FailedError, match=r"Name yours in secrets\.apiKeys\.name"):
        space.helm("upgrade", CHART, "--reset-values")
    space.helm("uninstall")


def test_an_open_release_gets_to_the_defaults_only_by_the_steps_that_the_refusal_names(plane):
    space = Namespace(plane, "open")
    space.helm("install", FIRST_CHART, values=NO_WAITS)
    before = space.state()
    for flags in ([], ["--reuse-values"], ["--reset-then-reuse-values"]):
        with pytest.raises(FailedError, match="nothing was changed") as refusal:
            space.helm("upgrade", CHART, *flags)
        steps = re.findall(r"upgrade kvrelay CHART \S+ (--set \S+)", str(refusal.value))
        offer_key, require_key, copy_pools, move_gateways, move_pools, drop_copies = map(
            str.split, steps
        )
    for skipping in (offer_key, copy_pools, offer_key + move_gateways):
        with pytest.raises(FailedError, match="nothing was changed"):
            space.upgrade(*skipping)
    assert space.state() == before

    space.upgrade(*offer_key, *copy_pools)
    secrets = space.secrets()
    with pytest.raises(FailedError, match="deployment/kvrelay-decode-tls is still rolling out"):
        space.upgrade(*move_gateways)
    space.finish_rollout()

    # This keeps the old gateway in the state of one that is draining.
    [old] = plane.items(f"{space.api}/pods?labelSelector=kvrelay/pool=gateway")
    path = f"{space.api}/pods/{old['metadata']['name']}"
    plane.call("PATCH", path, {"metadata": {"finalizers": ["example.test/draining"]}})
    space.upgrade(*require_key, *move_gateways)
    space.finish_rollout()
    with pytest.raises(FailedError, match="is still finishing its streams"):
        space.upgrade(*move_pools)
    plane.call("PATCH", path, {"metadata": {"finalizers": None}})

    space.upgrade(*move_pools)
    space.finish_rollout()
    space.upgrade(*drop_copies)
    arrived = space.state()[0]
    space.helm("upgrade", CHART, "--reset-values", values=NO_WAITS)
    assert (space.state()[0], space.secrets()) == (arrived, secrets)
    assert arrived.keys() == {"gateway", "prefill", "decode"}
    space.helm("uninstall")


@pytest.mark.parametrize(
    ("own", "missing"),
    [(["apiKeys", "clusterTls"], None), (["apiKeys"], "clusterTls"), (["clusterTls"], "apiKeys")],
)
def test_a_release_needs_only_the_steps_for_what_it_lacks(plane, own, missing):
    space = Namespace(plane, f"lacks-{missing}".lower())
    space.helm("install", FIRST_CHART, values={"secrets": {name: {"name": "own"} for name in own}})
    if missing:
        with pytest.raises(FailedError) as refusal:
            space.helm("upgrade", CHART, "--reuse-values")
        assert set(re.findall(r"--set secrets\.(\w+)", str(refusal.value))) == {missing}
    else:
        with pytest.raises(FailedError, match=r"(?s)secrets\.apiKeys\.name.*clusterTls\.name"):
            space.helm("upgrade", CHART, "--reset-values")
        # This flag also keeps the first chart's defaults, and brings none of the new values.
        assert "gateway.drainSeconds is 300" in space.helm("upgrade", CHART, "--reuse-values")
        specs = space.state()[0]
        assert "TRUSTED" not in json.dumps(specs["gateway"])
        assert specs["decode"]["template"]["spec"]["terminationGracePeriodSeconds"] > 86400
        assert not space.secrets()
    space.helm("uninstall")


def test_a_release_with_the_first_charts_defaults_can_move_to_keda_and_back(plane):
    def scalers(group, kind):
        found = plane.items(f"/apis/{group}/namespaces/scaled/{kind}")
        return {each["metadata"]["name"].removeprefix("kvrelay-"): each["spec"] for each in found}

    def decodes_metric():
        found = scalers("autoscaling/v2", "horizontalpodautoscalers")
        return found and found["decode"]["metrics"][0]["type"]

    def upgrade(**values):
        space.helm("upgrade", CHART, "--reuse-values", values=values)

    space = Namespace(plane, "scaled")
    own = {name: {"name": "own"} for name in ("apiKeys", "clusterTls")}
    scaled = {"autoscaling": {"enabled": True}}
    space.helm("install", FIRST_CHART, values={"secrets": own, "workers": scaled})
    upgrade()
    assert decodes_metric() == "Pods"
    keda = {"enabled": True, "prometheusAddress": "http://prometheus.test"}
    upgrade(
        keda=keda, serviceMonitor={"enabled": True}, workers={"autoscaling": {"minReplicas": 0}}
    )
    assert not decodes_metric()
    assert scalers("keda.sh/v1alpha1", "scaledobjects").keys() == {"prefill", "decode"}
    [gateway] = space.state()[0]["gateway"]["template"]["spec"]["containers"]
    assert {"name": "KVRELAY_WORKER_WAIT_SECONDS", "value": "600"} in gateway["env"]
    upgrade(keda={"enabled": False}, workers={"autoscaling": {"minReplicas": 1}})
    assert decodes_metric() == "Object"
    space.helm("uninstall")


def test_tenants_keep_a_key_that_was_made_before_and_are_not_dropped_for_a_new_one(plane):
    tenants = {"secrets": {"tenants": {"name": "teams"}}}
    space = Namespace(plane, "tenants")
    assert "get secret teams" in space.helm("install", CHART, values=tenants)
    assert space.secrets().keys() == {"kvrelay-cluster-tls"}
    space.upgrade()
    with pytest.raises(FailedError, match="only tenants' keys"):
        space.helm("upgrade", CHART, "--reset-values")
    space.helm("uninstall")

    space = Namespace(plane, "tenants-later")
    space.helm("install", CHART)
    space.helm("upgrade", CHART, values=tenants)
    assert "kvrelay-api-keys" in json.dumps(space.state()[0]["gateway"])
    space.helm("uninstall")


def test_a_pool_changes_its_kind_of_workload_only_while_it_is_empty(plane):
    space = Namespace(plane, "kinds")
    space.helm("install", CHART, values={"workers": {"tensorParallel": 2}})
    for kind, nodes in (("Deployment", 2), ("LeaderWorkerSet", 1)):
        with pytest.raises(FailedError, match=f"runs as a {kind}, and nodes {nodes} would stop"):
            space.upgrade("--set", f"workers.nodes={nodes}")
        space.upgrade("--set", "workers.replicas=0")
        space.upgrade("--set", f"workers.nodes={nodes},workers.replicas=1")
    space.helm("uninstall")


def test_a_step_to_tls_waits_for_workers_of_several_nodes(plane):
    space = Namespace(plane, "groups")
    values = {"pools": {"a": {"role": "decode", "nodes": 2, "tensorParallel": 2}}}
    space.helm(
        "install", CHART, values=NO_WAITS | values | {"secrets": {"clusterTls": {"step": 1}}}
    )
    space.finish_rollout()
    for name, ready in (("a", 1), ("a-tls", 0), ("a-tls", 1)):
        with pytest.raises(FailedError, match="leaderworkerset/kvrelay-a-tls-group is still"):
            space.upgrade("--set", "secrets.clusterTls.step=2")
        path = f"{GROUPS}/namespaces/groups/leaderworkersets/kvrelay-{name}-group"
        status = {"replicas": 1, "updatedReplicas": 1, "readyReplicas": ready}
        plane.call("PATCH", path, {"status": status})
    space.upgrade("--set", "secrets.clusterTls.step=2")
    space.helm("uninstall")
