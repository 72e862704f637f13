"""Fits the costs of steps to what a running cluster's workers report, under a load if asked."""

import asyncio
import itertools
import re
import statistics
from collections import defaultdict
from functools import reduce
from typing import Any

from kvrelay.planning.costs import StepSums
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import first_of
from kvrelay_cli.bench.connect import connect
from kvrelay_cli.bench.load import run_closed_loop
from kvrelay_cli.bench.workload import Shape, with_prompts
from kvrelay_cli.http_client import ClientSettings, ask_gateway, gateway_url
from kvrelay_cli.plan.kinds import Kind, StepSeconds

LEAST_STEPS = 50
SHORT_PROMPT, LONG_PROMPT, ANSWER = 48, 8192, 64
HIGHEST_TOKEN = 200  # Every vocabulary has these.

Json = dict[str, Any]


def kinds_so_far(settings: ClientSettings) -> dict[str, Kind]:
    """From all that the workers have done since they started."""
    return _kinds(ask_gateway(settings), [])


async def kinds_under_load(settings: ClientSettings, seconds: float) -> dict[str, Kind]:
    """Each term of a step's cost is varied apart from the others, or a fit could not tell them."""
    before = _serving(ask_gateway(settings))
    if not (decodes := [each["capacity"] for each in before if each["role"] == "decode"]):
        raise StartupError("no decode worker is ready")
    context = min(each["capacity"]["max_context"] for each in before)
    seats, pool = (sum(each[name] for each in decodes) for name in ("max_sequences", "blocks"))
    pool_tokens = pool * decodes[0]["block_size"]
    url, access = gateway_url(settings), {"api_key": settings.api_key, "tls_ca": settings.tls_ca}
    async with connect(url, **access) as client:  # type: ignore[arg-type]

        async def load(streams: int, prompt: int, share: float) -> None:
            answer = min(ANSWER, context // 2)
            prompt = min(prompt, context - answer)
            streams = max(min(streams, seats, pool_tokens // (prompt + answer)), 1)

            async def stream(number: int) -> None:
                # Their first answers differ in length, so that they do not keep in step.
                for length in itertools.chain(
                    [2 + (answer - 2) * number // streams], itertools.repeat(answer)
                ):
                    specs = with_prompts([Shape(0, prompt, length)], max_token_id=HIGHEST_TOKEN)
                    [result] = (await run_closed_loop(client, specs, 1)).results
                    if result.error:
                        raise StartupError(f"a request failed: {result.error}")

            await first_of(asyncio.sleep(share * seconds), *map(stream, range(streams)))

        await load(len(decodes), SHORT_PROMPT, 0.1)
        await load(8 * len(decodes), SHORT_PROMPT, 0.15)
        # Sizes at which a good number of requests fit in the time, at the speed seen so far.
        speed = sum(
            each["prompt_tokens_per_second"] or 0 for each in _serving(ask_gateway(settings))
        )
        tokens = max(int(speed * seconds / 20), 8 * SHORT_PROMPT)
        await load(tokens // SHORT_PROMPT, SHORT_PROMPT, 0.2)
        await load(len(decodes), min(tokens // 2, LONG_PROMPT), 0.25)
        await load(8 * len(decodes), min(tokens // 8, LONG_PROMPT // 2), 0.3)
    return _kinds(ask_gateway(settings), before)


def _serving(status: Json) -> list[Json]:
    workers = [each for each in status["workers"] if each["role"] in ("prefill", "decode")]
    return [each for each in workers if each["state"] == "ready" and each.get("hardware")]


def _kinds(status: Json, before: list[Json]) -> dict[str, Kind]:
    """Like workers are one kind, whatever their roles. `before` is not counted."""
    earlier = {(each["id"], each["pid"]): StepSums.of(**each["steps"]) for each in before}
    alike = defaultdict[tuple[Any, ...], list[Json]](list)
    for each in _serving(status):
        alike[each["hardware"], each["numerics_id"], each["pipeline_parallel"]].append(each)
    links = [each["bytes_per_second"] for each in status["pairs"] if each["bytes_per_second"]]
    kinds: dict[str, Kind] = {}
    for workers in alike.values():
        rises = (
            StepSums.of(**each["steps"]).plus(
                earlier.get((each["id"], each["pid"]), StepSums()), -1
            )
            for each in workers
        )
        sums = reduce(StepSums.plus, rises)
        if sums.terms.stream_step + sums.terms.prompt_step >= LEAST_STEPS:
            name = re.sub(r"[^a-z0-9]+", "-", workers[0]["hardware"].lower()).strip("-")
            kinds[name + f"-{len(kinds)}" * (name in kinds)] = _kind(workers, sums, links)
    if not kinds:
        raise StartupError(
            f"no kind of worker has made {LEAST_STEPS} steps, so their cost is not known: "
            "run `kvrelay plan measure`, which loads them, or give it more --seconds"
        )
    return kinds


def _kind(workers: list[Json], sums: StepSums, links: list[float]) -> Kind:
    # Its sizes are decode's, where the pool matters most, but for the chunks of prompts.
    worker, prefill = (
        min(workers, key=lambda w: w["role"] != role) for role in ("decode", "prefill")
    )
    capacity, stages = worker["capacity"], worker["pipeline_parallel"]
    costs = sums.fit().through_stages(stages)
    devices, nodes = (
        int(worker["hardware"].split()[0]),
        len({r["node"] for r in worker["ranks"]}) or 1,
    )
    layout = {
        "tensorParallel": worker["tensor_parallel"],
        "pipelineParallel": stages,
        "expertParallel": worker["expert_parallel"],
        "nodes": nodes,
    }
    values: Json = {name: count for name, count in layout.items() if count > 1}
    if worker["device"].startswith("cuda"):
        values["resources"] = {"limits": {"nvidia.com/gpu": devices // nodes}}
    else:
        # Its memory limit is not known, and without one a pool would size itself by the node's.
        tokens = capacity["blocks"] // max(len(capacity["groups"]), 1) * capacity["block_size"]
        values |= {
            "resources": {"limits": {"cpu": devices // nodes}},
            "args": ["--kv-tokens", tokens],
        }
    return Kind(
        hardware=worker["hardware"],
        devices=devices,
        step_seconds=StepSeconds(
            **{name: float(f"{s:.4g}") for name, s in costs._asdict().items()}
        ),
        kv_blocks=capacity["blocks"],
        block_size=capacity["block_size"],
        block_bytes=capacity["block_bytes"],
        windows=[each["window"] for each in capacity["groups"]],
        state_blocks=capacity["state_blocks"],
        max_model_len=capacity["max_context"],
        max_num_seqs=capacity["max_sequences"],
        chunk_tokens=prefill["capacity"]["chunk_tokens"],
        values=values,
        **({"link_bytes_per_second": statistics.median(links)} if links else {}),
    )
