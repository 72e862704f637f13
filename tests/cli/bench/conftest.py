import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from kvrelay_cli.main import main


class OtherServer:
    """Stands in for another OpenAI-compatible server. A test may replace `answer`."""

    def __init__(self):
        self.bodies = []
        self.keys = []
        self.open_streams = 0
        self.refusal = None

    async def answer(self, body):
        """Yields events, or bytes to send as they are."""
        for _ in range(body["max_tokens"]):
            yield {"choices": [{"text": "a"}]}
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        yield {"choices": [{"text": "", "finish_reason": "length"}], "usage": usage}
        yield b"data: [DONE]\n\n"

    async def models(self, request):
        return web.json_response({"data": [{"id": "other", "max_model_len": 1000}]})

    async def generate(self, request):
        self.bodies.append(body := await request.json())
        self.keys.append(request.headers.get("Authorization"))
        if self.refusal and (message := self.refusal(body)):
            return web.json_response({"error": {"message": message}}, status=400)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self.open_streams += 1
        try:
            async for event in self.answer(body):
                is_raw = isinstance(event, bytes)
                await response.write(event if is_raw else f"data: {json.dumps(event)}\n\n".encode())
                await asyncio.sleep(0)
        finally:
            self.open_streams -= 1
        return response


@pytest.fixture
async def other():
    server, app = OtherServer(), web.Application()
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/{route:(chat/)?completions}", server.generate)
    async with TestServer(app, host="127.0.0.1") as listening:
        server.url = f"http://127.0.0.1:{listening.port}"
        yield server


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command in an empty folder, on a thread so that `other` can answer it."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)

    async def run(words, exit_code=0):
        arguments = ["bench", *words.split()]
        result = await asyncio.to_thread(
            CliRunner().invoke, main, arguments, catch_exceptions=False
        )
        assert result.exit_code == exit_code, result.output
        return result.output

    return run
