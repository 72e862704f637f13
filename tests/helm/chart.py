"""Renders the chart, and finds the programs that check it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/kvrelay"
FIRST_CHART = Path(__file__).with_name("kvrelay-0.1.0.tgz")  # As released, for tests of upgrades.
EVERYTHING = Path(__file__).with_name("everything.yaml")
VALUES_FILES = {
    "defaults": CHART / "values.yaml",
    "everything": EVERYTHING,
    **{path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))},
}
# The virtual environment's programs, and those that .ci/run installs.
_PATH = os.pathsep.join(
    [os.environ["PATH"], str(Path(sys.executable).parent), str(ROOT / "build/tools/bin")]
)


def program(name):
    return shutil.which(name, path=_PATH) or pytest.skip(f"needs {name}: see .ci/run")


class FailedError(Exception):
    """A program's output, if it did not exit with 0."""


def run(name, *arguments, text=None):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise FailedError(result.stdout + result.stderr)
    return result.stdout


def render(values=None, file=VALUES_FILES["defaults"], release="kvrelay", flags=()):
    """Each kind's objects, by name."""
    arguments = ["template", release, CHART, "--namespace", "llm", "-f", file, "-f", "-"]
    arguments += flags
    kinds = {}
    for each in yaml.safe_load_all(run("helm", *arguments, text=json.dumps(values or {}))):
        kinds.setdefault(each["kind"], {})[each["metadata"]["name"]] = each
    return kinds


def pod(rendered, pool):
    if group := rendered.get("LeaderWorkerSet", {}).get(f"kvrelay-{pool}-group"):
        return group["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    return rendered["Deployment"][f"kvrelay-{pool}"]["spec"]["template"]


def container(rendered, pool):
    return pod(rendered, pool)["spec"]["containers"][0]


def env(rendered, pool):
    return {each["name"]: each.get("value") for each in container(rendered, pool)["env"]}


def mounts(rendered, pool):
    """By path, each mount with its volume's source."""
    volumes = {each["name"]: each for each in pod(rendered, pool)["spec"]["volumes"]}
    listed = container(rendered, pool)["volumeMounts"]
    return {each.pop("mountPath"): each | volumes[each["name"]] for each in map(dict, listed)}


def alerts(rendered):
    [group] = rendered["PrometheusRule"]["kvrelay"]["spec"]["groups"]
    return group["rules"]


def dashboard_queries(rendered):
    [text] = rendered["ConfigMap"]["kvrelay-dashboard"]["data"].values()
    targets = [target for panel in json.loads(text)["panels"] for target in panel["targets"]]
    return [target["expr"].replace("$__rate_interval", "1m") for target in targets]


def scaling_queries(rendered):
    """The PromQL that each autoscaler follows, by its name. An HPA's is in a recording rule."""
    queries = {
        name: each["spec"]["triggers"][0]["metadata"]["query"]
        for name, each in rendered.get("ScaledObject", {}).items()
    }
    if recording := rendered.get("PrometheusRule", {}).get("kvrelay-autoscaling"):
        [group] = recording["spec"]["groups"]
        queries |= {rule["labels"]["service"]: rule["expr"] for rule in group["rules"]}
    return queries


def check_queries(folder, cases, rules=()):
    """Has promtool check each case, which is (SERIES, CHECKS). SERIES has the release's series,
    with a value for each minute. Each check is (QUERY, MINUTE, the values by their labels)."""
    tests = []
    for series, checks in cases:
        given = [
            {"series": name.replace("{", "{namespace='llm',job='kvrelay',"), "values": values}
            for name, values in series.items()
        ]
        expected = [
            {
                "expr": query,
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
            }
            for query, minute, samples in checks
        ]
        tests.append({"interval": "1m", "input_series": given, "promql_expr_test": expected})
    (folder / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    (folder / "cases").write_text(json.dumps({"rule_files": ["rules"], "tests": tests}))
    run("promtool", "test", "rules", folder / "cases")


def selects(selector, labels):
    """Whether a label selector matches. Of the operators, the chart uses only In."""
    wanted = {key: [value] for key, value in selector.get("matchLabels", {}).items()}
    for expression in selector.get("matchExpressions", []):
        assert expression["operator"] == "In"
        wanted[expression["key"]] = expression["values"]
    return all(labels.get(key) in values for key, values in wanted.items())


def admits(policies, source, target, port):
    """Whether NetworkPolicies let a pod with the labels `source` reach one in its namespace."""
    specs = [each["spec"] for each in policies if selects(each["spec"]["podSelector"], target)]
    return not specs or any(
        _covers(rule, port) and _names(rule, source) for spec in specs for rule in spec["ingress"]
    )


def _covers(rule, port):
    ranges = [(each["port"], each.get("endPort", each["port"])) for each in rule.get("ports", [])]
    return not ranges or any(first <= port <= last for first, last in ranges)


def _names(rule, source):
    peers = rule.get("from") or [{}]
    return any("ipBlock" not in p and selects(p.get("podSelector", {}), source) for p in peers)
