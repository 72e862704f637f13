"""The autoscalers that the chart renders, and what their queries give."""

import re

import pytest
import yaml

from tests.helm import chart
from tests.helm.chart import CHART, FailedError, env, render, run

SCRAPED = {"serviceMonitor": {"enabled": True}}
KEDA = SCRAPED | {"keda": {"enabled": True, "prometheusAddress": "http://prometheus.test/"}}
CPU = {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 50}}
OWN_METRICS = [{"type": "Resource", "resource": CPU}]


def pool(role, **autoscaling):
    return {"role": role, "autoscaling": {"enabled": True} | autoscaling}


MIXED = {
    "gateway": {"autoscaling": {"enabled": True}},
    "pools": {
        "e": pool("encode"),
        "p": pool("prefill"),
        "d": pool("decode"),
        "target": pool("decode", target=0.5),
        "metrics": pool("decode", metrics=OWN_METRICS),
    },
}


def specs(rendered, kind):
    return {name.removeprefix("kvrelay-"): each["spec"] for name, each in rendered[kind].items()}


def hpa_targets(rendered):
    """By pool, the name of its HPA's metric and the average that it keeps."""
    targets = {}
    for name, spec in specs(rendered, "HorizontalPodAutoscaler").items():
        [metric] = spec["metrics"]
        if source := metric.get("pods") or metric.get("object"):
            targets[name] = source["metric"]["name"], source["target"]["averageValue"]
        else:
            assert (name, spec["metrics"]) == ("metrics", OWN_METRICS)
    return targets


def test_an_hpa_follows_the_need_unless_its_pool_says_otherwise():
    rendered = render(MIXED | SCRAPED)
    assert hpa_targets(rendered) == dict.fromkeys("epd", ("kvrelay_pool_workers_needed", "1")) | {
        "target": ("kvrelay_kv_usage_ratio", "0.5"),
        "gateway": ("kvrelay_requests_open", "256"),
    }
    assert not any("replicas" in spec for spec in specs(rendered, "Deployment").values())


def test_without_the_operator_an_hpa_follows_its_pods_load():
    rendered = render(MIXED)
    assert "PrometheusRule" not in rendered
    targets = hpa_targets(rendered)
    assert [targets[name] for name in "epd"] == [
        ("kvrelay_queued_tokens", "4096"),
        ("kvrelay_queued_tokens", "2048"),
        ("kvrelay_kv_usage_ratio", "0.7"),
    ]


def test_the_rule_records_what_the_adapter_is_asked_for(tmp_path):
    rendered = render(file=chart.EVERYTHING)
    rule = rendered["PrometheusRule"]["kvrelay-autoscaling"]
    assert rule["metadata"]["labels"]["release"] == "prometheus"  # The ServiceMonitor's.
    [metric] = specs(rendered, "HorizontalPodAutoscaler")["answers"]["metrics"]
    name, service = (metric["object"][key]["name"] for key in ("metric", "describedObject"))
    assert service in rendered["Service"]

    values = yaml.safe_load((CHART / "files/prometheus-adapter.yaml").read_text())
    [own] = values["rules"]["custom"]
    served = re.search(r'__name__=~"(.*?)"', own["seriesQuery"])[1]
    for each, _ in [*hpa_targets(rendered).values(), *hpa_targets(render(MIXED)).values()]:
        assert re.fullmatch(served, each)
    asked = f"{name}{{namespace='llm',service='{service}'}}"
    query = own["metricsQuery"].replace("<<.Series>>{<<.LabelMatchers>>}", asked)
    check = query.replace("<<.GroupBy>>", "service"), 1, {f"{{service='{service}'}}": 3}
    series = {need("answers"): "3x2", need("pictures", "encode"): "9x2"}
    chart.check_queries(tmp_path, [(series, [check])], rule["spec"]["groups"][0]["rules"])


def test_keda_takes_over_all_but_a_pools_own_metrics():
    access = {"triggerMetadata": {"authModes": "bearer"}, "authenticationRef": {"name": "token"}}
    rendered = render(MIXED | KEDA | {"keda": KEDA["keda"] | access})
    assert specs(rendered, "HorizontalPodAutoscaler").keys() == {"metrics"}
    assert "PrometheusRule" not in rendered
    thresholds = {}
    for name, spec in specs(rendered, "ScaledObject").items():
        [trigger] = spec["triggers"]
        assert trigger["authenticationRef"] == {"name": "token"}
        expected = {"serverAddress": "http://prometheus.test", "ignoreNullValues": "false"}
        assert trigger["metadata"].items() >= (expected | {"authModes": "bearer"}).items()
        thresholds[name] = trigger["metadata"]["threshold"]
    assert thresholds == dict.fromkeys("epd", "1") | {"target": "0.5", "gateway": "256"}


