"""What the caches, the routing and the scheduling policies gain, and what they cost.

Each part yields a server's name and some of its figures.
"""

import contextlib
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import works
from benchmarks.servers import ours
from benchmarks.tables import FROM_DISK, HITS, NEXT_TURN, OURS, ROUTING, UPKEEP
from kvrelay.cache.specs import Capacity
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.load import run_open_loop
from kvrelay_cli.bench.summary import spread_ms
from kvrelay_cli.bench.trace import read_trace
from kvrelay_decode.scheduler import DecodeScheduler
from tests.support.routing import SimulatedFleet
from tests.support.symbolic import context_for, run_without_a_model

POOL_TOKENS = 16_384
POOL = f"--kv-tokens {POOL_TOKENS}"
# At a 32nd of its length, one of Mooncake's blocks is one of ours.
MOONCAKE_SCALE, ONE_CHAT_IN, LOAD = 1 / 32, 6, 0.7


def new_tokens(count):
    return random.choices(range(1000, 10_000), k=count)


@contextlib.asynccontextmanager
async def running(*servers):
    with contextlib.ExitStack() as stack:
        for server in servers:
            async with stack.enter_context(server).turn() as client:
                await works.warm_up(client)
        yield servers


def chat_of_2000_and_50(client):
    prompt = new_tokens(1800)
    answer = client.choice(prompt, max_tokens=200, ignore_eos=True)["token_ids"]
    return prompt + answer + new_tokens(50)


def warm_against_cold(client, prompt, figure):
    times = []
    for salt in (None, "cold"):
        began = time.perf_counter()
        events = client.stream(prompt, max_tokens=8, ignore_eos=True, cache_salt=salt)
        next(events)
        times.append(1000 * (time.perf_counter() - began))
        list(events)
    warm, cold = times
    return {figure: 100 * warm / cold, "That turn, ms": warm, "That turn cold, ms": cold}


async def chat(options):
    ways = {OURS: "", "local tail": "--local-prefill-tokens 128", "no pull-back": "--no-pull-back"}
    servers = [ours(name, options.model, POOL, gateway_flags=way) for name, way in ways.items()]
    async with running(*servers):
        for server in servers * options.rounds:
            async with server.turn():
                client = server.plain_client()
                yield server.name, warm_against_cold(client, chat_of_2000_and_50(client), NEXT_TURN)


async def disk(options):
    """Each run takes up a chat of the one before, whose files have left the system's cache."""
    with tempfile.TemporaryDirectory(dir=options.out) as folder:
        prompt = None
        for _ in range(options.rounds + 1):
            server = ours("from disk", options.model, f"{POOL} --kv-disk-dir {folder}")
            async with running(server), server.turn():
                _empty_page_cache(folder)
                if prompt:
                    yield server.name, warm_against_cold(server.plain_client(), prompt, FROM_DISK)
                prompt = chat_of_2000_and_50(server.plain_client())


async def mooncake(options):
    if not options.mooncake:
        print("  unavailable: it needs --mooncake")
        return
    # Every chat begins with the same block, so its second tells it apart.
    some = [s for s in read_trace(options.mooncake) if s.block_ids[:2][-1] % ONE_CHAT_IN == 1]
    scaled = workload.scaled(some, length=MOONCAKE_SCALE)
    shapes = [workload.clipped(shape, POOL_TOKENS) for shape in scaled]
    total, rate = sum(shape.prompt_tokens for shape in shapes), None
    best = DecodeScheduler(context_for(Capacity(2 * POOL_TOKENS // 16, 16, POOL_TOKENS, 1, 256)))
    for spec in workload.with_prompts(shapes):
        run_without_a_model(best, EngineRequest(spec.prompt, SamplingParams(1), cache_root=b"root"))
    yield "one cache", {"Hits, % of prompt tokens": 100 * best.context.prompt_tokens_cached / total}

    for name, routing in ((OURS, "ttft"), ("round-robin", "round-robin")):
        flags = f"--routing {routing} --no-pull-back"  # Or decode's cache would count too.
        server = ours(name, options.model, POOL, prefill=2, gateway_flags=flags)
        async with running(server), server.turn() as client:
            if not rate:
                [speed] = (await works.prefill(client)).values()
                rate = LOAD * speed * len(shapes) / total
            specs = workload.with_prompts(workload.at_rate(shapes, rate))
            run = works.checked(client, await run_open_loop(client, specs, skip_idle=True))
            hits = server.plain_client().total("prompt_tokens_cached", "prefill")
        ttfts = spread_ms(map(works.ttft, run.results))
        figures = {
            "Requests": len(specs),
            "Their rate, a second": rate,
            "Hits, % of prompt tokens": 100 * hits / total,
            HITS: 100 * hits / best.context.prompt_tokens_cached,
            "Their mean TTFT, ms": ttfts.mean,
            "Their median TTFT, ms": ttfts.p50,
            "Their TTFT p99, ms": ttfts.p99,
        }
        yield name, figures


async def policies(options):
    servers = [
        ours(f"--mixed-prefill {name}", options.model, f"{POOL} --mixed-prefill {name}", prefill=0)
        for name in ("skip", "shared", "32", "fair")
    ]
    async with running(*servers):
        for server in servers * options.rounds:
            async with server.turn() as client:
                yield server.name, await works.mixed(client, {})


async def upkeep(options):
    """The cache's cost where nothing is reused: end to end, and without the model's noise."""
    servers = ours(OURS, options.model, POOL), ours("", options.model, f"{POOL} --no-prefix-cache")
    async with running(*servers):
        for round_ in range(5 * options.rounds):
            seconds = {}
            for server in servers[:: (1, -1)[round_ % 2]]:
                async with server.turn() as client:
                    run = await works.together(client, 4, 512, 32)
                seconds[server] = run.ended - run.started
            cached, plain = (seconds[server] for server in servers)
            added = 4 * (_bookkeeping_seconds(b"root") - _bookkeeping_seconds(b""))
            share = {"Of that, keeping both pools' keys, %": 100 * 2 * added / plain}
            yield OURS, {UPKEEP: 100 * (cached / plain - 1)} | share


async def routing(options):
    """Every worker has a common system prompt, and 20 chats of its own."""
    fleet, common, chats = SimulatedFleet(500, 500), new_tokens(500), []
    for index in range(500 * 20):
        chats.append(common + new_tokens(1500))
        for role in ("prefill", "decode"):
            fleet.holds(f"{role}{index % 500}", chats[-1])
    for _ in range(options.rounds):
        times = []
        for _ in range(2000):
            prompt = random.choice(chats)[: random.choice([500, 2000])] + new_tokens(50)
            began = time.perf_counter()
            fleet.pair_for(prompt, keep=random.random() < 0.3)
            times.append(time.perf_counter() - began)
        figures = {ROUTING: 1000 * statistics.mean(times), "Its p99, ms": spread_ms(times).p99}
        yield OURS, figures


def _empty_page_cache(folder):
    os.sync()
    for path in Path(folder).glob("*/*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bookkeeping_seconds(root):
    scheduler = DecodeScheduler(context_for(Capacity(512, 16, 8192, 4, 256)))
    requests = [
        EngineRequest(new_tokens(512), SamplingParams(32), cache_root=root) for _ in range(100)
    ]
    began = time.process_time()
    for request in requests:
        run_without_a_model(scheduler, request)
    return (time.process_time() - began) / len(requests)


PARTS = {part.__name__: part for part in (chat, disk, mooncake, policies, upkeep, routing)}
