"""What a large fleet costs a gateway: python -m benchmarks.fleet.scale [--model MODEL].

With no model, all gateways and workers run in simulated time, and one gateway's part is replayed.
With one, which gives only its tokenizer, real gateways hold real connections to light workers. Then
one gateway has the load, and the others' streams are only reported by the workers.
"""

import argparse
import contextlib
import gc
import statistics
import time

from benchmarks import busy_device
from benchmarks.clusters import gateway, running
from benchmarks.fleet import H100
from benchmarks.fleet.replay import Recording
from kvrelay.runtime.keepalive import MOST_IDLE_PERIODS, PERIOD_SECONDS
from kvrelay_cli.bench import workload
from kvrelay_cli.plan.fleet import Fleet
from kvrelay_decode.role import DecodeRole
from kvrelay_prefill.role import PrefillRole
from tests.support.cluster import free_ports

STREAMS_A_WORKER, PROMPT_TOKENS, ANSWER_TOKENS = 32, 256, 50
# So that an answer lasts as long as a real one, with fewer steps to simulate.
STEP_SECONDS, REAL_STEP_SECONDS = 0.25, 0.02
REPLAYS = 9
IDLE_SECONDS = MOST_IDLE_PERIODS * PERIOD_SECONDS  # Between an idle stream's keepalives.
COSTS = H100.step_seconds.model_copy(update={"stream_step": STEP_SECONDS})
KIND = H100.model_copy(update={"kv_blocks": 4096, "max_model_len": 2048, "step_seconds": COSTS})


def simulate(workers, gateways, seconds):
    """Half of the workers decode, or the only one. The recording counts the run's second half."""
    fleet = Fleet(coarser=4, gateways=gateways)
    recording = Recording(fleet.gateways[0])
    decodes = [fleet.add(DecodeRole, KIND) for _ in range(workers - workers // 2)]
    for _ in range(workers // 2):
        fleet.add(PrefillRole, KIND)
    fleet.clock.run_until(start := 5)
    rate = len(decodes) * STREAMS_A_WORKER / (ANSWER_TOKENS * STEP_SECONDS)
    shapes = workload.poisson(int(rate * seconds), PROMPT_TOKENS, ANSWER_TOKENS, rate)
    fleet.send(workload.Shape(start + s.due, s.prompt_tokens, s.output_tokens) for s in shapes)
    fleet.clock.run_until(start + seconds / 2)
    recording.count_from_here()
    fleet.clock.run_until(start + seconds)
    streams = [len(each.role.attempts) for each in decodes]
    print(
        f"The busiest of {len(streams)} has {max(streams) / statistics.mean(streams):.2f}x the mean"
    )
    return recording


def costs_of(counts):
    token = 1e6 * counts["token seconds"] / counts["tokens"]
    request = 1e6 * counts["other seconds"] / counts["requests"]
    real_answer = ANSWER_TOKENS * STEP_SECONDS / REAL_STEP_SECONDS
    return {
        "tokens in a message from decode": counts["tokens"] / counts["messages"],
        "µs a token in life cycles": token,
        "µs a request in routing, the cache index and timers": request,
        f"µs a token in all, in answers of {real_answer:g}": token + request / real_answer,
    }


def simulated(workers, gateways):
    gc.disable()  # Or a replay would be charged for looking through the recordings.
    recordings = simulate(1, 1, 400), simulate(workers, gateways, 50)
    rounds = [[costs_of(each.replay()) for each in recordings] for _ in range(REPLAYS)]
    print(f"One worker, and then {workers} with {gateways} gateways:")
    for name in rounds[0][0]:
        one, many = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
        print(f"  {name}: {one:.2f}, {many:.2f} ({many / one:.2f}x)")


@contextlib.contextmanager
def real_fleet(model, workers, gateways, others, foreign_streams):
    """Yields the first gateway's port, and its process."""
    ports = free_ports(workers)
    light = running("benchmarks.fleet.light_workers", model, others, foreign_streams, *ports)
    with light, contextlib.ExitStack() as stack:
        first, *_ = (stack.enter_context(gateway(model, ports)) for _ in range(gateways))
        yield first


def cpu_and_tokens(process, callers, seconds):
    """The process's share of a core, and the tokens a second."""

    def counts():
        return time.monotonic(), sum(process.cpu_times()[:2]), sum(each.tokens for each in callers)

    before = counts()
    while time.monotonic() < before[0] + seconds:
        time.sleep(busy_device.READ_SECONDS)
        for caller in callers:
            caller.read()
    elapsed, cpu, tokens = (now - then for now, then in zip(counts(), before, strict=True))
    return cpu / elapsed, tokens / elapsed


def real(model, workers, gateways, real_gateways):
    streams = (workers - workers // 2) * STREAMS_A_WORKER // gateways
    others, alone = gateways - real_gateways, None
    for name, fleet in {
        "1 worker": (1, 1, 0, 0),
        f"{workers} workers, with all gateways busy": (
            workers,
            real_gateways,
            others,
            STREAMS_A_WORKER,
        ),
        f"{workers} workers, with the others idle": (workers, real_gateways, others, 0),
    }.items():
        with real_fleet(model, *fleet) as (port, process):
            cpu_and_tokens(process, [], 3 * IDLE_SECONDS)  # Until the workers' caches are full.
            idle, _ = cpu_and_tokens(process, [], 3 * IDLE_SECONDS)
            callers = [busy_device.Caller(port, has_grammar=False) for _ in range(streams)]
            rounds = [cpu_and_tokens(process, callers, 4) for _ in range(5)][2:]
            for caller in callers:
                caller.close()
        cost = statistics.median(1e6 * cpu / tokens for cpu, tokens in rounds)
        alone = alone or cost
        print(
            f"{name}: {cost:.1f} µs a token ({cost / alone:.2f}x), at {rounds[-1][1]:,.0f} a "
            f"second in {streams} streams; idle, {idle:.1%} of a core",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--gateways", type=int, default=32)
    parser.add_argument("--real-gateways", type=int, default=4, help="of those, with --model")
    asked = parser.parse_args()
    if asked.model:
        real(asked.model, asked.workers, asked.gateways, asked.real_gateways)
    else:
        simulated(asked.workers, asked.gateways)


if __name__ == "__main__":
    main()