def test_keda_scales_a_leader_worker_set_to_zero_at_the_pools_own_pace():
    behavior = {"scaleDown": {"stabilizationWindowSeconds": 900}}
    wide = pool("decode", minReplicas=0, behavior=behavior) | {"nodes": 2, "tensorParallel": 2}
    rendered = render(KEDA | {"pools": {"a": wide}})
    spec = specs(rendered, "ScaledObject")["a"]
    group = rendered[spec["scaleTargetRef"]["kind"]][spec["scaleTargetRef"]["name"]]
    assert group["apiVersion"] == spec["scaleTargetRef"]["apiVersion"]
    assert "replicas" not in group["spec"]
    assert (spec["minReplicaCount"], spec["cooldownPeriod"]) == (0, 900)
    assert spec["initialCooldownPeriod"] == 2400
    assert spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"] == behavior


def test_the_names_of_kedas_hpas_fit_a_label():
    pools = {"p" * 19 + last: pool("decode") for last in "ab"}
    found = specs(render(KEDA | {"pools": pools}, release="r" * 53), "ScaledObject").values()
    names = {spec["advanced"]["horizontalPodAutoscalerConfig"]["name"] for spec in found}
    assert [len(name) for name in names] == [63, 63]


def need(name, role="decode", gateway="a"):
    return f"kvrelay_workers_needed{{pod='{gateway}',role='{role}',worker_pool='{name}'}}"


# Series by the minute, and what the decode pool `d` needs at some minutes. None is no result.
HISTORIES = {
    "the most that any gateway asks": (
        {need("d"): "3x5", need("d", gateway="b"): "4x5", need("other"): "9x5"},
        {5: 4},
    ),
    "some of its workers have taken the other role": (
        {need("d"): "4x5", need("d", "prefill"): "3x5", need("d", "prefill", "b"): "2x5"},
        {5: 7},
    ),
    "idle, and then at zero": (
        {need("d"): "2x4 0x4 stale", need(""): "_x10 0x60"},
        {4: 2, 5: 0, 11: 0, 60: 0},
    ),
    "only another role is wanted": ({need(""): "0x5", need("", "prefill"): "1x5"}, {5: 0}),
    "another pool serves the role": ({need("other"): "2x5"}, {5: 0}),
    "the first worker loads for longer than its request waits": (
        {need(""): "0x1 1x2 0x60"},
        {1: 0, 2: 1, 40: 1, 50: 0},
    ),
    "it stays at zero after a short run, and starts again": (
        {need(""): "1x1 stale _x7 0x4 1 0x9", need("d"): "_x2 1x2 0x4 stale"},
        {1: 1, 6: 0, 12: 0, 15: 1, 20: 1},
    ),
    "every worker restarts": (
        {need("d"): "5x4 stale", need(""): "_x5 1x60"},
        {6: 5, 40: 5, 50: 1},
    ),
    "its workers name no pool, until one is upgraded": (
        {
            "kvrelay_workers{role='decode',state='ready'}": "5x9",
            need(""): "0x9",
            need("d"): "_x5 4",
        },
        {4: None, 5: 4},
    ),
    "no gateway reports": ({need("d"): "5x4 stale"}, {4: 5, 6: None, 60: None}),
}


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("scaler", [SCRAPED, KEDA], ids=["hpa", "keda"])
@pytest.mark.parametrize("history", HISTORIES)
def test_what_a_pool_needs(scaler, history, tmp_path):
    query = chart.scaling_queries(render(scaler | {"pools": {"d": pool("decode")}}))["kvrelay-d"]
    series, needs = HISTORIES[history]
    checks = [(query, minute, {} if n is None else {"{}": n}) for minute, n in needs.items()]
    chart.check_queries(tmp_path, [(series, checks)])


