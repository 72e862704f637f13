"""Installs the chart on a node that runs its pods. The tests share one release, in order.

`make rollout` runs them on the chart's own timings with two workers to a pool, and with the
operator's own key and certificates in place of the chart's.
"""

import json
import os
import re
import ssl
import subprocess

import psutil
import pytest
import trustme

from tests.helm import chart
from tests.helm.chart import CHART
from tests.helm.control_plane import inside
from tests.helm.release import running, values
from tests.support import streams
from tests.support.cluster import KVRELAY, Client

FULL = bool(os.environ.get("FULL_ROLLOUT"))
NAMESPACE = "llm"
VALUES = values(quick=not FULL) | {
    "pools": {
        "prompts": {"role": "prefill", "ports": {"grpc": 9100, "metrics": 9101, "ucx": 9200}},
        "answers": {"role": "decode", "args": ["--require-lane", "tcp"]},
    },
}
if FULL:
    VALUES["secrets"] = {name: {"name": name.lower()} for name in ("apiKeys", "clusterTls")}
else:
    VALUES |= {"secrets": {"tls": {"name": "tls"}}, "service": {"ports": {"http": 443}}}

pytestmark = pytest.mark.thorough


def add_secrets(release, authority):
    def identity(*names):
        issued = authority.issue_cert(*names)
        blobs = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
        texts = (blob.bytes().decode() for blob in blobs)
        return dict(zip(("tls.crt", "tls.key", "ca.crt"), texts, strict=True))

    for name, data in {
        "apikeys": {"keys": "first,second\n"},
        "tls": identity(*(f"10.77.0.{last}" for last in range(128, 256))),
        "clustertls": identity("kvrelay"),
    }.items():
        release.plane.create(f"{release.node.api}/secrets", name, stringData=data)


