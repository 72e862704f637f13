"""What the chart renders for a pool of encode workers."""

import json

import pytest

from kvrelay_cli.services import SERVICES
from kvrelay_gateway.inputs.request import MAX_MEDIA_REQUEST_BYTES
from tests.helm import chart
from tests.helm.chart import FailedError, container, env, pod, render, run

ENCODE = {"role": "encode"}
# The chart sets these from values, and refuses them in any pool's args.
LAYOUT_FLAGS = ["--nnodes", "--node-rank", "--dist-address"]
LAYOUT_FLAGS += [f"--{way}-parallel" for way in ("tensor", "pipeline", "expert")]


@pytest.fixture(scope="module")
def example():
    switched_on = {name: {"enabled": True} for name in ("dashboard", "ingress")}
    return render(switched_on, file=chart.VALUES_FILES["images"])


def test_it_is_added_beside_the_default_pools(example):
    pools = {f"kvrelay-{name}" for name in ("encode", "prefill", "decode")}
    assert example["NetworkPolicy"].keys() == pools
    for kind in ("Deployment", "Service", "PodDisruptionBudget"):
        assert example[kind].keys() == pools | {"kvrelay-gateway"}
    assert "kvrelay-encode.llm.svc:8100" in env(example, "gateway")["KVRELAY_WORKERS"].split(",")
    assert env(example, "encode")["KVRELAY_CLUSTER_CERT"]
    assert pod(example, "encode")["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L4"}

    named = render({"pools": {"a": ENCODE, "b": {"role": "decode"}}})
    assert named["Deployment"].keys() == {"kvrelay-a", "kvrelay-b", "kvrelay-gateway"}


def test_each_service_of_the_example_takes_its_arguments(example):
    for pool in ("gateway", "encode", "prefill", "decode"):
        main = container(example, pool)
        assert main["command"] == ["kvrelay", pool]
        SERVICES[pool].settings_from(main["args"])


def test_it_inherits_only_the_flags_that_it_has():
    own, decodes = ({each.opts[0] for each in SERVICES[n].params} for n in ("encode", "decode"))
    lacking = sorted(decodes - own - set(LAYOUT_FLAGS))
    given = [word for flag in lacking for word in (flag, 1, f"{flag}=1")]
    given += ["--no-prefix-cache", "--threads", 3, "--transport=grpc"]
    one_gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    layout = dict.fromkeys(("nodes", "tensorParallel", "pipelineParallel", "expertParallel"), 2)
    pools = {"encode": ENCODE | one_gpu, "decode": {"role": "decode", "nodes": 1}}
    rendered = render({"workers": {"args": given} | layout, "pools": pools})
    assert container(rendered, "encode")["args"] == ["--threads", "3", "--transport=grpc"]
    assert container(rendered, "decode")["args"] == list(map(str, given))
    variables = {name for name in env(rendered, "encode") if name.startswith("KVRELAY_")}
    assert variables <= {each.envvar for each in SERVICES["encode"].params}


@pytest.mark.parametrize(
    ("own", "complaint"),
    [
        ({"args": ["--kv-tokens", 5]}, "kvrelay encode has no flag --kv-tokens"),
        ({"tensorParallel": 2}, "its tensorParallel must be 1"),
        ({"nodes": 2}, "its nodes must be 1, not 2"),
        *(({"args": [flag, 2]}, f"kvrelay encode has no flag {flag}") for flag in LAYOUT_FLAGS),
    ],
)
def test_a_setting_of_its_own_that_it_lacks_is_refused(own, complaint):
    with pytest.raises(FailedError, match=complaint):
        render({"pools": {"encode": ENCODE | own}})


def test_who_may_reach_it_and_whom_it_may_reach(example):
    def ports(source, target):
        labels = [pod(example, pool)["metadata"]["labels"] for pool in (source, target)]
        policies = example["NetworkPolicy"].values()
        return [port for port in (8100, 8110) if chart.admits(policies, *labels, port)]

    assert ports("gateway", "encode") == [8100]
    for reader in ("prefill", "decode"):
        assert (ports(reader, "encode"), ports("encode", reader)) == ([8100, 8110], [8110])


def test_the_ingress_passes_the_largest_body(example):
    annotations = example["Ingress"]["kvrelay-gateway-http"]["metadata"]["annotations"]
    size = annotations["nginx.ingress.kubernetes.io/proxy-body-size"]
    assert size == f"{MAX_MEDIA_REQUEST_BYTES >> 20}m"


def test_the_dashboard_keeps_embeddings_apart_from_kv(example, tmp_path):
    series, checks = [], []
    for role in ("encode", "decode"):
        labels = f"namespace='llm',job='kvrelay',pod='{role}'"
        series += [
            {"series": f"kvrelay_worker_info{{{labels},role='{role}'}}", "values": "1"},
            {"series": f"kvrelay_kv_usage_ratio{{{labels}}}", "values": "0.5"},
            {"series": f"kvrelay_queued_tokens{{{labels}}}", "values": "0.5"},
        ]
    for name in ("kvrelay_kv_usage_ratio", "kvrelay_queued_tokens"):
        queries = [each for each in chart.dashboard_queries(example) if name in each]
        checks += [
            {"expr": query, "exp_samples": [{"labels": f"{{pod='{role}'}}", "value": 0.5}]}
            for query, role in zip(queries, ("decode", "encode"), strict=True)
        ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "cases").write_text(json.dumps({"tests": [case]}))
    run("promtool", "test", "rules", tmp_path / "cases")
