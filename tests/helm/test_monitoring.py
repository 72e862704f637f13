"""The chart's alerts and dashboard."""

import json
import re

import pytest

from tests.helm import chart
from tests.helm.chart import ROOT, render, run


@pytest.fixture(scope="module")
def everything():
    return render(file=chart.EVERYTHING)


@pytest.fixture(scope="module")
def sleepy():
    return render(file=chart.VALUES_FILES["scale-to-zero"])


def test_promtool_passes_the_rules_and_the_dashboards_queries(everything, tmp_path):
    queries = enumerate(chart.dashboard_queries(everything))
    rules = chart.alerts(everything) + [{"record": f"panel{n}", "expr": q} for n, q in queries]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules")


def latency(name, slow):
    buckets = {"0.1": "0x40" if slow else "0+60x40", "10": "0+60x40", "+Inf": "0+60x40"}
    return {f"{name}_bucket{{le='{bound}'}}": values for bound, values in buckets.items()}


REQUESTS = "gen_ai_server_request_duration_seconds_count{error_type='%s'}"
TTFT, GAP = "gen_ai_server_time_to_first_token_seconds", "kvrelay_token_gap_seconds"
HEALTHY = {
    "kvrelay_ready{pod='a'}": "1x40",
    "kvrelay_ready{pod='b'}": "0x40",
    "kvrelay_workers{role='prefill',state='ready'}": "1x40",
    "kvrelay_workers{role='decode',state='ready'}": "1x40",
    "kvrelay_workers{role='decode',state='down'}": "0x40",
    "kvrelay_broken_pairs{pod='a'}": "0x40",
    "kvrelay_split{pod='a'}": "1x40",
    "kvrelay_file_errors{pod='a'}": "0x40",
    "kvrelay_preemptions_total{pod='c'}": "3x40",
    REQUESTS % "": "0+60x40",
    REQUESTS % "aborted": "0+60x40",
    REQUESTS % "invalid": "0+60x40",
    **latency(TTFT, slow=False),
    **latency(GAP, slow=False),
}
TROUBLES = {
    "KvrelayUnavailable": {"kvrelay_ready{pod='a'}": "0x40"},
    "KvrelayRequestsFailing": {REQUESTS % "failed": "0+6x40"},
    "KvrelayOverloaded": {REQUESTS % "overloaded": "0+6x40"},
    "KvrelaySlowFirstToken": latency(TTFT, slow=True),
    "KvrelaySlowStreams": latency(GAP, slow=True),
    "KvrelayNoPrefill": {"kvrelay_workers{role='prefill',state='ready'}": "0x40"},
    "KvrelayWorkerDown": {"kvrelay_workers{role='decode',state='down'}": "1x40"},
    "KvrelayBrokenPair": {"kvrelay_broken_pairs{pod='a'}": "1x40"},
    "KvrelayPreempting": {"kvrelay_preemptions_total{pod='c'}": "0+1x40"},
    "KvrelayEditRefused": {"kvrelay_file_errors{pod='b'}": "1x40"},
}


# A role has no worker at all, or prefill has only workers whose weights no decode worker has.
EMPTY_ROLES = [
    ("KvrelayNoPrefill", {"kvrelay_split{pod='a'}": "0x40"}),
    ("KvrelayNoPrefill", {"kvrelay_workers{role='prefill',state='ready'}": "1x5 stale"}),
    ("KvrelayUnavailable", {name: "1x5 stale" for name in HEALTHY if "kvrelay_ready" in name}),
]


def check_alerts(folder, rules, cases):
    """Each case is (MINUTE, the one alert that is firing then, how it differs from HEALTHY)."""
    firing = "count by (alertname) (ALERTS{alertstate='firing'})"
    checks = [
        (HEALTHY | trouble, [(firing, minute, {f"{{alertname='{alert}'}}": 1} if alert else {})])
        for minute, alert, trouble in cases
    ]
    chart.check_queries(folder, checks, rules)


def test_each_alert_fires_for_its_own_trouble_alone(everything, tmp_path):
    rules = chart.alerts(everything)
    assert {rule["alert"] for rule in rules} == TROUBLES.keys()
    cases = [(None, {}), *TROUBLES.items(), *EMPTY_ROLES]
    check_alerts(tmp_path, rules, [(35, *case) for case in cases])


def test_a_role_at_zero_raises_an_alert_only_if_it_is_wanted_and_does_not_start(sleepy, tmp_path):
    def at_zero(role, wanted):
        return {
            f"kvrelay_workers{{role='{role}',state='ready'}}": "0x40",
            f"kvrelay_workers_needed{{role='{role}',worker_pool=''}}": f"{wanted}x40",
            "kvrelay_split{pod='a'}": "0x40",
        }

    busy = {"kvrelay_workers_needed{role='prefill',worker_pool='prefill'}": "1x40"}
    cases = [
        (41, None, at_zero("prefill", 0)),
        (41, None, at_zero("prefill", 0) | at_zero("decode", 0)),
        (41, None, busy | at_zero("decode", 0)),
        (39, None, at_zero("prefill", 1)),
        (41, "KvrelayNoPrefill", at_zero("prefill", 1)),
        (41, "KvrelayNoPrefill", busy | {"kvrelay_split{pod='a'}": "0x40"}),
        (4, None, at_zero("decode", 1)),
        (6, "KvrelayNoDecode", at_zero("decode", 1)),
    ]
    check_alerts(tmp_path, chart.alerts(sleepy), cases)


def test_no_alert_misses_a_prefill_pool_that_is_set_to_zero():
    pools = {"a": {"role": "prefill", "replicas": 0}, "b": {"role": "decode"}}
    rules = chart.alerts(render({"pools": pools, "alerts": {"enabled": True}}))
    assert {rule["alert"] for rule in rules} == TROUBLES.keys() - {"KvrelayNoPrefill"}


def test_the_panel_of_need_adds_pools_but_not_gateways(everything, tmp_path):
    [query] = (each for each in chart.dashboard_queries(everything) if "workers_needed" in each)
    series = {
        f"kvrelay_workers_needed{{pod='{gateway}',role='decode',worker_pool='{pool}'}}": need
        for gateway in "ab"
        for pool, need in {"large": "5", "small": "2"}.items()
    }
    chart.check_queries(tmp_path, [(series, [(query, 0, {"{role='decode'}": 7})])])


def test_the_panel_of_pairs_groups_by_labels_that_its_metric_has(everything):
    from kvrelay.worker.monitor import WorkerMetrics
    from kvrelay_proto.v1 import worker_pb2 as pb

    name = "kvrelay_pair_bytes_per_second"
    status = pb.WorkerStatus(sources=[{"address": "a", "lane": "tcp", "bytes_per_second": 1}])
    metrics = WorkerMetrics(pb.WorkerInfo(kv_blocks_total=1), lambda: status)
    [sample] = next(each.samples for each in metrics.collect() if each.name == name)
    [query] = (each for each in chart.dashboard_queries(everything) if name in each)
    assert set(re.search(r"by \((.*?)\)", query)[1].split(", ")) == {"pod", *sample.labels}


def test_each_alert_has_its_runbook_entry(sleepy):
    headings = re.findall(r"^## (Kvrelay\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    links = {rule["annotations"]["runbook_url"] for rule in chart.alerts(sleepy)}
    assert links == {f"docs/runbook.md#{heading.lower()}" for heading in headings}
