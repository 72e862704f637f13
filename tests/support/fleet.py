"""Separate service processes that a test can kill, freeze, drain and start again."""

import multiprocessing.forkserver
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from tests.support.cluster import KVRELAY, Client, free_ports, wait_until
from tests.support.faulty import run_service

_FORK = multiprocessing.get_context("forkserver")
_PRELOAD = ["tests.support.faulty"]
_FORK.set_forkserver_preload(_PRELOAD)

# So that a busy machine fails no test. Those that are about these limits give their own.
PATIENT_WORKER = "--stall-seconds 600"
PATIENT_GATEWAY = "--worker-wait-seconds 200 --resume-wait-seconds 200"


def preload_program(*modules):
    """For a program that is run with -m, whose slow imports each service would otherwise repeat."""
    _FORK.set_forkserver_preload([*_PRELOAD, *modules])


class Service:
    def __init__(self, fleet, name, arguments, env=None, namespace=None):
        self.name, self._folder = name, fleet.folder
        self.worker = name.partition(".")[0]
        self._recipe = (name, arguments, fleet.folder, env or {}, namespace)
        self.start()

    def start(self):
        self.process = _FORK.Process(target=run_service, args=self._recipe)
        self.process.start()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def exit_code(self):
        wait_until(lambda: self.process.exitcode is not None)
        return self.process.exitcode

    def switch(self, fault):
        """Touch the file to turn the fault on; see faulty.py."""
        return Path(self._folder, f"{self.name}.{fault}")

    def output(self):
        return self.switch("log").read_text(errors="replace")


class Fleet:
    """Workers are named after their role, as `decode0`. `client` talks to the first gateway."""

    def __init__(self, model):
        multiprocessing.forkserver.ensure_running()  # It finds its preload in the current folder.
        self._model = str(model)
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = self._scratch.name
        self.services = {}
        self.addresses = {}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for service in self.services.values():
            service.process.kill()
            service.process.join()
        outputs = {name: service.output() for name, service in self.services.items()}
        self._scratch.cleanup()
        crashed = [name for name, output in outputs.items() if "Traceback" in output]
        for name in outputs if failure else crashed:
            print(f"--- {name}\n{outputs[name][-6000:]}")
        assert failure or not crashed

    def __getitem__(self, name):
        return self.services[name]

    def start_with(self, fault, *names):
        """For the switches that a service reads only as it starts."""
        for name in names:
            Path(self.folder, f"{name}.{fault}").touch()

    def add_worker(self, name, flags="", host="127.0.0.1", port=None, **placement):
        port = port or free_ports(1)[0]
        self.addresses[name] = f"{host}:{port}"
        command = f"{name.rstrip('-.0123456789')} --worker-id {name} --host {host} --port {port}"
        pool = "--media-cache-gib 0" if name.startswith("encode") else "--kv-tokens 4096"
        self._add(name, f"{command} --threads 1 {pool} {PATIENT_WORKER} {flags}", **placement)

    def add_hosts(self, name, nodes, flags="", hosts=None, own_flags=()):
        """One worker, whose other hosts are named `decode0.1` and on. The last is started first.

        `hosts` has an address and a placement for each, unless all are on loopback.
        """
        hosts = hosts or [("127.0.0.1", {})] * nodes
        port, meeting = free_ports(2)
        for node, (host, placement) in reversed(list(enumerate(hosts))):
            own = f"--nnodes {nodes} --node-rank {node} --dist-address {hosts[0][0]}:{meeting}"
            own += f" {flags} {dict(own_flags).get(node, '')}"
            self.add_worker(
                part := f"{name}.{node}" if node else name, own, host, port, **placement
            )
            if node:
                del self.addresses[part]

    def wait_for_end(self, name):
        """Returns each host's exit code, once they all have ended."""
        return [each.exit_code() for each in self.hosts_of(name)]

    def hosts_of(self, name):
        return [each for each in self.services.values() if each.worker == name]

    def add_gateway(self, name="gateway", flags="", wait=True, env=None, **access):
        """Returns its client, once every worker so far is ready."""
        http_port, grpc_port = free_ports(2)
        workers = (
            f"--workers {','.join(self.addresses.values())} --min-workers {len(self.addresses)}"
        )
        ports = f"--http-port {http_port} --grpc-port {grpc_port}"
        self._add(name, f"gateway {ports} {workers} {PATIENT_GATEWAY} {flags}", env=env)
        client = Client(http_port, grpc_port, **access)
        client.hold = Path(self.folder, "hold")
        wait_until(client.is_ready if wait else self[name].switch("log").exists)
        return client

    def start(
        self,
        prefill=1,
        decode=1,
        *,
        encode=0,
        encode_flags="",
        prefill_flags="",
        decode_flags="",
        gateway_flags="",
        **hosts,
    ):
        """`prefill_hosts` and `decode_hosts` give each worker of a role several."""
        for role, count, flags in (
            ("encode", encode, encode_flags),
            ("prefill", prefill, prefill_flags),
            ("decode", decode, decode_flags),
        ):
            for index in range(count):
                if (nodes := hosts.get(f"{role}_hosts", 1)) > 1:
                    self.add_hosts(f"{role}{index}", nodes, flags)
                else:
                    self.add_worker(f"{role}{index}", flags)
        self.client = self.add_gateway(flags=gateway_flags)
        return self.client

    def status(self, name):
        return next((worker for worker in self.client.workers() if worker["id"] == name), {})

    def wait_for(self, name, state):
        wait_until(lambda: self.status(name).get("state") == state)

    def cordon(self, name):
        subprocess.run([*KVRELAY, "cordon", self.addresses[name]], check=True, capture_output=True)
        self.wait_for(name, "draining")

    def restart(self, name):
        self.wait_for_end(name)
        for each in self.hosts_of(name):
            each.start()
        wait_until(lambda: self.status(name)["pid"] == self[name].process.pid)
        self.wait_for(name, "ready")

    def busy(self, role):
        """The worker of this role that has a request, once one has."""
        running = wait_until(lambda: [w["id"] for w in self.client.workers(role) if w["running"]])
        return self[running[0]]

    def _add(self, name, command, **placement):
        service, *flags = shlex.split(command)
        arguments = [service, "--model", self._model, *flags]
        self.services[name] = Service(self, name, arguments, **placement)
