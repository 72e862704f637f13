"""A real etcd, API server and controller manager, in a network namespace of their own."""

import contextlib
import ctypes
import json
import os
import secrets
import ssl
import subprocess
import urllib.request
from unittest import mock
from urllib.error import HTTPError

import trustme

from tests.chaos import network
from tests.helm.chart import program, run
from tests.support.cluster import wait_until

CLONE_NEWNET = 0x40000000
SERVER = "https://127.0.0.1:6443"
SERVICE_ADDRESSES = "10.77.0.128/25"  # The half of the hub's network that no pod reaches up to.
CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,garbagecollector,disruption"
OTHERS_KINDS = {
    "ServiceMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
    "HTTPRoute": ("gateway.networking.k8s.io", "v1"),
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io", "v1"),
    "ScaledObject": ("keda.sh", "v1alpha1"),
}
GROUPS = "/apis/leaderworkerset.x-k8s.io/v1"


@contextlib.contextmanager
def inside(namespace=None):
    """Moves this thread, and so all that it starts, to that network namespace or to a new one."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as home:
        if namespace:
            assert libc.setns(namespace.fileno(), CLONE_NEWNET) == 0
        else:
            assert libc.unshare(CLONE_NEWNET) == 0
        try:
            yield
        finally:
            assert libc.setns(home.fileno(), CLONE_NEWNET) == 0


class ControlPlane:
    """It can be reached only from `inside(self.namespace)`."""

    def __init__(self, folder):
        self._folder = folder
        self._token = secrets.token_hex()
        self._cleanup = contextlib.ExitStack()
        authority = trustme.CA()
        tls = ssl.create_default_context()
        authority.configure_trust(tls)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        self._opener = urllib.request.build_opener(*handlers)

        identity = authority.issue_cert("127.0.0.1")
        identity.private_key_pem.write_to_path(folder / "key.pem")
        identity.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        (folder / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": SERVER, "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig = folder / "kubeconfig"
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))

    @contextlib.contextmanager
    def running(self):
        with self._cleanup:
            with inside(), mock.patch.dict(os.environ, {network._INSIDE: "1"}):
                self.namespace = self._cleanup.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
                self.network = network.Network()
                self._start_servers()
            yield self

    def _start_servers(self):
        self._start("etcd", "--data-dir=etcd --election-timeout=100 --heartbeat-interval=20")
        server = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 "
            "--advertise-address=10.77.0.1 --tls-cert-file=cert.pem --tls-private-key-file=key.pem "
            "--token-auth-file=tokens --service-account-issuer=test "
            "--service-account-key-file=key.pem --service-account-signing-key-file=key.pem "
            f"--service-cluster-ip-range={SERVICE_ADDRESSES}",
        )

        def is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()
            with contextlib.suppress(OSError):
                return self._send("GET", "/readyz") == b"ok"

        wait_until(is_ready)
        self._declare_others_kinds()
        self._start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=200 "
            f"--controllers={CONTROLLERS}",
        )

    def _declare_others_kinds(self):
        """Without their schemas."""
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        schema = {"openAPIV3Schema": anything}
        approval = {"api-approved.kubernetes.io": "unapproved"}
        for kind, (group, served) in OTHERS_KINDS.items():
            version = {"name": served, "served": True, "storage": True, "schema": schema}
            names = {"kind": kind, "plural": f"{kind.lower()}s"}
            name = f"{names['plural']}.{group}"
            self.create(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                name,
                metadata={"name": name, "annotations": approval},
                spec={"group": group, "scope": "Namespaced", "names": names, "versions": [version]},
            )

    def _start(self, name, flags):
        with open(self._folder / f"{name}.log", "w") as log:
            command = ["setpriv", "--pdeathsig", "KILL", program(name), *flags.split()]
            process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def helm(self, namespace, *arguments, values=None):
        """`values` is the last values file, if given."""
        more = ["--kubeconfig", self._kubeconfig, "--namespace", namespace]
        more += [] if values is None else ["-f", "-"]
        return run("helm", *arguments, *more, text=json.dumps(values))

    def add_namespace(self, name, security="restricted"):
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.create("/api/v1/namespaces", name, metadata={"name": name, "labels": labels})
        wait_until(lambda: self.items(f"/api/v1/namespaces/{name}/serviceaccounts"))

    def create(self, collection, name, **fields):
        return self.call("POST", collection, {"metadata": {"name": name}} | fields)

    def items(self, collection):
        return self.call("GET", collection)["items"]

    def call(self, method, path, body=None):
        return json.loads(self._send(method, path, body))

    def _send(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(SERVER + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=30) as response:
                return response.read()
        except HTTPError as error:
            with error:
                error.add_note(error.read().decode())
            raise
