"""Reads compose.yaml with Compose, and does an engine's work for its kvrelay services.

Each has its own command, variables, volumes and health check, in a sandbox on a private network.
"""

import contextlib
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tests.chaos import network
from tests.helm import sandbox
from tests.helm.chart import ROOT, FailedError, program
from tests.helm.control_plane import inside
from tests.helm.node import relay
from tests.helm.sandbox import Names, Sandbox

HUB = "10.77.0.1"


def services(**variables):
    """As Compose resolves them for a user who has set only these variables."""
    command = [program("docker-compose"), "--env-file", os.devnull, "config", "--format=json"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    if result.returncode:
        raise FailedError(result.stderr)
    return json.loads(result.stdout)["services"]


class Engine(contextlib.ExitStack):
    """Its containers can be reached only from `inside(self.namespace)`."""

    def __init__(self, image, folder):
        """A named volume is the folder of that name in `folder`."""
        super().__init__()
        self._image, self._folder = image, folder
        self._names = Names(folder / "etc")
        self.addresses, self.containers = {}, {}
        with inside(), mock.patch.dict(os.environ, {network._INSIDE: "1"}):
            self.namespace = self.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115
            self._network = network.Network()

    def substitute(self, name, port, backend):
        """Sends the connections to that service's port to a server outside the private network."""
        with inside(self.namespace):
            listener = self.enter_context(socket.create_server((HUB, port)))
        threads = self.enter_context(ThreadPoolExecutor(16))

        def accept():
            with contextlib.suppress(OSError):  # The engine is stopping.
                while True:
                    threads.submit(relay, listener.accept()[0], backend)

        threads.submit(accept)
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        self._add_name(name, HUB)

    def start(self, name, service):
        assert service["read_only"]
        with inside(self.namespace):
            address, namespace = self._network.add_host(name)
        self._add_name(name, address)
        folders = {each["target"]: each["source"] for each in service["volumes"]}
        for path in [*service["tmpfs"], "/dev/shm"]:
            folders[path] = name + path.replace("/", "-")
        mounts = [(self._volume(source, path), path, False) for path, source in folders.items()]
        box = Sandbox(self._image, name, namespace, self._names, mounts, self._image.user)
        self.containers[name] = container = Container(box, service, self._folder / f"{name}.log")
        self.callback(lambda: print(f"--- {name}\n{container.log.read_text()[-3000:]}"))
        self.callback(sandbox.kill, container.started)

    def _add_name(self, name, address):
        self.addresses[name] = address
        self._names.publish([(address, name) for name, address in self.addresses.items()])

    def _volume(self, name, path):
        """As in Docker, it takes the owner and the mode of the image's folder at that path."""
        folder, own = self._folder / name, self._image.root / path.lstrip("/")
        folder.mkdir(exist_ok=True)
        if own.exists():
            os.chown(folder, own.stat().st_uid, own.stat().st_gid)
        folder.chmod(own.stat().st_mode if own.exists() else 0o1777)
        return folder


class Container:
    def __init__(self, box, service, log):
        self._box, self._service, self.log = box, service, log
        self._env = {key: value for key, value in service["environment"].items() if value}
        with open(log, "w") as output:
            self.started = box.start(
                [*box.image.entrypoint, *service["command"]], self._env, output
            )

    def is_healthy(self):
        assert self.started.poll() is None, f"{self._box.hostname} exited"
        kind, *command = self._service["healthcheck"]["test"]
        assert kind == "CMD"
        return self._box.start(command, self._env, subprocess.DEVNULL).wait() == 0

    def exposed_ports(self):
        """The TCP ports on which the container listens beyond loopback."""
        command = ["nsenter", f"--net={self._box.network}", "ss", "-Hltn"]
        lines = subprocess.check_output(command, text=True).splitlines()
        listeners = (line.split()[3].rpartition(":") for line in lines)
        loopback = "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"
        return {int(port) for host, _, port in listeners if host not in loopback}

    def stop(self):
        """Returns the exit code."""
        sandbox.main_process(self.started).terminate()
        return self.started.wait(60)
