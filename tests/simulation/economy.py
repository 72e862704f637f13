"""The real balancer over a fleet that is only its step costs, in simulated time.

python -m tests.simulation.economy prints the goodput of each fixed division beside the balancer's.
"""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.runtime.keepalive import PERIOD_SECONDS
from kvrelay_gateway.cluster.balancer import Balancer
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

WORKERS, CHUNK, SEATS, POOL_TOKENS = 16, 256, 128, 60_000
MAX_TTFT, MAX_GAP = 8.0, 0.1  # In seconds.


class Costs(NamedTuple):
    """Of a step, in seconds."""

    fixed: float
    prompt_token: float
    stream: float


# SmolLM2-135M on one Skylake core, from `make bench ARGS="--only roles"`.
MEASURED = Costs(0.0263, 0.0031, 0.0033)


class Phase(NamedTuple):
    seconds: float
    prompt: int
    answer: int
    load: float
    """As a share of what the whole fleet could do, at its best division."""


PROMPTS_THEN_ANSWERS = [Phase(600, 600, 60, 0.7), Phase(600, 100, 400, 0.7)]


@dataclass(eq=False)
class Request:
    arrival: float
    prompt: int
    answer: int
    to_compute: int
    generated: int = 0
    first_token: float = 0


class Machine:
    def __init__(self, economy, role):
        self.economy, self.role, self.generation = economy, role, 0
        self.prompts, self.streams = deque(), []
        self.busy, self.switch_began = False, None
        self.pressure = pb.Pressure(fixed_step_seconds=economy.costs.fixed)

    @property
    def queued(self):
        return sum(request.to_compute for request in self.prompts)

    def take_role(self, role):
        if self.switch_began is None and role != self.role:
            self.switch_began = self.economy.now
            self.economy.tell_gateways(self)
            self.wake()

    def wake(self):
        if self.busy:
            return
        economy, costs = self.economy, self.economy.costs
        if self.switch_began is not None and not self.prompts:
            self._switch()
        if not (self.prompts or self.streams):
            return
        # A decode worker replays a resumed answer in what is left of the gap.
        most = CHUNK if self.role == pb.ROLE_PREFILL else 16
        tokens, streams = (
            min(self.prompts[0].to_compute, most) if self.prompts else 0,
            self.streams[:SEATS],
        )
        seconds = costs.fixed + costs.prompt_token * tokens + costs.stream * len(streams)
        self.busy = True
        economy.later(seconds, lambda: self._finish(tokens, streams, seconds))

    def _finish(self, tokens, streams, seconds):
        self.busy = False
        self.pressure.steps += 1
        self.pressure.step_seconds += seconds
        for request in streams:
            request.generated += 1
            if request.generated >= request.answer:
                self.streams.remove(request)
                self.economy.finish(request)
        if tokens:
            self.prompts[0].to_compute -= tokens
            if not self.prompts[0].to_compute:
                self._prompt_done(self.prompts.popleft())
        self.wake()

    def _prompt_done(self, request):
        if self.role == pb.ROLE_DECODE:
            self.streams.append(request)
            return
        request.first_token = request.first_token or self.economy.now
        request.to_compute = request.generated
        self.economy.send(request, pb.ROLE_DECODE)

    def _switch(self):
        """No cache is assumed, so its streams' prompts and answers are all computed again."""
        economy, streams, self.streams = self.economy, self.streams, []
        self.pressure.switch_seconds, self.switch_began = economy.now - self.switch_began, None
        self.pressure.switched_at_seconds = economy.now
        self.role = pb.ROLE_PREFILL + pb.ROLE_DECODE - self.role
        self.generation += 1
        economy.switches.append((economy.now, self.role))
        economy.tell_gateways(self)
        self.busy = True
        for request in streams:
            request.to_compute = request.prompt
            economy.send(request, pb.ROLE_PREFILL)
        self.busy = False

    def status(self):
        costs, pressure = self.economy.costs, self.pressure
        pressure.elapsed_seconds, pressure.streams = self.economy.now, len(self.streams)
        pressure.prompt_tokens = sum(request.prompt for request in self.streams)
        pressure.answer_tokens = sum(request.generated for request in self.streams)
        speed = CHUNK / (costs.fixed + CHUNK * costs.prompt_token)
        return pb.WorkerStatus(
            pressure=pressure, queued_tokens=self.queued, prompt_tokens_per_second=speed
        )


