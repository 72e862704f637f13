"""Real kvrelay processes, and an HTTP client for them."""

import contextlib
import itertools
import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from urllib.error import HTTPError

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import listen
from kvrelay_cli.http_client import call

KVRELAY = [sys.executable, "-m", "kvrelay_cli"]
# Each of pytest's processes has its own, below those that `kvrelay up` and the kernel choose from.
_SHARE = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8
_PORTS = list(range(10_000 + _SHARE, 18_000, 8))
random.shuffle(_PORTS)
_NEXT_PORT = itertools.cycle(_PORTS)


def wait_until(condition, timeout=60):
    """Returns the condition's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(pause := min(1.2 * pause, 0.1))  # Asking takes the cores from what is awaited.
    return value


def free_ports(count):
    """Not the same one again soon, since its first taker may not have bound it yet."""
    ports = []
    while len(ports) < count:
        with contextlib.suppress(StartupError), listen("127.0.0.1", port := next(_NEXT_PORT), ""):
            ports.append(port)
    return ports


class Process:
    def __init__(self, *arguments, env=None, prefix=()):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self.popen = subprocess.Popen(
            [*prefix, *KVRELAY, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    def output(self):
        with open(self._log.name, errors="replace") as log:
            return log.read()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.popen.terminate()
        try:
            self.popen.wait(30)
        finally:
            self.popen.kill()
            if failure:
                print(self.output())


class Client:
    def __init__(self, http_port, grpc_port=None, **access):
        self.url = f"{'https' if access.get('tls') else 'http'}://127.0.0.1:{http_port}"
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        self.access = access

    def request(self, path, body=None):
        """The status and the JSON body."""
        try:
            with call(self.url + path, body, timeout=200, **self.access) as response:
                return response.status, json.load(response)
        except HTTPError as error:
            with error:
                return error.code, json.load(error)

    def is_ready(self):
        with contextlib.suppress(OSError):
            return self.request("/ready")[0] == 200
        return False

    def complete(self, prompt, **options):
        status, body = self.request("/v1/completions", _completion(prompt, options))
        assert status == 200, body
        return body

    def choice(self, prompt, **options):
        return self.complete(prompt, **options)["choices"][0]

    def sdk(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def stream(self, prompt, **options):
        return self.events("/v1/completions", _completion(prompt, options))

    def events(self, path, body):
        """Yields each event. Closing the generator hangs up."""
        with call(self.url + path, body | {"stream": True}, 200, **self.access) as response:
            for line in response:
                if line == b"data: [DONE]\n":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line.removeprefix(b"data: "))
        raise AssertionError("the stream ended without [DONE]")

    def workers(self, role=None):
        return [w for w in self.request("/status")[1]["workers"] if role in (None, w["role"])]

    def total(self, counter, role=None):
        return sum(worker[counter] for worker in self.workers(role))

    def prompt_tokens(self, role=None):
        """Those of every attempt, whether they were computed or found."""
        return self.total("prompt_tokens_computed", role) + self.total("prompt_tokens_cached", role)

    def wait_until_idle(self):
        busy = ("running", "waiting", "kv_blocks_held")
        wait_until(lambda: not any(worker[name] for worker in self.workers() for name in busy))


def _completion(prompt, options):
    return {"prompt": prompt, "temperature": 0, "return_token_ids": True} | options


@contextlib.contextmanager
def up(
    model,
    *,
    encode=0,
    prefill=1,
    decode=1,
    prefill_args="",
    decode_args="",
    gateway_args="",
    env=None,
):
    """`kvrelay up`, once ready. Yields a client, which has the launcher as `process`."""
    http_port, grpc_port = free_ports(2)
    arguments = shlex.split(
        f"up --prefill {prefill} --decode {decode} --http-port {http_port} --grpc-port {grpc_port}"
    )
    arguments += ["--encode", encode, "--model", model, "--prefill-args", prefill_args]
    arguments += ["--decode-args", decode_args, "--gateway-args", gateway_args]
    with Process(*arguments, env={"KVRELAY_KV_TOKENS": "8192"} | (env or {})) as process:
        client = Client(http_port, grpc_port)
        client.process = process
        # The launcher makes a request of its own before it prints this, which no test should count.
        welcome = "kvrelay is ready"
        wait_until(lambda: welcome in process.output() or process.popen.poll() is not None, 200)
        assert client.is_ready()
        yield client


def transcript(events):
    """All that a stream's caller can see of each choice, in a form that compares exactly."""
    choices = {}
    for event in events:
        assert "error" not in event, event
        [piece] = event["choices"]
        seen = (piece["token_ids"], piece["text"], piece["logprobs"], piece["finish_reason"])
        choices.setdefault(piece["index"], []).append(seen)
    return choices
