"""Does a node's work for the pods of one namespace: the kubelet's, DNS's and kube-proxy's.

A container is its own command in a sandbox, as its own user. Resource limits are not applied.
"""

import base64
import collections
import contextlib
import datetime
import itertools
import os
import re
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

from kvrelay_cli.http_client import call
from tests.helm import sandbox
from tests.helm.sandbox import Image, Names, Sandbox

TICK_SECONDS = 0.2
LAG_SECONDS = 1.0  # Real DNS and proxies follow endpoints late, and the chart must allow for it.
UNCHECKED = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # As the kubelet's probes are.
UNCHECKED.check_hostname, UNCHECKED.verify_mode = False, ssl.CERT_NONE
_DEVICES = itertools.count()  # Every node's pods are on one network.


class Node:
    def __init__(self, plane, namespace, folder, claims, images=None):
        """`claims` has each volume claim's folder, and `images` an `Image` for some names."""
        self.images = images or {}
        self.plane, self.namespace, self.folder, self.claims = plane, namespace, folder, claims
        self.api = f"/api/v1/namespaces/{namespace}"
        self.pods = {}  # All that have run here, by name.
        self.stopping = threading.Event()
        self._threads = ThreadPoolExecutor(64)
        self._duties = []
        self._backends = {}
        self._listeners = []
        self.names = Names(folder / "etc")

    def __enter__(self):
        self.plane.create("/api/v1/nodes", self.namespace)
        self._begin(self._admit_pods)
        self._begin(self._follow_services)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        self._threads.shutdown()
        self.check()

    def check(self):
        """Raises if a pod or the node has failed."""
        for duty in self._duties:
            if duty.done():
                duty.result()

    def live(self):
        return [pod for pod in list(self.pods.values()) if not pod.gone]

    def logs(self):
        return "\n".join(f"--- {pod.name}\n{pod.log()[-3000:]}" for pod in self.pods.values())

    def _begin(self, duty, *arguments):
        self._duties.append(self._threads.submit(duty, *arguments))

    def _admit_pods(self):
        while not self.stopping.wait(TICK_SECONDS):
            for manifest in self.plane.items(f"{self.api}/pods"):
                name = manifest["metadata"]["name"]
                if name not in self.pods:
                    self.pods[name] = Pod(self, manifest, f"pod{next(_DEVICES)}")
                    self._begin(self.pods[name].run)
                self.pods[name].deleted = "deletionTimestamp" in manifest["metadata"]

    def _follow_services(self):
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices"
        history = collections.deque()
        while not self.stopping.wait(TICK_SECONDS):
            now = time.monotonic()
            history.append((now, self.plane.items(f"{self.api}/services"), self.plane.items(path)))
            while history[0][0] < now - LAG_SECONDS:
                self._publish(*history.popleft()[1:])

    def _publish(self, services, slices):
        ready = collections.defaultdict(list)
        for each in slices:
            for endpoint, port in itertools.product(each["endpoints"] or [], each["ports"] or []):
                if endpoint["conditions"]["ready"]:
                    key = each["metadata"]["labels"]["kubernetes.io/service-name"], port["name"]
                    ready[key].append((endpoint["addresses"][0], port["port"]))
        hosts = set()
        for service in services:
            name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
            for port in service["spec"]["ports"]:
                backends = ready[name, port["name"]]
                addresses = [host for host, _ in backends] if address == "None" else [address]
                hosts |= {(each, f"{name}.{self.namespace}.svc") for each in addresses}
                if address != "None":
                    self._route((address, port["port"]), backends)
        self.names.publish(hosts)

    def _route(self, address, backends):
        known, self._backends[address] = address in self._backends, backends
        if not known:
            subprocess.run(["ip", "addr", "replace", f"{address[0]}/32", "dev", "hub"], check=True)
            self._listeners.append(socket.create_server(address))
            self._begin(self._accept, self._listeners[-1], address)

    def _accept(self, listener, address):
        with contextlib.suppress(OSError):  # The node is stopping.
            for turn in itertools.count():
                caller, backends = listener.accept()[0], self._backends[address]
                if backends:
                    self._threads.submit(relay, caller, backends[turn % len(backends)])
                else:
                    caller.close()


