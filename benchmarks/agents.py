"""Agents' conversations on a split kvrelay and then on each peer, with the same cores, in one run.

Only one server runs at a time. A peer needs its prefix cache on, and a context of 4,096 tokens.
docs/bench.md describes the load.
"""

import argparse
import signal
from pathlib import Path

import uvloop

from benchmarks import works
from benchmarks.compare import peer
from benchmarks.servers import ours
from benchmarks.tables import OURS
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay_cli.bench.experiment import Experiment
from kvrelay_cli.bench.settings import BenchSettings
from kvrelay_cli.bench.tables import print_comparison

# Prompts grow from 1,900 to 2,900 tokens. The pauses leave two slow cores idle at times, so that
# the time to first token is not mostly that of a queue.
LOAD = {
    "concurrency": (4,),
    "turns": 8,
    "system_tokens": 1000,
    "tools": 8,
    "prompt_tokens": 100,
    "output_tokens": 32,
    "tool_result_tokens": 100,
    "pause_seconds": 10.0,
}
TARGET = 0.5  # Of a peer's time to first token, in later turns.
LEAST_CACHED = 0.5


async def measure(server, load):
    """Starts the server, loads it and stops it. Returns the report."""
    with server:
        async with server.turn() as client:
            await works.warm_up(client)
            experiment = Experiment(BenchSettings(url=server.url, label=server.name, **load))
            await experiment.run()
            [run] = experiment.report.runs
            for result in run.requests:  # An error must never count as slowness, or as speed.
                if result.error or result.output_tokens != result.asked_tokens:
                    short = f"{result.output_tokens} tokens, not {result.asked_tokens}"
                    raise StartupError(f"{server.name}: {result.error or short}")
    return experiment.report


def verdicts(turns):
    """`turns` has each server's figures by name. Yields our ratios to each peer."""
    own = turns[OURS]
    for name, theirs in turns.items():
        if (theirs.later_cached_share or 0) < LEAST_CACHED:
            yield (
                f"Warning: {name} does not report most of its later turns as cached. Turn its "
                "prefix cache on, and for vLLM add --enable-prompt-tokens-details."
            )
        if name != OURS:
            later = own.later_ttft_ms.p50 / theirs.later_ttft_ms.p50
            yield (
                f"{OURS}'s TTFT over {name}'s: later turns {later:.2f} at p50 "
                f"(target {TARGET}: {'met' if later <= TARGET else 'missed'}) and "
                f"{own.later_ttft_ms.p90 / theirs.later_ttft_ms.p90:.2f} at p90, "
                f"first turns {own.first_ttft_ms.p50 / theirs.first_ttft_ms.p50:.2f} at p50"
            )


async def compare(servers, load, out):
    reports = {}
    for number, server in enumerate(servers):
        print(f"running {server.name}", flush=True)
        reports[server.name] = await measure(server, load)
        reports[server.name].save(out / f"agents-{number}.json")
    print_comparison(reports)
    turns = {name: report.runs[0].summary.turns for name, report in reports.items()}
    print(*verdicts(turns), sep="\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    add, about_peers = parser.add_argument, "NAME=URL, or NAME=COMMAND with {port} in it"
    add("--model", default=DEFAULT_MODEL)
    add("--peer", type=peer, action="append", default=[], help=about_peers)
    add("--api", choices=("chat", "completions"), default="chat")
    add("--turns", type=int, choices=range(2, 13), default=LOAD["turns"], metavar="2..12")
    add("--pause-seconds", type=float, default=LOAD["pause_seconds"])
    add("--out", type=Path, default=Path("build/bench"), help="for each server's report")
    options = parser.parse_args()
    servers = [ours(OURS, options.model, "--kv-tokens 32768"), *options.peer]
    if len(set(names := [server.name for server in servers])) < len(names):
        parser.error(f"two servers have one name, among {', '.join(names)}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # The running server must be stopped.
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    load = LOAD | {name: getattr(options, name) for name in ("api", "turns", "pause_seconds")}
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        uvloop.run(compare(servers, load, options.out))
    except StartupError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
