"""Installs the chart on a node that runs its pods. The tests share one release, in order.

`make rollout` runs them on the chart's own timings with two workers to a pool, and with no secrets.
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme

from tests.helm import chart
from tests.helm.chart import CHART
from tests.helm.control_plane import inside
from tests.helm.node import UNCHECKED, Node
from tests.support import streams
from tests.support.cluster import KVRELAY, Client, wait_until

FULL = bool(os.environ.get("FULL_ROLLOUT"))
NAMESPACE = "llm"
PATIENCE = 600 if FULL else 120
VALUES = {
    "model": {"name": "tests/tiny"},
    "common": {
        "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    },
    # The node applies no limits for these to follow.
    "workers": {"args": ["--threads", 1, "--kv-tokens", 8192], "replicas": 2 if FULL else 1},
    "gateway": {"args": ["--slow-client-seconds", 3600]},
    "pools": {
        "prompts": {"role": "prefill", "ports": {"grpc": 9100, "metrics": 9101, "ucx": 9200}},
        "answers": {"role": "decode", "args": ["--require-lane", "tcp"]},
    },
}
if not FULL:
    VALUES["secrets"] = {name: {"name": name.lower()} for name in ("apiKeys", "tls", "clusterTls")}
    VALUES["common"] |= {
        probe: {"periodSeconds": 1} for probe in ("startupProbe", "readinessProbe")
    }
    VALUES["workers"]["minReadySeconds"] = 2
    VALUES["gateway"] |= {"replicas": 1, "minReadySeconds": 2, "preStopSeconds": 3}
    VALUES["service"] = {"ports": {"http": 443}}


class Release:
    def __init__(self, node, folder):
        self.node, self.plane = node, node.plane
        authority = trustme.CA()
        self.authority_file = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.authority_file)
        self._add_secrets(authority)
        self.helm("install", "kvrelay", CHART, values=VALUES)
        self.wait_for_rollout()

        service = self.plane.call("GET", f"{node.api}/services/kvrelay-gateway")["spec"]
        ports = {
            port["name"]: f"{service['clusterIP']}:{port['port']}" for port in service["ports"]
        }
        tls = ssl.create_default_context(cafile=self.authority_file)
        self.client = Client(0, api_key="second", tls=tls)
        self.client.url = f"{'http' if FULL else 'https'}://{ports['http']}"
        self.client.grpc_address = ports["grpc"]
        self.wait(self.client.is_ready)

    def _add_secrets(self, authority):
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
            self.plane.create(f"{self.node.api}/secrets", name, stringData=data)

    def helm(self, *arguments, **options):
        return self.plane.helm(NAMESPACE, *arguments, **options)

    def wait(self, condition):
        """Gives up at once if a pod has failed."""

        def checked():
            self.node.check()
            return condition() or self.node.stopping.wait(0.2)

        return wait_until(checked, PATIENCE)

    def wait_for_rollout(self):
        def is_over():
            deployments = self.plane.items(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments")
            return not any(pod.deleted for pod in self.node.live()) and all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and each["status"].get(count) == each["spec"]["replicas"]
                for each in deployments
                for count in ("replicas", "updatedReplicas", "availableReplicas")
            )

        self.wait(is_over)

    def pods(self, *roles):
        component = "app.kubernetes.io/component"
        return [pod for pod in self.node.live() if pod.labels[component] in roles]


@pytest.fixture(scope="module")
def release(tiny_model, plane, tmp_path_factory):
    chart.program("bwrap")
    folder, commit = tmp_path_factory.mktemp("node"), "a" * 40
    cached = folder / "models/hub/models--tests--tiny"
    shutil.copytree(tiny_model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    plane.add_namespace(NAMESPACE)
    with Node(plane, NAMESPACE, folder, claims={"models": folder / "models"}) as node:
        try:
            yield Release(node, folder)
        finally:
            print(node.logs())  # pytest shows this if a test failed.


def test_an_answer_crosses_the_pods_over_ucx_on_tcp(release):
    before = release.client.total("kv_bytes_received")
    assert len(release.client.choice(streams.PROMPT, max_tokens=9, min_tokens=9)["token_ids"]) == 9
    workers = release.client.workers()
    assert {w["id"] for w in workers} == {pod.name for pod in release.pods("prefill", "decode")}
    assert {worker["transport"] for worker in workers} == {"ucx"}
    assert release.client.total("kv_bytes_received") > before  # Under --require-lane tcp.


def test_the_service_carries_grpc_too(release):
    access = [] if FULL else ["--api-key", "first", "--tls-ca", release.authority_file]
    command = [*KVRELAY, "chat", "--max-tokens", "2", "--address", release.client.grpc_address]
    subprocess.run([*command, *access], input=b"Hello\n", check=True)


@pytest.mark.skipif(FULL, reason="this form has no secrets")
def test_a_caller_needs_a_key(release):
    stranger = Client(0, tls=release.client.access["tls"])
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

    rendered = chart.render(file=chart.EVERYTHING)
    for query in chart.dashboard_queries(rendered) + [a["expr"] for a in chart.alerts(rendered)]:
        bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)|\bunless\b", " ", query)
        names = set(re.findall(r"\b[a-z][\w:]*\b(?!\s*\()", bare))
        assert names
        assert not names.difference(*declared.values()), query
    for scaler in rendered["HorizontalPodAutoscaler"].values():
        role = scaler["metadata"]["labels"]["app.kubernetes.io/component"]
        assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] in declared[role]


def stream_that_outlasts(release, gateway):
    """Starts a stream, and returns a function that reads it only once the gateway is draining."""
    connection = http.client.HTTPConnection(gateway.address, 8000)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((gateway.address, 8000))
    if not FULL:
        connection.sock = UNCHECKED.wrap_socket(connection.sock)
    # More than the buffers between the two hold.
    body = {"prompt": "a", "n": 8, "max_tokens": 400, "min_tokens": 400, "logprobs": 20}
    headers = {"Authorization": "Bearer first", "Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
    response = connection.getresponse()

    def finish():
        with contextlib.closing(connection):
            draining = release.wait(lambda: re.search(r"draining (\d+)", gateway.log()))
            assert int(draining[1]), "the stream did not last"
            time.sleep(2)  # Longer than a gateway that did not drain would linger.
            events = re.findall(rb"^data: (.*)", response.read(), re.MULTILINE)
        assert (len(events), events[-1]) == (8 * 400 + 1, b"[DONE]")

    return finish


def test_rolling_every_pool_and_the_gateways_loses_no_stream(release):
    expected, old, done = streams.calm(release.client), release.node.live(), threading.Event()
    long_streams = [stream_that_outlasts(release, pod) for pod in release.pods("gateway")]

    def load():
        count = 0
        while not done.is_set():
            assert streams.calm(release.client) == expected
            count += 1
        return count

    release.helm("upgrade", "kvrelay", CHART, values=VALUES | {"logFormat": "text"})
    with ThreadPoolExecutor(8) as threads:
        readers = [threads.submit(finish) for finish in long_streams]
        if not FULL:  # No pod stops before a new one is ready, and load would only slow them.
            release.wait(lambda: any(pod.ready for pod in release.node.live() if pod not in old))
        loads = [threads.submit(load) for _ in range(4 if FULL else 2)]
        try:
            release.wait_for_rollout()
        finally:
            done.set()
    for reader in readers:
        reader.result()
    counts = [each.result() for each in loads]
    print(f"{sum(counts)} streams, while {len(old)} pods were replaced")
    assert min(counts) > 1
    assert all(pod.gone for pod in old)
    assert streams.calm(release.client) == expected
    assert release.client.total("kv_bytes_received") > 0