def relay(caller, backend):
    """Carries one connection to that address, until both ends have closed."""
    with caller, socket.create_connection(backend) as server, ThreadPoolExecutor(1) as thread:
        thread.submit(_copy, caller, server)
        _copy(server, caller)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Pod:
    def __init__(self, node, manifest, device):
        self._node, self._plane, self._spec = node, node.plane, manifest["spec"]
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        [self._container] = self._spec["containers"]
        self._path = f"{node.api}/pods/{self.name}"
        self._folder = node.folder / self.name
        self._folder.mkdir()
        (self._folder / "log").touch()
        self.address, self._network = self._plane.network.add_host(device)
        self.deleted = self.gone = False
        self._started = self.ready = False
        self._failures, self._due = collections.Counter(), collections.Counter()  # By probe.

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def process(self):
        return sandbox.main_process(self._sandbox)

    def get(self, action):
        """Makes the request that a probe's httpGet describes. Raises OSError unless it gets 200."""
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        url = f"{action['scheme'].lower()}://{self.address}:{ports[action['port']]}{action['path']}"
        with call(url, timeout=action.get("timeout", 30), tls=UNCHECKED) as response:
            return response.read().decode()

    def run(self):
        """Raises where a kubelet would restart the container, or have to kill it."""
        self._plane.create(
            f"{self._path}/binding", self.name, target={"name": self._node.namespace}
        )
        with open(self._folder / "log", "w") as log:
            self._sandbox = self._start(log)
        try:
            self._report("Running", ready=False)
            while self._tick():
                if self.deleted:
                    self._stop()
                elif "startupProbe" in self._container:
                    self._run_probes()
        finally:
            sandbox.kill(self._sandbox)
        if self._spec["restartPolicy"] == "Never":
            self._report("Failed" if self._sandbox.returncode else "Succeeded", ready=False)
        elif self.deleted:
            self._plane.call("DELETE", self._path, {"gracePeriodSeconds": 0})
        else:
            assert self._node.stopping.is_set(), f"{self.name} exited"
        self.gone = True

    def _tick(self):
        """False once the container has exited, or the node is stopping."""
        return not self._node.stopping.wait(TICK_SECONDS) and self._sandbox.poll() is None

    def _stop(self):
        self.process().terminate()
        deadline = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
        while self._tick():
            assert time.monotonic() < deadline, f"{self.name} outlasted its grace period"
        assert not self._sandbox.returncode, f"{self.name} did not exit with 0"

    def _run_probes(self):
        if not self._started:
            verdict = self._probe("startupProbe")
            assert verdict is not False, f"{self.name} did not start"
            self._started = bool(verdict)
        if self._started:
            assert self._probe("livenessProbe") is not False, f"{self.name} is not alive"
            if (ready := self._probe("readinessProbe")) not in (None, self.ready):
                self._report("Running", ready)

    def _probe(self, kind):
        """True if it passes, False once it has failed too often, and None if there is no news."""
        probe, now = self._container[kind], time.monotonic()
        if now < self._due[kind]:
            return None
        self._due[kind] = now + probe["periodSeconds"]
        try:
            self.get(probe["httpGet"] | {"timeout": probe["timeoutSeconds"]})
        except OSError:
            self._failures[kind] += 1
            return False if self._failures[kind] >= probe["failureThreshold"] else None
        self._failures[kind] = 0
        return True

    def _report(self, phase, ready):
        self.ready = ready
        now = datetime.datetime.now(datetime.UTC).strftime("%FT%TZ")
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": self.address, "conditions": [condition]}
        with contextlib.suppress(HTTPError) if self.deleted else contextlib.nullcontext():
            self._plane.call("PATCH", f"{self._path}/status", {"status": status})

    def _start(self, log):
        security = self._spec["securityContext"] | self._container["securityContext"]
        assert security["readOnlyRootFilesystem"]
        group = security["fsGroup"]
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", [])}
        mounts = [
            (self._volume(volumes[each["name"]], group), each["mountPath"], each.get("readOnly"))
            for each in self._container.get("volumeMounts", [])
        ]
        image = self._node.images.get(self._container["image"], Image())
        user = "{runAsUser}:{runAsGroup}".format(**security)
        box = Sandbox(image, self.name, self._network, self._node.names, mounts, user, group)
        command = [*self._container["command"], *self._container.get("args", [])]
        return box.start(command, self._environment(), log)

    def _volume(self, volume, group):
        folder = self._folder / volume["name"]
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._node.claims[claim["claimName"]]
        folder.mkdir(exist_ok=True)
        if secret := volume.get("secret"):
            data = self._secret(secret["secretName"])
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, 0, group)
            path.chmod(0o770)
        return folder

    def _secret(self, name):
        data = self._plane.call("GET", f"{self._node.api}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _environment(self):
        assert not self._spec["enableServiceLinks"]
        env = {}
        for entry in self._container.get("env", []):
            source = entry.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                value = self._secret(secret["name"])[secret["key"]]
            elif source:
                value = {"metadata.name": self.name}[source["fieldRef"]["fieldPath"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], entry["value"])
            env[entry["name"]] = value
        return env
