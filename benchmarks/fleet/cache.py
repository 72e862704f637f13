"""Four workers' caches as one: python -m benchmarks.fleet.cache MOONCAKE_TRACE [--model MODEL].

Answers have one token, so only prefill's caches count. With no model the workers are simulated
H100s, and take the whole trace. With one they are real, and take a part of it at a smaller scale.
"""

import argparse
import asyncio
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks import reuse, works
from benchmarks.fleet import H100
from benchmarks.servers import ours
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.load import run_open_loop
from kvrelay_cli.bench.summary import spread_ms
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.plan.fleet import Fleet, QuietDecodeRole
from kvrelay_gateway.routing.router import RoutingConfig
from kvrelay_prefill.role import PrefillRole
from tests.support.fleet import Fleet as Processes

WORKERS, POOL_TOKENS, LOAD = 4, 8192, 0.7
WAYS = {"pulling": "", "not pulling": "--no-pull-back"}


def simulate(shapes, kind, workers, coarser, pulls=True):
    """Returns the tokens that were hits, those that each worker computed, and the TTFTs."""
    fleet = Fleet(coarser=coarser, rules=RoutingConfig(pull_back=pulls))
    prefills = [fleet.add(PrefillRole, kind).context.scheduling for _ in range(workers)]
    fleet.add(QuietDecodeRole, kind)
    fleet.send(shapes)
    fleet.clock.run_until(shapes[-1].due + 60)
    assert all(each.completed for each in fleet.results)
    hits = sum(each.prompt_tokens_cached for each in prefills)
    return hits, [each.prompt_tokens_computed for each in prefills], map(works.ttft, fleet.results)


def one_cache(shapes, kind, coarser):
    """The hits of one worker that has all the blocks, and no queue."""
    instant = kind.step_seconds.model_validate({"prompt_step": 1e-9})
    whole = kind.model_copy(update={"kv_blocks": WORKERS * kind.kv_blocks, "step_seconds": instant})
    return simulate(shapes, whole, 1, coarser)[0]


def report(name, best, hits, loads, ttfts):
    busiest, ttft = max(loads) / statistics.mean(loads), spread_ms(ttfts)
    print(
        f"{name}: {hits / best:.1%} of one cache's hits; the busiest worker has {busiest:.2f}x the "
        f"mean load; TTFT {ttft.mean:.0f} ms, and {ttft.p90:.0f} at p90",
        flush=True,
    )


def simulated(trace):
    for name, blocks in (("an H100's pool", H100.kv_blocks), ("8 times that", 8 * H100.kv_blocks)):
        kind = H100.model_copy(update={"kv_blocks": blocks})
        best = one_cache(trace, kind, 32)
        print(f"With {name}, one cache hits {best / sum(s.prompt_tokens for s in trace):.1%}.")
        for way in WAYS:
            report(way, best, *simulate(trace, kind, WORKERS, 32, pulls=not WAYS[way]))


async def real(trace, model):
    some = [s for s in trace if s.block_ids[:2][-1] % reuse.ONE_CHAT_IN == 1]
    scaled = workload.scaled(some, length=reuse.MOONCAKE_SCALE)
    shapes = [workload.clipped(shape, POOL_TOKENS) for shape in scaled]
    total, rate = sum(shape.prompt_tokens for shape in shapes), None
    best = one_cache(shapes, H100.model_copy(update={"kv_blocks": POOL_TOKENS // 16}), 1)
    print(f"Of {len(shapes)} requests' tokens, one cache hits {best / total:.1%}.")
    for way, flags in WAYS.items():
        server = ours(
            way, model, f"--kv-tokens {POOL_TOKENS}", prefill=WORKERS, gateway_flags=flags
        )
        async with reuse.running(server), server.turn() as client:
            if not rate:
                [speed] = (await works.prefill(client)).values()
                rate = LOAD * speed * len(shapes) / total
            before = server.plain_client().workers("prefill")
            specs = workload.with_prompts(workload.at_rate(shapes, rate))
            run = works.checked(client, await run_open_loop(client, specs, skip_idle=True))
            after = server.plain_client().workers("prefill")
        hits, loads = (
            [now[name] - then[name] for now, then in zip(after, before, strict=True)]
            for name in ("prompt_tokens_cached", "prompt_tokens_computed")
        )
        report(way, best, sum(hits), loads, map(works.ttft, run.results))


def newcomer(model, way, rounds=3):
    """A worker that has just started gets a prompt of which a cordoned one has 2,000 tokens."""
    with Processes(model) as fleet:
        fleet.start_with("real_timing", "decode0", "decode1")
        fleet.add_worker("decode0", "--kv-tokens 16384 --drain-seconds 0")
        first, prompts = fleet.add_gateway("first"), [reuse.new_tokens(2000) for _ in range(rounds)]
        for prompt in prompts:
            first.complete(prompt, max_tokens=1)
        fleet.add_worker("decode1", "--kv-tokens 16384")
        fleet.client = fleet.add_gateway(flags=WAYS[way])
        fleet.cordon("decode0")
        for prompt in prompts:
            figures = reuse.warm_against_cold(fleet.client, prompt + reuse.new_tokens(50), "%")
            print(
                "A new worker, {}: {:.1f}% of the cold time, {:.0f} ms for {:.0f}".format(
                    way, *figures.values()
                )
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model")
    asked = parser.parse_args()
    trace = [replace(each, output_tokens=1) for each in read_trace(asked.trace)]
    if asked.model:
        for way in WAYS:
            newcomer(asked.model, way)
        asyncio.run(real(trace, asked.model))
    else:
        simulated(trace)


if __name__ == "__main__":
    main()
