"""What the chart renders and refuses."""

import json
import re

import pytest
import yaml

from tests.helm import chart
from tests.helm.chart import CHART, FailedError, container, env, pod, render, run


@pytest.fixture(scope="module")
def defaults():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(file=chart.EVERYTHING)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", chart.VALUES_FILES)
def test_lint(name):
    run("helm", "lint", "--strict", CHART, "-f", chart.VALUES_FILES[name])


def test_the_defaults(defaults):
    replicas = {name: each["spec"]["replicas"] for name, each in defaults["Deployment"].items()}
    assert replicas == {"kvrelay-gateway": 2, "kvrelay-prefill": 1, "kvrelay-decode": 1}
    assert defaults["PodDisruptionBudget"].keys() == replicas.keys()
    for role in ("prefill", "decode"):
        assert container(defaults, role)["command"] == ["kvrelay", role]
        assert container(defaults, role)["resources"]["limits"].keys() == {"cpu", "memory"}
        assert env(defaults, role)["KVRELAY_NO_REFERENCE_KERNELS"] == "true"
        rollout = defaults["Deployment"][f"kvrelay-{role}"]["spec"]
        assert rollout["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
        assert rollout["minReadySeconds"] > 0


def test_a_gateway_has_a_gibibyte_beyond_what_preparing_requests_may_take(defaults):
    page = (CHART.parents[1] / "docs/api.md").read_text()
    preparing = float(re.search(r"([\d.]+) GiB at most", page)[1])
    limit = container(defaults, "gateway")["resources"]["limits"]["memory"]
    assert float(limit.removesuffix("Gi")) >= preparing + 1


def test_every_variable_is_a_flag_of_its_service(everything):
    """A service ignores one that is misspelt."""
    from kvrelay_cli.services import SERVICES

    for pool in ("gateway", "prompts", "answers"):
        command = SERVICES[container(everything, pool)["command"][1]]
        given = {name for name in env(everything, pool) if name.startswith("KVRELAY_")}
        assert given <= {parameter.envvar for parameter in command.params}


def test_only_readiness_depends_on_other_pods(defaults):
    for pool in ("gateway", "prefill", "decode"):
        probes = [
            container(defaults, pool)[f"{k}Probe"] for k in ("startup", "liveness", "readiness")
        ]
        assert [probe["httpGet"]["path"] for probe in probes] == ["/health", "/health", "/ready"]


def test_the_grace_period_follows_the_drain(defaults, everything):
    for rendered, pool, pre_stop, drain, max_drain in [
        (defaults, "gateway", 10, 86400, 0),
        (defaults, "decode", 0, 30, 86400),
        (everything, "gateway", 20, 600, 0),
        (everything, "answers", 0, 100, 900),
    ]:
        names = [f"KVRELAY_{name}_SECONDS" for name in ("PRE_STOP", "DRAIN", "MAX_DRAIN")]
        waits = [int(env(rendered, pool).get(name, 0)) for name in names]
        assert waits == [pre_stop, drain, max_drain]
        grace = pod(rendered, pool)["spec"]["terminationGracePeriodSeconds"]
        assert grace == pre_stop + max(drain, max_drain) + 15


def test_a_pool_that_asks_for_a_gpu_uses_it_and_the_cuda_image():
    def limits(name, amount=1):
        return {"resources": {"limits": {name: amount}}}

    gpu, on_gpu, on_cpu = limits("nvidia.com/gpu"), ("cuda", "0.2.0-cuda"), (None, "0.2.0")
    cases = {
        "whole": (gpu, on_gpu),
        "requested": ({"resources": {"requests": {"nvidia.com/gpu": "1"}}}, on_gpu),
        "mig": (limits("nvidia.com/mig-1g.10gb"), on_gpu),
        "shared": (limits("nvidia.com/gpu.shared"), on_gpu),
        "volcano": (limits("volcano.sh/vgpu-number"), on_gpu),
        "own-image": (gpu | {"image": {"tag": "7"}}, ("cuda", "7")),
        "claimed": ({"args": ["--device", "cuda"]}, on_gpu),
        "none": (limits("nvidia.com/gpu", 0), on_cpu),
        "not-cuda": (limits("amd.com/gpu"), on_cpu),
        "a-network-card": (limits("nvidia.com/hostdev") | {"trustedNetwork": True}, on_cpu),
        "flag": (gpu | {"args": ["--device=cpu"]}, on_cpu),
        "variable": (gpu | {"env": [{"name": "KVRELAY_DEVICE", "value": "cpu"}]}, ("cpu", "0.2.0")),
    }
    pools = {name: pool | {"role": "decode"} for name, (pool, _) in cases.items()}
    rendered = render({"pools": pools})
    for name, (_, expected) in (cases | {"gateway": (None, on_cpu)}).items():
        tag = container(rendered, name)["image"].removeprefix("kvrelay:")
        assert (env(rendered, name).get("KVRELAY_DEVICE"), tag) == expected, name


def test_layers_of_values(everything):
    answers = container(everything, "answers")
    assert answers["image"] == "team/kvrelay:8"
    assert answers["args"] == ["--kv-tokens", "2000000", "--block-size=32"]
    assert answers["resources"] == {"requests": {"cpu": 8}}
    assert [each["value"] for each in answers["env"] if each["name"] == "LAYER"] == ["pool"]
    assert env(everything, "answers")["HOME"] == "/cache"
    spec = pod(everything, "answers")["spec"]
    assert [each["key"] for each in spec["tolerations"]] == ["common", "pool"]
    assert {"name": "model-cache", "emptyDir": {"sizeLimit": "20Gi"}} in spec["volumes"]
    assert spec["securityContext"].items() >= {"runAsUser": 1000680000, "fsGroup": 10001}.items()

    # Nothing leaks from one pool to another, and 0 and false count as values.
    assert container(everything, "prompts")["image"] == "team/kvrelay:7"
    assert "tier" not in pod(everything, "prompts")["metadata"]["labels"]
    assert everything["Deployment"]["kvrelay-spare"]["spec"]["replicas"] == 0
    assert not pod(everything, "spare")["spec"]["automountServiceAccountToken"]
    assert "kvrelay-spare" not in everything["PodDisruptionBudget"]


def test_a_pool_has_its_own_number_of_ranks():
    gpus = render(file=chart.VALUES_FILES["h100-prefill-l4-decode"])
    ranks = [env(gpus, pool).get("KVRELAY_TENSOR_PARALLEL") for pool in ("h100", "l4", "gateway")]
    assert ranks == ["1", "2", None]


def test_pod_fields_reach_the_pod(everything):
    values = yaml.safe_load(chart.EVERYTHING.read_text())
    given = values["common"] | values["pools"]["answers"]
    template, main = pod(everything, "answers"), container(everything, "answers")
    found = template["metadata"] | template["spec"] | main
    the_charts_own = {
        "role",
        "ports",
        "drainSeconds",
        "maxDrainSeconds",
        "modelCache",
        "autoscaling",
    }
    for key in given.keys() - the_charts_own - {"image", "podSecurityContext"}:
        if isinstance(given[key], dict):
            assert given[key].items() <= found[key].items(), key
        elif isinstance(given[key], list):
            assert all(each in found[key] for each in given[key]), key
        else:
            assert given[key] == found[key], key


def test_workers_get_neither_the_api_keys_nor_the_gateways_certificate(everything):
    for pool, has_them in {"gateway": True, "prompts": False, "answers": False}.items():
        text = json.dumps(pod(everything, pool))
        assert ('"keys"' in text, '"front"' in text) == (has_them, has_them)
        assert '"hub"' in text


def test_who_may_reach_a_worker():
    rendered = render({"serviceMonitor": {"enabled": True}})
    policies = rendered["NetworkPolicy"].values()
    labels = {pool: pod(rendered, pool)["metadata"]["labels"] for pool in ("gateway", "decode")}
    worker = pod(rendered, "prefill")["metadata"]["labels"]
    reach = {
        name: [
            port for port in (8100, 8101, 8110, 8141) if chart.admits(policies, by, worker, port)
        ]
        for name, by in (labels | {"outsider": {}}).items()
    }
    assert reach == {
        "decode": [8100, 8101, 8110, 8141],
        "gateway": [8100, 8101],
        "outsider": [8101],
    }


def test_routes_expose_the_api_alone_and_leave_streams_be(everything):
    ingress = everything["Ingress"]["kvrelay-gateway-http"]
    prefixes = [each["path"] for each in ingress["spec"]["rules"][0]["http"]["paths"]]
    for rule in everything["HTTPRoute"]["kvrelay"]["spec"]["rules"]:
        assert rule["timeouts"] == {"request": "0s"}
        prefixes += [each["path"]["value"] for each in rule["matches"]]
    assert prefixes.count("/v1") == 2
    private = "/metrics", "/status", "/update_weights_from_disk"
    assert not any(path.startswith(tuple(prefixes)) for path in private)
    for name, protocol in {"http": "HTTPS", "grpc": "GRPCS"}.items():
        annotations = everything["Ingress"][f"kvrelay-gateway-{name}"]["metadata"]["annotations"]
        assert annotations["nginx.ingress.kubernetes.io/proxy-buffering"] == "off"
        assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == protocol


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"pool": {}}, "'pool'"),
        ({"pools": {"a": {"role": "decode", "replica": 2}}}, "replica"),
        ({"pools": {"a": {"role": "decode", "resources": {"limit": {}}}}}, "limit"),
        ({"pools": {"a": {"role": "decoder"}}}, "role"),
        ({"pools": {"a": {"replicas": 1}}}, "role"),
        ({"pools": {"Big_One": {"role": "decode"}}}, "Big_One"),
        ({"pools": {"gateway": {"role": "decode"}}}, "gateway"),
        ({"pools": {"a": {"role": "prefill"}}}, "none whose role is decode"),
        ({"common": {"replicas": 3}}, "replicas"),
        ({"workers": {"preStopSeconds": 3}}, "preStopSeconds"),
        ({"gateway": {"ports": {"http": 70000}}}, "ports.http"),
        ({"workers": {"args": ["--drain-seconds=600"]}}, "set the value drainSeconds"),
        ({"workers": {"args": ["--trusted-network"]}}, "set the value trustedNetwork"),
        ({"workers": {"env": [{"name": "UCX_TCP_PORT_RANGE"}]}}, "set the value ports.ucx"),
        ({"workers": {"args": ["--tensor-parallel", 2]}}, "set the value tensorParallel"),
        ({"gateway": {"tensorParallel": 2}}, "tensorParallel"),
        (
            {"workers": {"tensorParallel": 2, "resources": {"limits": {"nvidia.com/gpu": "1"}}}},
            "tensorParallel 2, but its nvidia.com/gpu limit is 1",
        ),
        ({"gateway": {"args": ["--tenants-file", "/a"]}}, "set the value secrets.tenants"),
        ({"weights": {"volume": {"claimName": "a"}}}, "claimName"),
        ({"weights": {"adapters": {"a": "b"}}}, "no weights.volume"),
        ({"weights": {"adapters": {"a=b": "/c"}}}, "a=b"),
        ({"weights": {"adapters": {"a": "/b,c"}}}, "/b,c"),
        (
            {"weights": {"adapters": {"a": "/b"}}, "gateway": {"args": ["--lora-modules=c=/d"]}},
            "would hide weights.adapters",
        ),
        ({"httpRoute": {"enabled": True}}, "name a Gateway"),
        ({"alerts": {"enabled": True, "disabled": ["KvrelayUnavailible"]}}, "KvrelayUnavailible"),
    ],
)
def test_mistakes_are_named(values, complaint):
    with pytest.raises(FailedError, match=complaint):
        render(values)


def test_the_schema_knows_every_key_of_every_section():
    def open_sections(schema, path):
        if "properties" in schema and "allOf" not in schema:
            if schema.get("additionalProperties") is not False:
                yield path
            for key, each in schema["properties"].items():
                yield from open_sections(each or {}, f"{path}.{key}")

    schema = json.loads((CHART / "values.schema.json").read_text())
    for name, each in {"values": schema, **schema["definitions"]}.items():
        assert set(open_sections(each, name)) <= {"values.pools"}