def test_under_keda_a_pod_that_is_not_scraped_lets_a_pool_grow_but_not_shrink(tmp_path):
    query = chart.scaling_queries(render(MIXED | KEDA))["kvrelay-gateway"]
    series = {
        "kvrelay_requests_open{pool='gateway',pod='a'}": "10 10 600",
        "kvrelay_requests_open{pool='gateway',pod='b'}": "20 stale",
        "up{pool='gateway',pod='a'}": "1 1 1",
        "up{pool='gateway',pod='b'}": "1 0 0",
        "up{pool='d',pod='c'}": "0 0 0",
    }
    checks = [(query, 0, {"{}": 30}), (query, 1, {}), (query, 2, {"{}": 600})]
    chart.check_queries(tmp_path, [(series, checks)])


def test_workers_know_their_pool_and_its_copy_follows_the_same_need():
    rendered = render(MIXED | KEDA | {"secrets": {"clusterTls": {"step": 1}}})
    names = [
        env(rendered, name).get("KVRELAY_POOL") for name in ("e", "p", "d", "d-tls", "gateway")
    ]
    assert names == ["e", "p", "d", "d", None]
    queries = chart.scaling_queries(rendered)
    assert queries["kvrelay-d-tls"] == queries["kvrelay-d"]


SLEEPS = {role: pool(role, minReplicas=0) for role in ("prefill", "decode")}
STAYS = {role: pool(role) for role in ("prefill", "decode")}
SPARE = {"role": "decode", "replicas": 0}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("pools", "args", "waits", "mode"),
    [
        ([STAYS["prefill"], STAYS["decode"]], [], False, "split"),
        ([STAYS["prefill"], SLEEPS["decode"]], [], True, "split"),
        ([SLEEPS["prefill"], STAYS["decode"]], [], False, "colocated"),
        ([SLEEPS["prefill"], STAYS["decode"]], ["--no-local-prefill"], True, "colocated"),
        ([SLEEPS["decode"], STAYS["decode"]], [], False, "colocated"),
        ([SLEEPS["decode"], SPARE], [], True, "colocated"),
        ([SPARE], [], False, "colocated"),
    ],
)
def test_requests_and_helm_test_wait_only_where_they_need_a_pool_at_zero(pools, args, waits, mode):
    values = {"pools": dict(zip("ab", pools, strict=False)), "gateway": {"args": args}}
    rendered = render(KEDA | values | {"keda": KEDA["keda"] | {"workerWaitSeconds": 900}})
    given = [
        env(rendered, "gateway").get(f"KVRELAY_{n}") for n in ("MIN_WORKERS", "WORKER_WAIT_SECONDS")
    ]
    assert given == (["0", "900"] if waits else [None, None])
    [test] = rendered["Pod"]["kvrelay-test"]["spec"]["containers"]
    assert test["args"][1:] == [mode, "1020" if waits else "120"]


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ({"pools": {"a": STAYS["decode"]}}, "the autoscaler of a follows a metric of its pods"),
        (KEDA | {"pools": {"a": SLEEPS["decode"], "b": STAYS["decode"]}}, "once the pool a is"),
        (KEDA | {"pools": SLEEPS}, None),
        (MIXED | SCRAPED, None),
    ],
)
def test_the_notes_warn_of_an_autoscaler_that_may_not_act(values, warning):
    arguments = ["install", "kvrelay", CHART, "--dry-run=client", "-f", "-"]
    notes = run("helm", *arguments, text=yaml.safe_dump(values)).partition("\nNOTES:")[2]
    found = re.findall(r"WARNING: (.*)", notes)
    assert [each.startswith(warning) for each in found] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"keda": {"enabled": False}}, "an HPA cannot scale to zero: set keda.enabled"),
        ({"keda": {"enabled": True}}, "give its URL in keda.prometheusAddress"),
        ({"serviceMonitor": {"enabled": False}}, "nothing scrapes this release"),
        ({"workers": {"autoscaling": {"target": 1}}}, "could not start it again"),
        ({"workers": {"autoscaling": {"metrics": OWN_METRICS}}}, "could not start it again"),
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 0}}}, "only a gateway can"),
        ({"gateway": {"args": ["--min-workers", 2]}}, "no request to start them"),
        ({"gateway": {"args": ["--worker-wait-seconds=5"]}}, "value keda.workerWaitSeconds"),
        ({"workers": {"args": ["--pool", "a"]}}, "set the value pools.NAME"),
        ({"keda": {"workerWaitSeconds": 3601}}, "workerWaitSeconds"),
        ({"keda": {"triggerMetadata": {"query": "1"}}}, "triggerMetadata/query"),
    ],
)
def test_mistakes_are_named(values, complaint):
    with pytest.raises(FailedError, match=complaint):
        render(KEDA | {"pools": SLEEPS} | values)
