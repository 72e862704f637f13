"""`kvrelay plan` beside real workers: python -m benchmarks.fleet.plan MODEL {cpu,timed}.

`kvrelay plan measure` fits the costs with its own requests, on the layout that `HARDWARE` names.
Each layout then takes each load, at the same arrival times in simulation and for real. Goodput is
the highest rate that meets the targets.

A shared machine's speed drifts between the fit and a run. So each figure is also planned again with
all costs scaled by one factor, which makes the run's steps take as long as they did.
"""

import argparse
import asyncio
import contextlib
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import works
from benchmarks.clusters import cluster, timed_cluster
from kvrelay.planning.costs import StepSums, step_terms
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.connect import connect
from kvrelay_cli.bench.load import run_open_loop
from kvrelay_cli.bench.results import Target
from kvrelay_cli.bench.summary import spread_ms
from kvrelay_cli.http_client import ClientSettings, ask_gateway
from kvrelay_cli.plan.kinds import StepSeconds, read_kinds
from kvrelay_cli.plan.trial import Deployment, Load, Pool, try_out
from tests.support.cluster import KVRELAY

REQUESTS, RATE_STEP = 100, 1.06
USUAL_LOAD = 0.7  # As a share of the planned goodput.
TTFT_TIMES, GAP_TIMES = 5, 3  # The targets, as multiples of what a lone request takes.


class Hardware(NamedTuple):
    start: Callable
    flags: str
    layouts: dict
    """Counts of prefill and decode workers, and those of the layout that gives their costs."""
    loads: list
    """Tokens of a prompt and of an answer."""


HARDWARE = {
    # Two workers share their two cores with the gateway and the load, which a lone one does not.
    "cpu": Hardware(
        cluster,
        "--threads 1 --kv-tokens 16384",
        {(1, 1): (0, 2), (0, 2): (1, 1), (0, 1): (0, 1)},
        [(300, 24), (100, 80)],
    ),
    "timed": Hardware(
        lambda model, workers: timed_cluster(model, "roofline", workers),
        "--kv-tokens 262144 --chunk-tokens 2048",
        dict.fromkeys([(1, 1), (2, 1), (0, 3)], (0, 1)),
        [(2000, 50), (600, 150)],
    ),
}


@contextlib.contextmanager
def serving(model, hardware, layout, gap_ms=100):
    prefill, decode = layout
    roles = ["prefill"] * prefill + [f"decode --target-gap-ms {gap_ms}"] * decode
    with hardware.start(model, [f"{role} {hardware.flags}" for role in roles]) as (port, *_):
        yield f"http://127.0.0.1:{port}"


def fitted_kind(model, hardware, layout):
    with serving(model, hardware, layout) as url, tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "costs.yaml")
        subprocess.run([*KVRELAY, "plan", "measure", "--url", url, "-o", path], check=True)
        [kind] = read_kinds(str(path)).values()
    print(kind.step_seconds, flush=True)
    return kind


class Trial(NamedTuple):
    attainment: float
    ttft_ms: float
    """At p90."""
    slowness: float = 1
    """The time that its steps took, over what the fitted costs say of them."""


def predicted(kind, layout, lengths, target, rate, slowness=1):
    costs = StepSeconds(**kind.costs.times(slowness)._asdict())
    kind = kind.model_copy(update={"step_seconds": costs})
    prefill, decode = (Pool("worker", kind, count) if count else None for count in layout)
    load = Load(workload.poisson(REQUESTS, *lengths, rate), rate, is_steady=False)
    outcome = try_out(Deployment(prefill, decode), load, target)
    return Trial(outcome.attainment, outcome.ttft_p90_ms)


def steps_so_far(url):
    workers = ask_gateway(ClientSettings(url=url))["workers"]
    return functools.reduce(StepSums.plus, (StepSums.of(**each["steps"]) for each in workers))


async def measured(kind, url, lengths, target, rate):
    specs = workload.with_prompts(workload.poisson(REQUESTS, *lengths, rate))
    async with connect(url) as client:
        await works.warm_up(client)
        before = steps_so_far(url)
        run = await run_open_loop(client, specs, skip_idle=True)
    assert all(each.completed for each in run.results)
    met = sum(target.met_by(each, run.ended) for each in run.results)
    steps = steps_so_far(url).plus(before, -1)
    slowness = steps.seconds / kind.costs.dot(steps.terms)
    return Trial(met / REQUESTS, spread_ms(map(works.ttft, run.results)).p90, slowness)


def goodput(attempt, target, rate):
    """Steps from this rate until the verdict changes. Returns the goodput, and the trial at it."""
    passed, failed = None, False
    while not (passed and failed):
        if (trial := attempt(rate)).attainment >= target.attainment:
            passed, rate = (rate, trial), rate * RATE_STEP
        else:
            failed, rate = True, rate / RATE_STEP
    return passed


def compare(kind, url, layout, lengths, gap_ms):
    target = Target(1000 * TTFT_TIMES * kind.prompt_seconds(lengths[0]), gap_ms)
    plan = functools.partial(predicted, kind, layout, lengths, target)

    def planned_goodput(slowness):
        return goodput(lambda rate: plan(rate, slowness), target, 1)[0]

    def run(rate):
        return asyncio.run(measured(kind, url, lengths, target, rate))

    def show_ttft(name, rate, trial):
        show(name, lambda slowness: plan(rate, slowness).ttft_ms, trial.ttft_ms, trial.slowness)

    real, trial = goodput(run, target, planned := planned_goodput(1))
    print(f"{layout[0]} prefill and {layout[1]} decode, {lengths[0]} in and {lengths[1]} out:")
    show("goodput, a second", planned_goodput, real, trial.slowness)
    show_ttft("p90 TTFT at that rate, ms", real, trial)
    usual = USUAL_LOAD * planned
    show_ttft(f"p90 TTFT at {USUAL_LOAD:.0%} of the planned rate, ms", usual, run(usual))


def show(name, plan_for, real, slowness):
    plan, scaled = plan_for(1), plan_for(slowness)
    print(
        f"  {name}: {plan:.4g} planned, {real:.4g} real ({plan / real - 1:+.0%}; "
        f"{scaled / real - 1:+.0%} with costs times {slowness:.2f})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("hardware", choices=HARDWARE, help="timed: devices that only take time")
    asked = parser.parse_args()
    model, hardware = asked.model, HARDWARE[asked.hardware]
    fitted = functools.cache(lambda layout: fitted_kind(model, hardware, layout))
    for layout, fitted_on in hardware.layouts.items():
        kind = fitted(fitted_on)
        gap_ms = round(1000 * GAP_TIMES * kind.costs.dot(step_terms([200], ())))
        with serving(model, hardware, layout, gap_ms) as url:
            for lengths in hardware.loads:
                compare(kind, url, layout, lengths, gap_ms)


if __name__ == "__main__":
    main()
