"""A release of the chart whose pods run on the stand-in node, and callers that keep it busy."""

import base64
import contextlib
import hashlib
import http.client
import json
import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.helm import chart
from tests.helm.node import UNCHECKED, Node
from tests.support import streams
from tests.support.cluster import Client, wait_until

PATIENCE_SECONDS = 600
MOST_FAILURES = 20  # Then the callers give up.


def values(quick=True):
    """Serves the tiny model. Unless `quick`, it has the chart's timings and two of each pod."""
    given = {
        "model": {"name": "tests/tiny"},
        "common": {
            "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
            "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        },
        # The node applies no limits for these to follow.
        "workers": {"args": ["--threads", 1, "--kv-tokens", 8192], "replicas": 1 if quick else 2},
        "gateway": {"args": ["--slow-client-seconds", 3600]},
    }
    if quick:
        given["common"] |= {f"{k}Probe": {"periodSeconds": 1} for k in ("startup", "readiness")}
        given["workers"]["minReadySeconds"] = 2
        given["gateway"] |= {"replicas": 1, "minReadySeconds": 2, "preStopSeconds": 3}
    return given


def cache_models(folder, revisions):
    """Makes `folder` an HF_HOME that has these revisions of the model tests/tiny."""
    cached = folder / "hub/models--tests--tiny"
    (cached / "refs").mkdir(parents=True)
    for revision, model in revisions.items():
        commit = hashlib.sha1(revision.encode()).hexdigest()
        shutil.copytree(model, cached / "snapshots" / commit)
        (cached / "refs" / revision).write_text(commit)


@contextlib.contextmanager
def running(plane, namespace, folder, revisions, images=None):
    """Yields a release that is yet to be installed. `revisions` has the model's folder for each."""
    chart.program("bwrap")
    cache_models(folder / "models", revisions)
    plane.add_namespace(namespace)
    with Node(plane, namespace, folder, {"models": folder / "models"}, images) as node:
        try:
            yield Release(node)
        finally:
            print(node.logs())  # pytest shows this if a test failed.


class Release:
    def __init__(self, node):
        self.node, self.plane = node, node.plane

    def helm(self, *arguments, **options):
        return self.plane.helm(self.node.namespace, *arguments, **options)

    def generated_key(self):
        secret = self.plane.call("GET", f"{self.node.api}/secrets/kvrelay-api-keys")
        return base64.b64decode(secret["data"]["keys"]).decode()

    def connect(self, **access):
        """Waits for the pods, and then sets `client`, which calls them through the Service."""
        self.wait_for_rollout()
        service = self.plane.call("GET", f"{self.node.api}/services/kvrelay-gateway")["spec"]
        ports = {
            each["name"]: f"{service['clusterIP']}:{each['port']}" for each in service["ports"]
        }
        self.client = Client(0, **access)
        self.client.url = f"{'https' if 'tls' in access else 'http'}://{ports['http']}"
        self.client.grpc_address = ports["grpc"]
        self.wait(self.client.is_ready)

    def wait(self, condition):
        """Gives up at once if a pod has failed."""

        def checked():
            self.node.check()
            return condition() or self.node.stopping.wait(0.2)

        return wait_until(checked, PATIENCE_SECONDS)

    def wait_for_rollout(self):
        def is_over():
            path = f"/apis/apps/v1/namespaces/{self.node.namespace}/deployments"
            deployments = self.plane.items(path)
            live = self.pods("gateway", "encode", "prefill", "decode")
            return len(live) == sum(each["spec"]["replicas"] for each in deployments) and all(
                each["status"].get("observedGeneration") == each["metadata"]["generation"]
                and each["status"].get(count, 0) == each["spec"]["replicas"]
                for each in deployments
                for count in ("replicas", "updatedReplicas", "availableReplicas")
            )

        self.wait(is_over)

    def pods(self, *roles):
        component = "app.kubernetes.io/component"
        return [pod for pod in self.node.live() if pod.labels[component] in roles]

    @contextlib.contextmanager
    def under_load(self, callers=2):
        """Yields a list that grows by each stream's transcript. Raises if any request fails."""
        answers, failures, done = [], [], threading.Event()

        def call():
            while not done.is_set() and len(failures) < MOST_FAILURES:
                try:
                    answers.append(streams.calm(self.client))
                except Exception as error:
                    failures.append(error)

        with ThreadPoolExecutor(callers) as threads:
            for _ in range(callers):
                threads.submit(call)
            try:
                yield answers
            finally:
                done.set()
        if failures:
            raise ExceptionGroup(f"{len(answers)} requests were served, and these failed", failures)
        assert len(answers) > callers

    def stream_that_outlasts(self, gateway):
        """Starts a stream, and returns a function that reads it once the gateway is draining."""
        connection = http.client.HTTPConnection(gateway.address, 8000)
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect((gateway.address, 8000))
        if "tls" in self.client.access:
            connection.sock = UNCHECKED.wrap_socket(connection.sock)
        # More than the buffers between the two hold.
        body = {"prompt": "a", "n": 8, "max_tokens": 400, "min_tokens": 400, "logprobs": 20}
        key = self.client.access["api_key"]
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
        response = connection.getresponse()

        def finish():
            with contextlib.closing(connection):
                draining = self.wait(lambda: re.search(r"draining (\d+)", gateway.log()))
                assert int(draining[1]), "the stream did not last"
                time.sleep(2)  # Longer than a gateway that did not drain would linger.
                events = re.findall(rb"^data: (.*)", response.read(), re.MULTILINE)
            assert (len(events), events[-1]) == (8 * 400 + 1, b"[DONE]")

        return finish
