"""Autoscaling over a simulated day: python -m benchmarks.fleet.day [metric thresholds hindsight].

The rate swings tenfold, and around noon prompts become four times as long. The autoscaler follows
Kubernetes' default rules, and a worker is paid for from two minutes before it serves.
"""

import argparse
import collections
import math
import random
import statistics
import sys

from benchmarks.fleet import H100
from kvrelay.runtime.keepalive import PERIOD_SECONDS
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.results import Target
from kvrelay_cli.plan.fleet import Fleet, QuietDecodeRole
from kvrelay_cli.plan.kinds import StepSeconds
from kvrelay_cli.plan.search import Search
from kvrelay_cli.plan.trial import Load
from kvrelay_gateway.cluster.demand import Demand
from kvrelay_prefill.role import PrefillRole

# About an 8B model on a CPU server. A day of a GPU's steps would take hours to simulate.
COSTS = StepSeconds(
    stream_step=0.1,
    prompt_step=0.02,
    prompt_token=0.002,
    prompt_context=1e-7,
    stream=0.008,
    stream_context=2e-6,
)
KIND = H100.model_copy(
    update={"step_seconds": COSTS, "kv_blocks": 4096, "max_model_len": 8192, "chunk_tokens": 512}
)
TARGET = Target(max_ttft_ms=10_000, max_mean_gap_ms=250)
LOWEST_RATE, SWING, PROMPTS, ANSWER = 0.35, 10, (500, 2000), 200
START_SECONDS, SYNC_SECONDS, STABLE_SECONDS, TOLERANCE, MOST_WORKERS = 120, 15, 300, 0.1, 64
WINDOW_SECONDS = 300  # The targets are met in a window if 90% of its requests meet them.
THRESHOLDS = {PrefillRole: 2048, QuietDecodeRole: 0.7}


def rate_at(time_of_day):
    """The day runs from 0 to 1."""
    return LOWEST_RATE * (1 + (SWING - 1) * math.sin(math.pi * time_of_day) ** 2)


def shape_at(time_of_day, due, draw):
    """The change of prompts takes an hour."""
    prompt = PROMPTS[draw.random() < 24 * (time_of_day - 0.5) + 0.5]
    return workload.Shape(due, *(round(n * draw.uniform(0.5, 1.5)) for n in (prompt, ANSWER)))


def arrivals(seconds, draw):
    due = 0
    while (due := due + draw.expovariate(rate_at(due / seconds))) < seconds:
        yield shape_at(due / seconds, due, draw)


class Autoscaler:
    def __init__(self, fleet, role, replicas):
        self._fleet, self.role, self._starting = fleet, role, []
        self.ready = [fleet.add(role, KIND) for _ in range(replicas)]
        self._wishes = collections.deque([replicas], STABLE_SECONDS // SYNC_SECONDS)

    @property
    def replicas(self):
        return len(self.ready) + len(self._starting)

    @property
    def starting(self):
        return len(self._starting)

    def sync(self, wanted):
        now, replicas = self._fleet.clock.time(), self.replicas
        is_near = abs(wanted / replicas - 1) <= TOLERANCE
        self._wishes.append(replicas if is_near else min(max(math.ceil(wanted), 1), MOST_WORKERS))
        most = max(2 * replicas, replicas + 4)
        count = min(max(self._wishes[-1], min(replicas, max(self._wishes))), most)
        self._starting += [now + START_SECONDS] * (count - replicas)
        while self.replicas > count and self._starting:
            self._starting.pop()
        while self.replicas > count:
            lifecycle = self.ready.pop().lifecycle
            lifecycle.shutting_down = True
            lifecycle.cordon()
        while self._starting and self._starting[0] <= now:
            self._starting.pop(0)
            self.ready.append(self._fleet.add(self.role, KIND))

    def by_thresholds(self):
        statuses = [(each.status(), each.info.kv_blocks_total) for each in self.ready]
        if self.role is PrefillRole:
            return sum(status.queued_tokens for status, _ in statuses) / THRESHOLDS[self.role]
        return sum(s.kv_blocks_held / total for s, total in statuses) / THRESHOLDS[self.role]


def follow(policy, seconds, seed):
    """Returns the share of windows that met the targets, of requests, and the mean workers."""
    fleet = Fleet(TARGET.max_mean_gap_ms / 1000, coarser=8)
    scalers = [Autoscaler(fleet, role, 2) for role in THRESHOLDS]
    demand = Demand(fleet.gateways[0].router.workers.values(), TARGET.max_ttft_ms / 1000)
    fleet.send(arrivals(seconds, random.Random(seed)))
    paid = []
    for period in range(1, int(seconds / PERIOD_SECONDS)):
        fleet.clock.run_until(period * PERIOD_SECONDS)
        demand.tick()
        if not fleet.clock.time() % SYNC_SECONDS:
            needed = {role: count for (role, _), count in demand.needed().items()}
            for each in scalers:
                each.sync(needed[each.role.kind] if policy == "metric" else each.by_thresholds())
            paid.append(len(fleet.workers) + sum(each.starting for each in scalers))
    windows, late = collections.defaultdict(list), collections.Counter()
    first_token = Target(TARGET.max_ttft_ms)
    for result in fleet.results:
        if (met := TARGET.met_by(result, seconds)) is not None:
            windows[window := result.due // WINDOW_SECONDS].append(met)
            late[window] += not first_token.met_by(result, seconds)
    for window, met in windows.items():
        if statistics.mean(met) < TARGET.attainment:
            hour = window * WINDOW_SECONDS / 3600
            missed = f"{met.count(False)} of {len(met)} missed, {late[window]} by their first token"
            print(f"  from {hour:.2f} h, {missed}", file=sys.stderr)
    in_time = statistics.mean(statistics.mean(w) >= TARGET.attainment for w in windows.values())
    requests = statistics.mean(met for window in windows.values() for met in window)
    return in_time, requests, statistics.mean(paid)


def hindsight(parts=24):
    """The mean of the fewest workers that serve each part's load, with no time to start."""
    draw, counts = random.Random(0), []
    for middle in ((part + 0.5) / parts for part in range(parts)):
        shapes = workload.poisson(1000, 1, 1, rate := rate_at(middle))
        load = Load([shape_at(middle, each.due, draw) for each in shapes], rate, is_steady=True)
        found = Search({"cpu": KIND}, load, TARGET).split()
        counts.append(sum(each.workers for each in found.deployment.pools))
    return statistics.mean(counts), counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hindsight", "metric", "thresholds"])
    parser.add_argument("--hours", type=float, default=24, help="into which the day is squeezed")
    parser.add_argument("--seed", type=int, default=1, help="the metric's margins were chosen on 0")
    asked = parser.parse_args()
    for part in asked.parts:
        if part == "hindsight":
            print("hindsight: {:.2f} workers, hour by hour {}".format(*hindsight()), flush=True)
        else:
            figures = follow(part, 3600 * asked.hours, asked.seed)
            line = "{}: on target {:.1%} of the time, for {:.1%} of requests, with {:.2f} workers"
            print(line.format(part, *figures), flush=True)


if __name__ == "__main__":
    main()
