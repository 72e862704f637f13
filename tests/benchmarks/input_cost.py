"""What large and hostile input costs the gateway, and the streams beside it."""

import asyncio
import itertools
import json
import statistics
import time

import aiohttp

from kvrelay.tasks import until
from kvrelay_cli.bench.results import Run
from tests.benchmarks import works

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = "The relay team ran on. "  # Six tokens.


def _said(count):
    return [{"role": "user", "content": "Hello there"}] * count


def _schema(properties):
    return {
        "properties": {f"p{n}": {"type": "string", "maxLength": 200 + n} for n in range(properties)}
    }


# Each takes 1 or 10. Without tokens to compute, the time is the gateway's own.
GROWING = {
    "prompt": lambda k: (COMPLETIONS, {"prompt": WORDS * 130 * k, "max_tokens": 0}),
    "messages": lambda k: (CHAT, {"messages": _said(100 * k), "max_tokens": 0}),
    "stop strings": lambda k: (
        COMPLETIONS,
        _answer(100) | {"stop": [f" {n}~" for n in range(6 * k)]},
    ),
    "output": lambda k: (COMPLETIONS, _answer(100 * k) | {"logprobs": 5, "stop": " ~"}),
}
REFUSED = {
    "body size": (COMPLETIONS, {"prompt": "a" * (17 << 20)}),
    "nesting": (COMPLETIONS, b"[" * 90_000),
    "5 million arrays": (COMPLETIONS, b"[" + b"[]," * 5_000_000),
    "10,001 messages": (CHAT, {"messages": _said(10_001)}),
    "300,000 messages": (CHAT, {"messages": _said(300_000)}),
    "images": (
        CHAT,
        {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "image_url", "image_url": {"url": "a" * 10**6}}] * 15,
                }
            ]
        },
    ),
    "prompts": (COMPLETIONS, {"prompt": ["a"] * 200_000}),
    "n": (COMPLETIONS, {"prompt": "a", "n": 10**9}),
    "stop strings": (COMPLETIONS, {"prompt": "a", "stop": ["a"] * 10**6}),
    "logprobs": (COMPLETIONS, {"prompt": "a", "logprobs": 10**6}),
    "schema size": (COMPLETIONS, {"prompt": "a", "guided_json": _schema(30_000)}),
}
NEIGHBOURS = {
    "nothing": None,
    "tokenizing 1 MB": ("/tokenize", {"prompt": WORDS * 45_000}),
    "a chat of 10,000 messages": ("/tokenize", {"messages": _said(10_000)}),
    "a slow grammar": (
        COMPLETIONS,
        {"prompt": "a", "max_tokens": 12, "guided_json": _schema(3000)},
    ),
}


def _answer(tokens):
    return {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def _encoded(path, body):
    return path, body if isinstance(body, bytes) else json.dumps(body).encode()


async def _post(http, path, data):
    started = time.perf_counter()
    async with http.post(path, data=data) as response:
        await response.read()
    return response.status, time.perf_counter() - started


async def growth(client):
    """The gateway's CPU time for ten times the size, over that for the usual size."""
    gateway, figures = client.server.service("gateway"), {}

    async def cost(request, repeats):
        before = sum(gateway.cpu_times()[:2])
        for _ in range(repeats):
            assert (await _post(http, *request))[0] == 200
        return (sum(gateway.cpu_times()[:2]) - before) / repeats

    async with aiohttp.ClientSession(client.server.url) as http:
        for name, make in GROWING.items():
            usual, large = (_encoded(*make(k)) for k in (1, 10))
            repeats = 1 if b"ignore_eos" in usual[1] else 20
            ratio = await cost(large, repeats) / await cost(usual, 4 * repeats)
            figures[f"Ten times the {name}, times the CPU"] = ratio
    return figures


async def refusals(client):
    gateway, figures = client.server.service("gateway"), {}
    for name, request in REFUSED.items():
        async with aiohttp.ClientSession(client.server.url) as http:
            status, seconds = await _post(http, *_encoded(*request))
        assert status in (400, 413), name
        figures[f"Refusing {name}, ms"] = 1000 * seconds
    return figures | {"Gateway after those, MB": gateway.memory_info().rss / 1e6}


async def neighbours(client):
    """A lone stream's gaps while another caller sends something heavy."""
    figures = {}
    for name, request in NEIGHBOURS.items():
        run, encoded = Run(), request and _encoded(*request)
        stream = asyncio.create_task(works.together(client, 1, 8, 300, into=run))
        await until(lambda run=run: run.results and len(run.results[0].events) > 10)
        async with aiohttp.ClientSession(client.server.url) as http:
            assert not encoded or (await _post(http, *encoded))[0] == 200, name
        await stream
        gaps = [
            later - earlier for earlier, later in itertools.pairwise(run.results[0].events[10:])
        ]
        figures[f"Longest gap beside {name}, ms"] = 1000 * max(gaps)
    return figures | {"A usual gap, ms": 1000 * statistics.median(gaps)}
