"""The servers under comparison. Those that were started here are frozen between their turns."""

import asyncio
import contextlib
import shlex
import subprocess
import tempfile
import time

import psutil

from kvrelay_cli.bench.connect import connect
from kvrelay_cli.http_client import call
from tests.support.cluster import KVRELAY, Client, free_ports, wait_until

START_SECONDS = 1200  # A peer may compile its model first.
THAW_SECONDS = 0.2  # For the timers that came due while it was frozen.


class Server:
    """`source` is a URL, or a command with {port} in it."""

    def __init__(self, name, source):
        self.name = name
        self.url = source
        self.start_seconds = None
        self._process = None
        self._family = []

    def __enter__(self):
        if "{port}" in self.url:
            self._start(self.url)
        return self

    def __exit__(self, *_):
        if processes := self.processes():
            self._signal(psutil.Process.resume)
            processes[0].terminate()
            for survivor in psutil.wait_procs(processes, timeout=15)[1]:
                survivor.kill()

    def processes(self):
        """The first is the command itself. Its children are remembered, in case it dies."""
        if self._process and self._process.poll() is None:
            self._family = [self._process, *self._process.children(recursive=True)]
        return [process for process in self._family if process.is_running()]

    def service(self, name):
        return next(process for process in self.processes() if name in process.cmdline())

    def plain_client(self):
        return Client(int(self.url.rpartition(":")[2]))

    @contextlib.asynccontextmanager
    async def turn(self):
        """Yields a client, which has this server as `server`."""
        self._signal(psutil.Process.resume)
        try:
            await asyncio.sleep(THAW_SECONDS)
            async with connect(self.url) as client:
                client.server = self
                yield client
        finally:
            self._signal(psutil.Process.suspend)

    def _start(self, command):
        [port] = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        started = time.perf_counter()
        with tempfile.TemporaryFile() as log:
            arguments = shlex.split(command.replace("{port}", str(port)))
            self._process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)
            try:
                wait_until(
                    lambda: self._process.poll() is not None or self._is_ready(), START_SECONDS
                )
            except BaseException:
                self.__exit__()
                raise
            if self._process.poll() is not None:
                log.seek(0)
                raise SystemExit(f"{self.name} exited:\n{log.read().decode()[-3000:]}")
        self.start_seconds = time.perf_counter() - started
        self._signal(psutil.Process.suspend)

    def _is_ready(self):
        time.sleep(0.08)  # Polling any faster would slow the start that is being timed.
        for path in ("/ready", "/v1/models"):  # A kvrelay lists its model before it can serve.
            try:
                with call(self.url + path):
                    return True
            except OSError as error:
                if getattr(error, "code", None) != 404:
                    break
        return False

    def _signal(self, send):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)


def ours(name, model, worker_flags="", *, encode=0, prefill=1, gateway_flags="", env=None):
    variables = ["env", *(f"{key}={value}" for key, value in env.items())] if env else []
    command = [*variables, *KVRELAY, "up", "--model", model, "--prefill", str(prefill)]
    command += ["--http-port", "{port}", "--grpc-port", "0", "--gateway-args", gateway_flags]
    command += ["--encode", str(encode), "--decode-args", worker_flags]
    command += ["--prefill-args", worker_flags] if prefill else []
    return Server(name, shlex.join(command))
