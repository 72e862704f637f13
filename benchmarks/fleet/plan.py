"""`kvrelay plan` beside real workers: python -m benchmarks.fleet.plan MODEL.

Costs are fitted once, by `kvrelay plan measure` on a lone worker, so that on two cores the gateway
and the load take no time from it. Each layout then takes each load, at the same arrival times in
simulation and for real. Goodput is the highest rate that meets the targets.
"""

import argparse
import asyncio
import contextlib
import subprocess
import tempfile
from pathlib import Path

from benchmarks import works
from kvrelay.planning.costs import step_terms
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.connect import connect
from kvrelay_cli.bench.load import run_open_loop
from kvrelay_cli.bench.results import Target
from kvrelay_cli.bench.summary import spread_ms
from kvrelay_cli.plan.kinds import read_kinds
from kvrelay_cli.plan.trial import Deployment, Load, Pool, try_out
from tests.support.cluster import KVRELAY
from tests.support.fleet import Fleet

LAYOUTS = [(1, 1), (0, 1), (0, 2)]  # Prefill and decode workers, of one core each.
LOADS = [(300, 24), (100, 80)]  # Tokens of a prompt and of an answer.
REQUESTS, RATE_STEP = 100, 1.06
USUAL_LOAD = 0.7  # As a share of the planned goodput.
TTFT_TIMES, GAP_TIMES = 5, 3  # The targets, as multiples of what a lone request takes.


@contextlib.contextmanager
def serving(model, prefill, decode, gap_ms=100):
    with Fleet(model) as fleet:
        names = [f"{role}{index}" for role in ("prefill", "decode") for index in range(2)]
        fleet.start_with("real_timing", "gateway", *names)
        pool = "--kv-tokens 16384"
        flags = {"prefill_flags": pool, "decode_flags": f"{pool} --target-gap-ms {gap_ms}"}
        yield fleet.start(prefill, decode, **flags).url


def fitted_kind(model):
    with serving(model, 0, 1) as url, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "costs.yaml")
        subprocess.run([*KVRELAY, "plan", "measure", "--url", url, "-o", path], check=True)
        print(path.read_text())
        [kind] = read_kinds(str(path)).values()
    return kind


def predicted(kind, layout, lengths, target, rate):
    prefill, decode = (Pool("worker", kind, count) if count else None for count in layout)
    load = Load(workload.poisson(REQUESTS, *lengths, rate), rate, is_steady=False)
    outcome = try_out(Deployment(prefill, decode), load, target)
    return outcome.attainment, outcome.ttft_p90_ms


async def measured(url, lengths, target, rate):
    specs = workload.with_prompts(workload.poisson(REQUESTS, *lengths, rate))
    async with connect(url) as client:
        await works.warm_up(client)
        run = await run_open_loop(client, specs, skip_idle=True)
    assert all(each.completed for each in run.results)
    met = sum(target.met_by(each, run.ended) for each in run.results)
    return met / REQUESTS, spread_ms(map(works.ttft, run.results)).p90


def goodput(trial, target, rate):
    """Steps from this rate until the verdict changes. Returns the goodput, and p90 TTFT at it."""
    passed, failed = None, False
    while not (passed and failed):
        attainment, ttft = trial(rate)
        if attainment >= target.attainment:
            passed, rate = (rate, ttft), rate * RATE_STEP
        else:
            failed, rate = True, rate / RATE_STEP
    return passed


def compare(kind, url, layout, lengths, gap_ms):
    alone = kind.costs.dot(step_terms((), [(0, lengths[0])]))
    target = Target(1000 * TTFT_TIMES * alone, gap_ms)
    plan, _ = goodput(lambda rate: predicted(kind, layout, lengths, target, rate), target, 1)
    real, ttft = goodput(
        lambda rate: asyncio.run(measured(url, lengths, target, rate)), target, plan
    )
    print(f"{layout[0]} prefill and {layout[1]} decode, {lengths[0]} in and {lengths[1]} out:")
    show("goodput, a second", plan, real)
    show("p90 TTFT at that rate, ms", predicted(kind, layout, lengths, target, real)[1], ttft)
    usual = lengths, target, USUAL_LOAD * plan
    ttfts = predicted(kind, layout, *usual)[1], asyncio.run(measured(url, *usual))[1]
    show(f"p90 TTFT at {USUAL_LOAD:.0%} of the planned rate, ms", *ttfts)


def show(name, plan, real):
    print(f"  {name}: {plan:.4g} planned, {real:.4g} real ({plan / real - 1:+.0%})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    kind = fitted_kind(model)
    gap_ms = round(1000 * GAP_TIMES * kind.costs.dot(step_terms([200], ())))
    for layout in LAYOUTS:
        with serving(model, *layout, gap_ms) as url:
            for lengths in LOADS:
                compare(kind, url, layout, lengths, gap_ms)


if __name__ == "__main__":
    main()
