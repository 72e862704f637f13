"""How tenants share a cluster that is flooded through two gateways.

It measures the cluster's capacity first. Then one tenant sends five times that beside a light one,
and then two tenants of unlike weights both do.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import Counter

import aiohttp
import uvloop

from tests.support.cluster import Client, Process, free_ports, up, wait_until

WEIGHTS = {"flood": 1, "light": 1, "three": 3, "one": 1}
CHUNK_TOKENS = 256


class Load:
    def __init__(self, session, urls, prompt_tokens, answer_tokens):
        self._session, self._urls, self._rng = session, itertools.cycle(urls), random.Random(0)
        self._prompt_tokens, self._answer_tokens = prompt_tokens, answer_tokens
        self.tokens, self.refused = Counter(), Counter()

    async def ask(self, tenant, prompt_tokens=None):
        """Returns the TTFT, or None after a refusal. No prompt is sent twice."""
        length = prompt_tokens or round(self._prompt_tokens * self._rng.uniform(0.5, 1.5))
        body = {"prompt": self._rng.choices(range(100, 20_000), k=length), "stream": True}
        body |= {"max_tokens": self._answer_tokens, "ignore_eos": True}
        began, first, headers = time.monotonic(), None, {"Authorization": f"Bearer {tenant}"}
        url = f"{next(self._urls)}/v1/completions"
        async with self._session.post(url, json=body, headers=headers) as response:
            self.refused[tenant] += response.status == 429
            async for line in response.content:
                if line.startswith(b'data: {"error"'):  # It was refused after its stream began.
                    self.refused[tenant] += 1
                elif line.startswith(b"data: {"):
                    self.tokens[tenant] += 1 if first else 1 + length
                    first = first or time.monotonic()
        return first and first - began

    async def flood(self, tenant, rate):
        async with asyncio.TaskGroup() as requests:
            while True:
                requests.create_task(self.ask(tenant))
                await asyncio.sleep(self._rng.expovariate(rate))

    async def p95(self, tenant, prompt_tokens, count):
        ttfts = []
        for _ in range(count):
            await asyncio.sleep(self._rng.uniform(0, 0.3))
            ttfts.append(await self.ask(tenant, prompt_tokens) or float("inf"))
        return statistics.quantiles(ttfts, n=20, method="inclusive")[-1]


async def measure(clients, options):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        load = Load(session, [each.url for each in clients], options.prompt, options.answer)
        began = time.monotonic()
        await asyncio.gather(*(load.ask("flood") for _ in range(4 * options.seats)))
        capacity = 4 * options.seats / (time.monotonic() - began)
        chunk = statistics.median([await load.ask("light", CHUNK_TOKENS) for _ in range(3)])
        idle = await load.p95("light", options.light_prompt, options.requests // 3)
        print(f"capacity {capacity:.2f} requests/s, chunk {chunk:.2f} s, idle p95 {idle:.2f} s")

        flooding = asyncio.create_task(load.flood("flood", 5 * capacity))
        await asyncio.sleep(options.settling)
        loaded = await load.p95("light", options.light_prompt, options.requests)
        flooding.cancel()
        bound = 2 * idle + chunk
        print(f"beside a flood: p95 {loaded:.2f} s, {loaded / bound:.2f} of 2 x idle + a chunk")
        print(f"refused: {dict(load.refused)}", flush=True)

        floods = [asyncio.create_task(load.flood(name, 5 * capacity)) for name in ("three", "one")]
        await asyncio.sleep(options.settling)
        load.tokens.clear()
        await asyncio.sleep(options.seconds)
        three, one = load.tokens["three"], load.tokens["one"]
        print(f"weights 3 and 1: {three} and {one} tokens, {three / (three + one):.1%} for 75%")
        for each in floods:
            each.cancel()
        await asyncio.wait([flooding, *floods])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=128, help="mean tokens of a flood's")
    parser.add_argument("--light-prompt", type=int, default=64)
    parser.add_argument("--answer", type=int, default=8)
    parser.add_argument("--seats", type=int, default=8, help="the decode worker's")
    parser.add_argument("--requests", type=int, default=40, help="of the light tenant")
    parser.add_argument("--settling", type=float, default=10, help="seconds")
    parser.add_argument("--seconds", type=float, default=60, help="of two floods")
    options = parser.parse_args()
    tenants = [{"name": n, "keys": [n], "weight": w, "admin": True} for n, w in WEIGHTS.items()]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"tenants": tenants}, file)
        file.flush()
        env = {"KVRELAY_TENANTS_FILE": file.name, "KVRELAY_KV_TOKENS": "32768"}
        flags = f"--threads 1 --chunk-tokens {CHUNK_TOKENS} --max-waiting 128"
        seats = f"{flags} --max-num-seqs {options.seats}"
        with up(options.model, prefill_args=flags, decode_args=seats, env=env) as first:
            first.access["api_key"] = "light"
            workers = ",".join(each["address"] for each in first.workers())
            http, grpc = free_ports(2)
            own = "--workers", workers, "--min-workers", 2, "--http-port", http, "--grpc-port", grpc
            with Process("gateway", "--model", options.model, *own, env=env):
                wait_until((second := Client(http)).is_ready)
                uvloop.run(measure([first, second], options))


if __name__ == "__main__":
    main()
