import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from kvrelay_cli.batch import gateway
from kvrelay_cli.main import main
from tests.support.cluster import Process


class Files:
    """The two files of a batch, in the current folder."""

    input, output = Path("in.jsonl"), Path("out.jsonl")

    @staticmethod
    def line(custom_id, url="/v1/completions", **body):
        body = body or {"prompt": custom_id}
        fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
        return json.dumps(fields, ensure_ascii=False)

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines), errors="surrogateescape")

    def ask(self, custom_ids):
        self.write(*map(self.line, custom_ids))

    def results(self):
        return list(map(json.loads, self.output.read_bytes().splitlines()))

    def answered(self):
        return sorted(each["custom_id"] for each in self.results() if not each["error"])


class FakeGateway:
    """Answers with the body that it was sent. A test may set `fail` to answer otherwise."""

    def __init__(self):
        self.bodies = []
        self.app = web.Application(client_max_size=1 << 24)
        self.app.router.add_get("/v1/models", self.models)
        self.app.router.add_post("/v1/{route:.*}", self.generate)

    async def fail(self, request, body):
        return None

    async def models(self, request):
        return web.json_response({"data": []})

    async def generate(self, request):
        self.bodies.append(body := await request.json())
        failure = await self.fail(request, body)
        return web.json_response(body) if failure is None else failure

    def prompts(self):
        return sorted(body["prompt"] for body in self.bodies)


@pytest.fixture
def files(monkeypatch, tmp_path):
    (tmp_path / "batch").mkdir()
    monkeypatch.chdir(tmp_path / "batch")
    return Files()


@pytest.fixture
async def fake():
    server = FakeGateway()
    async with TestServer(server.app, host="127.0.0.1") as listening:
        server.url = f"http://127.0.0.1:{listening.port}"
        yield server


@pytest.fixture
def batch(files, fake, monkeypatch):
    """Runs the command on a thread, so that `fake` can answer it. A later flag overrides these."""
    monkeypatch.setattr(gateway, "FIRST_PAUSE_SECONDS", 0.01)

    async def run(flags="", exit_code=0):
        words = f"batch -i {files.input} -o {files.output} --url {fake.url} {flags}"
        result = await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output

    return run


@pytest.fixture
def start_batch(files):
    """Starts the command as a process of its own."""

    def start(url, *flags, env=None):
        paths = "-i", files.input, "-o", files.output
        return Process("batch", *paths, "--url", url, *flags, env=env)

    return start