class Economy:
    def __init__(self, prefills, gateways=0, costs=MEASURED, workers=WORKERS):
        self.now, self.costs, self.switches, self.good = 0.0, costs, [], 0
        self._events, self._order = [], itertools.count()
        roles = [pb.ROLE_PREFILL] * prefills + [pb.ROLE_DECODE] * (workers - prefills)
        self.machines = [Machine(self, role) for role in roles]
        self.views = [
            {m: Worker(f"w{i:02}") for i, m in enumerate(self.machines)} for _ in range(gateways)
        ]
        for machine in self.machines:
            self.tell_gateways(machine)
        for index, view in enumerate(self.views):
            balancer = Balancer(view.values(), partial(self._take_role, index))
            self._tick(view, balancer, index * PERIOD_SECONDS / gateways)

    def run(self, phases, seed=0):
        """Returns the share of requests that met both targets."""
        rng, costs, start, count = random.Random(seed), self.costs, 0, 0
        for seconds, prompt, answer, load in phases:
            work = prompt * (costs.prompt_token + costs.fixed / CHUNK)
            work += answer * costs.stream / (1 - costs.fixed / MAX_GAP)
            arrival, start = start, start + seconds
            while (
                load
                and (arrival := arrival + rng.expovariate(load * len(self.machines) / work)) < start
            ):
                length, count = round(prompt * rng.uniform(0.5, 1.5)), count + 1
                request = Request(arrival, length, round(answer * rng.uniform(0.5, 1.5)), length)
                self.later(arrival, lambda request=request: self._admit(request))
        end = start + MAX_TTFT + 1.5 * answer * MAX_GAP
        while self._events and self._events[0][0] < end:
            self.now, _, happen = heapq.heappop(self._events)
            happen()
        return self.good / max(count, 1)

    def later(self, seconds, happen):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), happen))

    def _admit(self, request):
        """It turns away what would miss a target, or an overloaded division would serve no one."""
        costs, machines = self.costs, self.machines
        queues = [m.queued for m in machines if m.role == pb.ROLE_PREFILL]
        wait = (min(queues) + request.prompt) * (costs.prompt_token + 2 * costs.fixed / CHUNK)
        seats = int((MAX_GAP - costs.fixed) / costs.stream) * (len(machines) - len(queues))
        if wait < MAX_TTFT and sum(len(m.streams) for m in machines) < seats:
            self.send(request, pb.ROLE_PREFILL)

    def send(self, request, role):
        ready = [m for m in self.machines if m.role == role and m.switch_began is None]
        machine = min(
            ready,
            key=lambda m: m.queued if role == pb.ROLE_PREFILL else len(m.streams) + len(m.prompts),
        )
        (machine.prompts if request.to_compute else machine.streams).append(request)
        machine.wake()

    def finish(self, request):
        gap = (self.now - request.first_token) / request.answer
        self.good += request.first_token - request.arrival <= MAX_TTFT and gap <= MAX_GAP

    def tell_gateways(self, machine):
        """Each hears, and is heard, after a delay of its own."""
        sizes = {"max_sequences": SEATS, "block_size": 1, "kv_blocks_total": POOL_TOKENS}
        info = pb.WorkerInfo(
            role=machine.role, generation=machine.generation, target_gap_seconds=MAX_GAP, **sizes
        )
        state = (
            pb.Condition.STATE_READY
            if machine.switch_began is None
            else pb.Condition.STATE_SWITCHING
        )
        for index, view in enumerate(self.views):

            def hear(worker=view[machine]):
                worker.attach(info, lambda command: None)
                worker.state = state

            self.later(0.3 * index, hear)

    def _take_role(self, gateway, worker, role):
        [machine] = (each for each, seen in self.views[gateway].items() if seen is worker)
        self.later(0.3 * gateway, lambda: machine.take_role(role))

    def _tick(self, view, balancer, after=PERIOD_SECONDS):
        def tick():
            for machine, worker in view.items():
                worker.status = machine.status()
            balancer.tick()
            self._tick(view, balancer)

        self.later(after, tick)


def compare(costs=MEASURED, phases=PROMPTS_THEN_ANSWERS, divisions=range(1, WORKERS)):
    """The goodput of each fixed number of prefill workers, and the balancer's from half."""
    fixed = {prefills: Economy(prefills, 0, costs).run(phases) for prefills in divisions}
    balanced = Economy(WORKERS // 2, 2, costs)
    return fixed, balanced.run(phases), balanced.switches


if __name__ == "__main__":
    fixed, balanced, switches = compare()
    for prefills, share in fixed.items():
        print(f"{prefills} prefill and {WORKERS - prefills} decode: {share:.0%}")
    print(f"Balanced: {balanced:.0%}, with {len(switches)} switches")
