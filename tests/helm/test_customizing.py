"""The values that any chart has: labels, an account, commands, hooks, hosts and more objects."""

import pytest

from tests.helm import chart
from tests.helm.chart import FailedError, container, pod, render

POOLS = ("gateway", "prefill", "decode")


def places(tree, key, path=()):
    """The path to each map that has the key."""
    if isinstance(tree, dict):
        if key in tree:
            yield path
        for name, each in tree.items():
            yield from places(each, key, (*path, name))
    elif isinstance(tree, list):
        for each in tree:
            yield from places(each, key, path)


@pytest.mark.parametrize("name", ["everything", "deepseek-v3"])
def test_common_labels_are_on_every_object_and_pod_and_nowhere_else(name):
    rendered = render({"commonLabels": {"owner": "us"}}, file=chart.VALUES_FILES[name])
    pods = {
        "Deployment": [("spec", "template")],
        "LeaderWorkerSet": [("spec", "leaderWorkerTemplate", "workerTemplate")],
    }
    for kind, objects in rendered.items():
        expected = {(*path, "metadata", "labels") for path in [(), *pods.get(kind, [])]}
        for each in objects.values():
            assert set(places(each, "owner")) == expected, kind


def test_a_pools_own_label_wins():
    rendered = render({"commonLabels": {"tier": "all"}, "gateway": {"labels": {"tier": "edge"}}})
    tiers = [pod(rendered, pool)["metadata"]["labels"]["tier"] for pool in POOLS]
    assert tiers == ["edge", "all", "all"]


@pytest.mark.parametrize(
    ("account", "used", "made"),
    [
        ({}, None, []),
        ({"name": "theirs"}, "theirs", []),
        ({"create": True, "annotations": {"a": "b"}}, "kvrelay", ["kvrelay"]),
        ({"create": True, "name": "ours", "annotations": {"a": "b"}}, "ours", ["ours"]),
    ],
)
def test_the_service_account(account, used, made):
    pools = {"a": {"role": "decode"}, "b": {"role": "decode", "serviceAccountName": "own"}}
    rendered = render({"serviceAccount": account, "pools": pools})
    pods = [rendered["Pod"]["kvrelay-test"], *(pod(rendered, name) for name in ("gateway", *pools))]
    assert [each["spec"].get("serviceAccountName") for each in pods] == [used, used, used, "own"]
    accounts = rendered.get("ServiceAccount", {})
    annotations = {name: each["metadata"]["annotations"] for name, each in accounts.items()}
    assert annotations == {name: {"a": "b"} for name in made}


def test_the_most_specific_command_comes_before_the_role():
    wrapper = ["sh", "-c", 'a && exec kvrelay "$@"', "sh"]
    rendered = render({"common": {"command": wrapper}, "gateway": {"command": ["nice", "kvrelay"]}})
    assert [container(rendered, pool)["command"] for pool in POOLS] == [
        ["nice", "kvrelay", "gateway"],
        [*wrapper, "prefill"],
        [*wrapper, "decode"],
    ]


def test_a_pre_stop_hook_takes_no_time_from_the_drain():
    run = {"exec": {"command": ["true"]}}
    cases = {
        "inherits": ({}, 30),
        "slow": ({"preStopHookSeconds": 200}, 200),
        "sleeps": ({"lifecycle": {"preStop": {"sleep": {"seconds": 70}}}}, 70),
        "starts": ({"lifecycle": {"postStart": run}}, 0),
    }
    pools = {name: own | {"role": "decode"} for name, (own, _) in cases.items()}
    rendered = render({"workers": {"lifecycle": {"preStop": run}}, "pools": pools})
    for name, (own, seconds) in cases.items():
        assert container(rendered, name)["lifecycle"] == own.get("lifecycle", {"preStop": run})
        assert pod(rendered, name)["spec"]["terminationGracePeriodSeconds"] == 86415 + seconds


def test_extra_objects_are_templates():
    text = """
        {{- range list "a" "b" }}
        ---
        kind: Role
        metadata: {name: {{ . }}, labels: {team: {{ $.Release.Namespace }}}}
        {{- end }}
    """.replace("        ", "")
    limit = {"kind": "Limit", "metadata": {"name": "{{ .Release.Name }}"}, "bytes": 2**33}
    extra = [text, limit, "{{ if false }}kind: Never{{ end }}"]
    rendered = render({"extraObjects": extra, "commonLabels": {"team": "all"}})
    labels = {name: each["metadata"]["labels"] for name, each in rendered["Role"].items()}
    assert labels == {"a": {"team": "llm"}, "b": {"team": "llm"}}
    assert rendered["Limit"]["kvrelay"]["bytes"] == 2**33
    assert "Never" not in rendered


def test_an_ingress_of_several_hosts():
    def routes(**ingress):
        rendered = render({"ingress": ingress | {"enabled": True}})
        spec = rendered["Ingress"]["kvrelay-gateway-http"]["spec"]
        paths = {
            rule["host"]: [(each["path"], each["pathType"]) for each in rule["http"]["paths"]]
            for rule in spec["rules"]
        }
        return paths, spec.get("tls")

    api = [(path, "Prefix") for path in ("/v1", "/tokenize", "/detokenize")]
    own = [{"path": "/v1/models", "pathType": "Exact"}, {"path": "/v1/chat"}]
    hosts = [{"host": "*.a.test"}, {"host": "b.test", "paths": own}]
    listed = {"*.a.test": api, "b.test": [("/v1/models", "Exact"), ("/v1/chat", "Prefix")]}
    tls = [{"secretName": "b", "hosts": ["b.test"]}]
    assert routes() == ({"": api}, None)
    assert routes(hosts=hosts, tls=tls) == (listed, tls)
    assert routes(host="c.test", hosts=hosts, tlsSecretName="all") == (
        {"c.test": api} | listed,
        [{"secretName": "all", "hosts": ["c.test", "*.a.test", "b.test"]}],
    )


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"commonLabels": {"kvrelay/pool": "gateway"}}, "commonLabels/kvrelay"),
        ({"serviceAccount": {"annotations": {"a": "b"}}}, "set serviceAccount.create"),
        ({"gateway": {"command": ["kvrelay", "gateway"]}}, "the chart adds the role"),
        ({"workers": {"lifecycle": {"prestop": {}}}}, "prestop"),
        ({"extraObjects": ["", {"kind": "Role"}]}, r"extraObjects\[1\].*needs a kind and metadata"),
        ({"extraObjects": ["a: ["]}, r"extraObjects\[0\] is not an object: .*line 1"),
        ({"ingress": {"hosts": [{"paths": [{"path": "v1"}]}]}}, "v1"),
    ],
)
def test_mistakes_are_named(values, complaint):
    with pytest.raises(FailedError, match=complaint):
        render(values)