@pytest.fixture(scope="module")
def release(tiny_model, plane, tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("node"), trustme.CA()
    with running(plane, NAMESPACE, folder, {"main": tiny_model}) as release:
        release.authority_file = folder / "ca.pem"
        authority.cert_pem.write_to_path(release.authority_file)
        add_secrets(release, authority)
        release.helm("install", "kvrelay", CHART, values=VALUES)
        if FULL:
            release.connect(api_key="second")
        else:
            tls = ssl.create_default_context(cafile=release.authority_file)
            release.connect(api_key=release.generated_key(), tls=tls)
        yield release


def test_an_answer_crosses_the_pods_over_ucx_on_tcp(release):
    before = release.client.total("kv_bytes_received")
    assert len(release.client.choice(streams.PROMPT, max_tokens=9, min_tokens=9)["token_ids"]) == 9
    workers = release.client.workers()
    assert {w["id"] for w in workers} == {pod.name for pod in release.pods("prefill", "decode")}
    assert {worker["transport"] for worker in workers} == {"ucx"}
    assert release.client.total("kv_bytes_received") > before  # Under --require-lane tcp.


def test_the_service_carries_grpc_too(release):
    access = ["--api-key", release.client.access["api_key"]]
    access += [] if FULL else ["--tls-ca", release.authority_file]
    command = [*KVRELAY, "chat", "--max-tokens", "2", "--address", release.client.grpc_address]
    subprocess.run([*command, *access], input=b"Hello\n", check=True)


def test_a_caller_needs_a_key(release):
    stranger = Client(0, tls=release.client.access.get("tls"))
    stranger.url = release.client.url
    assert stranger.request("/v1/models")[0] == 401


def test_helm_test(release):
    assert "Succeeded" in release.helm("test", "kvrelay")
    assert "The answer:" in release.node.pods["kvrelay-test"].log()


def test_pods_are_unprivileged_and_can_write_only_to_their_volumes(release):
    for pod in release.pods("gateway", "prefill", "decode"):
        process = pod.process()
        assert process.uids() == (10001, 10001, 10001)
        with open(f"/proc/{process.pid}/mounts") as mounts:
            writable = {line.split()[1] for line in mounts if line.split()[3].startswith("rw")}
        files = {path for path in writable if not path.startswith(("/dev", "/proc"))}
        assert files == {"/tmp", "/cache"}
        assert "/dev/shm" in writable


def test_logs_are_json(release):
    for pod in release.pods("gateway", "prefill", "decode"):
        ours = [line for line in pod.log().splitlines() if "ready on" in line or "serving" in line]
        assert json.loads(ours[0])["level"] == "info"


def test_the_network_policy_admits_the_real_connections_and_no_outsider(release):
    policies = release.plane.items(
        f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
    )
    labels = {pod.address: pod.labels for pod in release.node.live()}
    neighbour = release.pods("decode")[0].labels | {"app.kubernetes.io/instance": "another"}
    callers = 0
    for pod in release.pods("prefill", "decode"):
        with open(f"/proc/{pod.process().pid}/ns/net") as network, inside(network):
            sockets = pod.process().net_connections("tcp")
        listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        assert len(listening) >= 3  # gRPC, metrics and UCX.
        for port in listening:
            assert not chart.admits(policies, {}, pod.labels, port)
            assert not chart.admits(policies, neighbour, pod.labels, port)
        for each in sockets:
            source = each.raddr and labels.get(each.raddr.ip.removeprefix("::ffff:"))
            if source and each.laddr.port in listening:
                callers += 1
                assert chart.admits(policies, source, pod.labels, each.laddr.port), each
    assert callers >= 4  # A gateway to each worker, and decode to prefill by gRPC and by UCX.


def test_queries_and_autoscalers_name_metrics_that_the_pods_have(release):
    declared = {}
    for role in ("gateway", "prefill", "decode"):
        port = "http" if role == "gateway" else "metrics"
        scheme = "HTTPS" if role == "gateway" and not FULL else "HTTP"
        text = release.pods(role)[0].get({"scheme": scheme, "port": port, "path": "/metrics"})
        declared[role] = {
            name + suffix
            for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE)
            for suffix in (("_bucket", "_sum", "_count") if kind == "histogram" else ("",))
        }
    declared["encode"] = declared["prefill"]  # Workers of every role declare the same ones.

    rendered = chart.render(file=chart.EVERYTHING)
    sleepy = chart.render(file=chart.VALUES_FILES["scale-to-zero"])
    queries = chart.dashboard_queries(rendered)
    for each in (rendered, sleepy):
        queries += [*chart.scaling_queries(each).values(), *(a["expr"] for a in chart.alerts(each))]
    for query in queries:
        bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)|\b(unless|and|or)\b", " ", query)
        names = set(re.findall(r"\b[a-z][\w:]*\b(?!\s*\()", bare)) - {"up"}  # Prometheus's own.
        assert names
        assert not names.difference(*declared.values()), query
    by_load = chart.render({"serviceMonitor": {"enabled": False}}, file=chart.EVERYTHING)
    for scaler in by_load["HorizontalPodAutoscaler"].values():
        role = scaler["metadata"]["labels"]["app.kubernetes.io/component"]
        assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] in declared[role]


def test_rolling_every_pool_and_the_gateways_loses_no_stream(release):
    expected, old = streams.calm(release.client), release.node.live()
    long_streams = [release.stream_that_outlasts(pod) for pod in release.pods("gateway")]

    release.helm("upgrade", "kvrelay", CHART, values=VALUES | {"logFormat": "text"})
    readers = [streams.in_background(finish) for finish in long_streams]
    if not FULL:  # No pod stops before a new one is ready, and load would only slow them.
        release.wait(lambda: any(pod.ready for pod in release.node.live() if pod not in old))
    with release.under_load(callers=4 if FULL else 2) as answers:
        release.wait_for_rollout()
    for reader in readers:
        reader.result()
    print(f"{len(answers)} streams, while {len(old)} pods were replaced")
    assert all(answer == expected for answer in answers)
    assert all(pod.gone for pod in old)
    assert streams.calm(release.client) == expected
    assert release.client.total("kv_bytes_received") > 0
