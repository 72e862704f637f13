"""Each work is one turn of one server, and returns its figures by name."""

import asyncio
import itertools
import statistics
from functools import partial

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import first_of, until
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.load import run_closed_loop, run_open_loop
from kvrelay_cli.bench.results import Run, Target
from kvrelay_cli.bench.search import search_rate
from kvrelay_cli.bench.summary import spread_ms, summarize

GOOD = Target(max_ttft_ms=4000, max_mean_gap_ms=50, attainment=0.9)
ARRIVING_PROMPTS, PAUSE_SECONDS = 3, 0.5


async def together(client, count, prompt_tokens, output_tokens, into=None):
    specs = workload.with_prompts([workload.Shape(0, prompt_tokens, output_tokens)] * count)
    run = await run_closed_loop(client, specs, count, into=into)
    return checked(client, run)


def checked(client, run):
    """A server's errors must never count as its slowness, nor short answers as its speed."""
    for result in run.results:
        if result.error or (result.completed and result.output_tokens != result.asked_tokens):
            problem = result.error or f"{result.output_tokens} tokens, not {result.asked_tokens}"
            raise StartupError(f"{client.server.name}: {problem}")
    return run


async def alone(client, prompt_tokens, output_tokens):
    [result] = (await together(client, 1, prompt_tokens, output_tokens)).results
    return result


def ttft(result):
    return result.first_token - result.due


async def warm_up(client):
    await together(client, 4, 40, 8)
    await alone(client, 40, 8)


async def prefill(client):
    return {"Prefill of 512, tokens/s": 512 / ttft(await alone(client, 512, 2))}


async def stream(client):
    return {"Lone stream, tokens/s": 1 / (await alone(client, 32, 96)).mean_gap}


async def long_context(client):
    result = await alone(client, 4096, 64)
    return {
        "Prefill of 4,096, tokens/s": 4096 / ttft(result),
        "Stream at 4,096, tokens/s": 1 / result.mean_gap,
    }


async def batch(client):
    run = await together(client, 16, 32, 128)
    return {"16 streams, tokens/s": summarize(run).output_tokens_per_second}


async def mixed(client, timelines):
    """Each prompt comes half a second after the last one ended, so a fast server gets no rest."""
    streams, prompts = Run(), []

    async def send_prompts():
        await until(lambda: streams.results and all(len(r.events) > 4 for r in streams.results))
        for _ in range(ARRIVING_PROMPTS):
            await asyncio.sleep(PAUSE_SECONDS)
            prompts.append(await alone(client, 1024, 2))

    await first_of(together(client, 4, 32, 2048, into=streams), send_prompts())
    await alone(client, 4, 2)  # It waits behind the streams that were just cut off.
    timelines[client.server.name] = streams.results, [prompt.due for prompt in prompts]
    pairs = (pair for result in streams.results for pair in itertools.pairwise(result.events))
    gaps = spread_ms(later - earlier for earlier, later in pairs if later > prompts[0].due)
    return {
        "4 streams while prompts arrive: gap p99, ms": gaps.p99,
        "Their longest gap, ms": gaps.max,
        "Those prompts' TTFT, ms": 1000 * statistics.median(map(ttft, prompts)),
    }


async def highest_rate(client, shapes_at, target):
    """Returns the rates between which the target is missed, and each rate's summary.

    It starts from a guess: the rate at which lone requests would keep the server busy.
    """
    points = []

    async def probe(rate):
        specs = workload.with_prompts(shapes_at(rate))
        run = checked(client, await run_open_loop(client, specs, give_up_on=target, skip_idle=True))
        await alone(client, 4, 2)
        points.append((rate, summary := summarize(run, target)))
        print(
            f"    {rate:.3g} requests/s: {'met' if summary.passed else 'missed'}", *summary.warnings
        )
        return summary

    sizes = ((shape.prompt_tokens, shape.output_tokens) for shape in shapes_at(1))
    typical = await alone(client, *(round(statistics.mean(n)) for n in zip(*sizes, strict=True)))
    return await search_rate(probe, 1 / (typical.ended - typical.due), resolution=0.2), points


async def goodput(client, shapes, curves):
    at_rate = partial(workload.at_rate, shapes)
    bracket, curves[client.server.name] = await highest_rate(client, at_rate, GOOD)
    return {
        "Goodput, requests/s": bracket.highest_passed,
        "Lowest rate that missed, requests/s": bracket.lowest_failed,
    }


async def short_ttft(client):
    times = [ttft(await alone(client, 8, 2)) for _ in range(9)]
    return {"TTFT of 8 tokens, ms": 1000 * statistics.median(times)}


async def second_token(client):
    result = await alone(client, 2000, 16)
    second, *later = (b - a for a, b in itertools.pairwise(result.events))
    return {
        "TTFT of 2,000 tokens, ms": 1000 * ttft(result),
        "Second gap beyond a normal one, ms": 1000 * (second - statistics.median(later)),
    }


async def around_prefill(client):
    """The part of a long prompt's TTFT that the noise in its steps does not hide."""
    [spec] = workload.with_prompts([workload.Shape(0, 2000, 2)])
    asked = {"max_tokens": 2, "ignore_eos": True, "return_timing": True}
    timing = client.server.plain_client().complete(spec.prompt, **asked)["timing"]
    [steps] = (stage["ms"] for stage in timing["stages"] if stage["name"] == "prefill")
    return {"TTFT of 2,000 outside its steps, ms": timing["ttft_ms"] - steps}


async def gateway_cost(client, streams, tokens):
    """The gateway's CPU time for each token, counted only while every stream is running."""
    run, gateway = Run(), client.server.service("gateway")
    load = asyncio.create_task(together(client, streams, 1, tokens, into=run))

    def sample():
        return sum(gateway.cpu_times()[:2]), sum(len(result.events) for result in run.results)

    def count(condition):
        return streams if load.done() else sum(map(condition, run.results))

    await until(lambda: count(lambda result: len(result.events) > 1) == streams)
    before = sample()
    await until(lambda: count(lambda result: len(result.events) >= tokens - 1))
    seconds, sent = (now - then for now, then in zip(sample(), before, strict=True))
    await load
    last_to_start = max(result.first_token for result in run.results)
    running = sum(result.events[-1] > last_to_start for result in run.results)
    cost = 1e6 * seconds / sent if sent and running == streams else None
    return {
        f"Gateway CPU a token, with {streams:,} open, µs": cost,
        f"Streams running at once, of {streams:,}": running,
    }
