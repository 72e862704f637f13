"""What large and hostile input costs the gateway, and the streams beside it.

`make bench` runs `refusals`, `growth` and `neighbours`. The crowds need a long context, so they
have a model of their own, and a fresh gateway each:

    python -m benchmarks.input_cost [--source OTHER_CHECKOUT] [CROWD ...]
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import os
import random
import statistics
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import aiohttp
import grpc
import psutil
from transformers import AutoTokenizer

from benchmarks import works
from kvrelay.runtime.tasks import until
from kvrelay_cli.bench.results import Run
from kvrelay_proto.v1 import inference_pb2 as pb
from tests.support import cluster, models
from tests.support.templates import ADD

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

    async def cost(path, body, repeats):
        # Each has its own salt, or the gateway would find its tokens cached.
        requests = [_encoded(path, body | {"cache_salt": uuid.uuid4().hex}) for _ in range(repeats)]
        before = sum(gateway.cpu_times()[:2])
        for request in requests:
            assert (await _post(http, *request))[0] == 200
        return (sum(gateway.cpu_times()[:2]) - before) / repeats

    async with aiohttp.ClientSession(client.server.url) as http:
        for name, make in GROWING.items():
            usual, large = make(1), make(10)
            repeats = 1 if "ignore_eos" in usual[1] else 20
            ratio = await cost(*large, repeats) / await cost(*usual, 4 * repeats)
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


def _log(size):
    """About two tokens to three characters."""
    draw = random.Random(0).randrange
    line = "12:{:02}:{:02} INFO worker {} took {} ms for request {:x}\n"
    lines = (line.format(*map(draw, (60, 60, 999, 9999, 2**32))) for _ in range(size // 40))
    return "".join(lines)[:size]


def _chat(text, **fields):
    return CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": 0} | fields


def _over_grpc(text):
    return "grpc", pb.GenerateRequest(prompt=text, options={"max_tokens": 0}).SerializeToString()


def _plain(prompt):
    return COMPLETIONS, {"prompt": prompt, "max_tokens": 0}


# How many arrive together, and what. None has a token computed, so the cost is the gateway's own.
CROWDS = {
    "logs": lambda: (3, _chat(_log(4_000_000))),
    "chats": lambda: (20, _chat(WORDS * 21_500)),
    "texts": lambda: (100, _plain(WORDS * 16_667)),
    "ids": lambda: (100, _plain([1000 + n % 40_000 for n in range(100_000)])),
    "truncated": lambda: (3, _chat(_log(15_000_000), truncate_prompt_tokens=-1)),
    "flood": lambda: (100, _chat("\N{FOX FACE}" + _log(15_000_000))),
    "markers": lambda: (6, _chat("\N{FOX FACE}" + "<[" * 2_000_000)),
    "grpc-flood": lambda: (100, _over_grpc(_log(15_000_000))),
}


async def _send_together(client, count, path, data):
    async def send():
        if path != "grpc":
            async with http.post(path, data=io.BytesIO(data)) as response:
                return response.status
        call = channel.unary_stream("/kvrelay.v1.Inference/Generate")(data)
        with contextlib.suppress(grpc.RpcError):
            await call.read()
        return (await call.code()).name

    async with (
        aiohttp.ClientSession(client.url, connector=aiohttp.TCPConnector(limit=0)) as http,
        grpc.aio.insecure_channel(client.grpc_address) as channel,
    ):
        return Counter(await asyncio.gather(*(send() for _ in range(count))))


def _send(client, count, request):
    return asyncio.run(_send_together(client, count, *request))


async def crowd(client, gateway, sender, count, request):
    """Beside the crowd, which another process sends, run a stream and small chats with tools."""
    request, small = _encoded(*request), _encoded(*_chat("Hi", tools=[ADD]))
    waits, arrivals = [], []

    async def stream():
        async with http.post(COMPLETIONS, json=_answer(30_000) | {"stream": True}) as response:
            async for _ in response.content.iter_any():
                arrivals.append(time.perf_counter())

    async def ask_small():
        while True:
            await asyncio.sleep(0.2)
            status, seconds = await _post(http, *small)
            assert status == 200
            waits.append(seconds)
            if sent.done():
                return

    async with aiohttp.ClientSession(client.url) as http:
        await _post(http, *small)
        streaming = asyncio.create_task(stream())
        await until(lambda: len(arrivals) > 10)
        before, cpu = gateway.memory_info().rss, sum(gateway.cpu_times()[:2])
        first, started = len(arrivals) - 1, time.perf_counter()
        sent = asyncio.wrap_future(sender.submit(_send, client, count, request))
        asking = asyncio.create_task(ask_small())
        statuses, seconds = await sent, time.perf_counter() - started
        await asking
        streaming.cancel()
    gaps = (later - earlier for earlier, later in itertools.pairwise(arrivals[first:]))
    return {
        "statuses": dict(statuses),
        "seconds": round(seconds, 1),
        "CPU seconds": round(sum(gateway.cpu_times()[:2]) - cpu, 1),
        "MB before": round(before / 1e6),
        "MB at the peak": round(_peak_bytes(gateway) / 1e6),
        "slowest small chat, ms": round(1000 * max(waits)),
        "longest gap, ms": round(1000 * max(gaps)),
    }


def _peak_bytes(process):
    """With those of the processes that render its templates."""
    statuses = (
        Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children())
    )
    return 1024 * sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("crowds", nargs="*", default=CROWDS, help=", ".join(CROWDS))
    parser.add_argument("--source", type=Path, help="Another checkout, whose servers are measured.")
    options, env = parser.parse_args(), {}
    if options.source:
        folders = (
            "cli",
            "common",
            "kernels",
            "proto",
            *options.source.resolve().glob("services/*"),
        )
        env["PYTHONPATH"] = os.pathsep.join(
            str(options.source.resolve() / each) for each in folders
        )
    with ProcessPoolExecutor(1) as sender, tempfile.TemporaryDirectory() as model:
        sender.submit(int).result()  # It starts now, before there are threads or an event loop.
        sizes = {"vocab_size": 49_152, "max_position_embeddings": 131_072}
        models.random_model(**sizes).bfloat16().save_pretrained(model)
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(model)
        [port] = cluster.free_ports(1)
        worker = f"decode --model {model} --port {port} --threads 1 --kv-tokens 140000"
        with cluster.Process(*worker.split(), env=env):
            for name in options.crowds:
                ports = cluster.free_ports(2)
                flags = "--http-port {} --grpc-port {} --drain-seconds 1".format(*ports)
                command = f"gateway --model {model} --workers 127.0.0.1:{port} {flags}"
                with cluster.Process(*command.split(), env=env) as process:
                    client, gateway = cluster.Client(*ports), psutil.Process(process.popen.pid)
                    cluster.wait_until(client.is_ready, timeout=200)
                    figures = asyncio.run(crowd(client, gateway, sender, *CROWDS[name]()))
                    print(name, figures, flush=True)


if __name__ == "__main__":
    main()
