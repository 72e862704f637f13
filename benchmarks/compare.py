"""`make bench`: kvrelay beside its peers, on the same cores, in one run.

Servers take turns within each round. docs/performance.md gives the method and an example.
"""

import argparse
import contextlib
import json
import signal
from functools import partial
from pathlib import Path

import torch
import uvloop

from benchmarks import (
    checkpoints,
    headline,
    hybrid,
    input_cost,
    kernel_table,
    large,
    latent_forms,
    reuse,
    sizes,
    tables,
    thrift,
    works,
)
from benchmarks.limits import Limits, prefill_operations
from benchmarks.perplexity import perplexity
from benchmarks.servers import Server, ours
from benchmarks.tables import (
    COLOCATED,
    INT8,
    LLAMA,
    OURS,
    Q8,
    SMALL_CHUNKS,
    UNSHARED,
    kind_of,
)
from kvrelay.layers.shape import shape_of
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.config import read_config
from kvrelay.loader.stored import StoredWeights
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.runtime.host import usable_cores
from kvrelay_cli.bench import plots, workload
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.http_client import call
from kvrelay_kernels.backends import choose_backend
from kvrelay_kernels.quantized import WeightQuant
from tests.support.cluster import free_ports
from tests.support.collector import Collector

SMALL_POOL = "--kv-tokens 12000"  # So that all the servers fit in memory at once.


class Comparison:
    def __init__(self, options):
        self.options = options
        self.checkpoint = open_checkpoint(options.model)
        self.shape = shape_of(read_config(self.checkpoint))
        self.servers = []
        self.figures = {}
        self.kernel_tables = ""

    def note(self, server, figures):
        for figure, value in figures.items():
            print(f"  {server}: {figure}: {'unavailable' if value is None else f'{value:.4g}'}")
            if value is not None:
                self.figures.setdefault(figure, {}).setdefault(server, []).append(value)

    async def rounds(self, work, count, *, only=None, without=()):
        """A peer's setting that does half as well as another of its kind runs only once."""
        servers = [s for s in self.servers if only is None or s.name in only]
        servers = [s for s in servers if kind_of(s.name) not in without]
        for _ in range(count):
            for server in servers:
                async with server.turn() as client:
                    self.note(server.name, measured := await work(client))
            servers = [s for s in servers if not all(self._far_behind(s, f) for f in measured)]

    def _far_behind(self, server, figure):
        by_server = self.figures.get(figure, {})
        rivals = (by_server[name] for name in by_server if kind_of(name) == kind_of(server.name))
        own = by_server.get(server.name, ())
        return any(min(tables.times_better(figure, r, own), default=0) > 2 for r in rivals)

    async def prefill(self):
        limits = Limits(choose_backend(), usable_cores())

        async def with_peak(client):
            before, figures = limits.operations(), await works.prefill(client)
            if client.server.name == OURS:
                [speed], peak = figures.values(), max(before, limits.operations())
                done = prefill_operations(self.shape, 512) * speed / 512
                figures["Prefill of 512, % of the cores' peak"] = 100 * done / peak
                limit = {"Peak, GFLOP/s": peak / 1e9, "Read bandwidth, GB/s": limits.bytes() / 1e9}
                self.note("all cores", limit)
            return figures

        await self.rounds(with_peak, 2 * self.options.rounds + 1)

    async def stream(self):
        await self.rounds(works.stream, 2 * self.options.rounds + 1, without=[SMALL_CHUNKS])

    async def long(self):
        without = [SMALL_CHUNKS, Q8, COLOCATED, INT8]
        await self.rounds(works.long_context, self.options.rounds, without=without)

    async def batch(self):
        await self.rounds(works.batch, self.options.rounds, without=[SMALL_CHUNKS, Q8])

    async def mixed(self):
        timelines = {}
        work = partial(works.mixed, timelines=timelines)
        await self.rounds(work, self.options.rounds, without=[LLAMA, Q8, INT8])
        streams, arrivals = ({name: both[n] for name, both in timelines.items()} for n in (0, 1))
        plots.plot_gap_timeline(streams, self.options.out / "gaps.png", arrivals)

    async def goodput(self):
        if not self.options.shapes:
            print("  unavailable: it needs --trace")
            return
        curves = {}
        work = partial(works.goodput, shapes=self.options.shapes, curves=curves)
        await self.rounds(work, self.options.searches, without=[LLAMA, Q8, INT8])
        plots.plot_latency_against_rate(curves, self.options.out / "latency.png", works.GOOD)

    async def split(self):
        for work in (works.short_ttft, works.second_token, works.around_prefill):
            await self.rounds(work, 2 * self.options.rounds + 1, only=[OURS, COLOCATED])
        for length in ("8", "2,000"):
            both = self.figures[f"TTFT of {length} tokens, ms"]
            for split, colocated in zip(both[OURS], both[COLOCATED], strict=True):
                self.note(OURS, {f"TTFT of {length} beyond colocated, ms": split - colocated})

    async def gateway(self):
        with ours(OURS, self.options.model, "--max-num-seqs 1024 --kv-tokens 60000") as server:
            async with server.turn() as client:
                for streams, tokens in [(1, 300), (16, 100)] * self.options.rounds + [(1000, 40)]:
                    self.note(OURS, await works.gateway_cost(client, streams, tokens))

    async def input(self):
        with ours(OURS, self.options.model) as server:
            async with server.turn() as client:
                for work in (input_cost.refusals, input_cost.growth, input_cost.neighbours):
                    for _ in range(self.options.rounds):
                        self.note(OURS, await work(client))

    async def tracing(self):
        """Spans are sent often, so that none is left to send while a server is frozen."""

        async def work(client):
            before = sum(client.server.service("gateway").cpu_times()[:2])
            [speed] = (await works.batch(client)).values()
            return speed, sum(client.server.service("gateway").cpu_times()[:2]) - before

        with Collector() as collector, contextlib.ExitStack() as running:
            live = collector.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "500"}
            dead = live | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}
            servers = [
                running.enter_context(ours(name, self.options.model, "--kv-tokens 8192", env=env))
                for name, env in ((OURS, None), ("traced", live), ("dead collector", dead))
            ]
            for round_ in range(5 * self.options.rounds):
                measured = {}
                for server in servers[round_ % 3 :] + servers[: round_ % 3]:
                    async with server.turn() as client:
                        measured[server.name] = await work(client)
                for name, (speed, seconds) in measured.items():
                    share = {"16 streams, % of the untraced speed": 100 * speed / measured[OURS][0]}
                    self.note(name, share | {"Gateway CPU for those, ms": 1000 * seconds})
            assert collector.spans()

    async def start(self):
        shape, weights = self.shape, StoredWeights(self.checkpoint)
        token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * weights.dtype.itemsize
        for _ in range(self.options.rounds):
            with ours(OURS, self.options.model) as server:
                async with server.turn() as client:
                    await works.alone(client, 512, 16)
                    with call(f"{server.url}/status") as response:
                        workers = json.load(response)["workers"]
                beyond = max(
                    server.service(worker["role"]).memory_info().rss
                    - worker["kv_blocks_total"] * worker["block_size"] * token_bytes
                    - sum(
                        (self.checkpoint.folder / name).stat().st_size
                        for name in self.checkpoint.weight_files()
                    )
                    for worker in workers
                )
                figures = {
                    "Ready after, s": server.start_seconds,
                    "A worker beyond its weights and pool, MB": beyond / 1e6,
                    "Gateway, MB": server.service("gateway").memory_info().rss / 1e6,
                }
                self.note(OURS, figures)

    async def perplexity(self):
        model, given = self.options.larger_model, self.options.weights
        exact = perplexity(model, torch.bfloat16, 32)
        self.note(OURS, {"Perplexity": exact})
        forms = {INT8: (model, WeightQuant.INT8), "int4": (model, WeightQuant.Q4K)}
        for name, form in (forms | ({Path(given).name: (given, None)} if given else {})).items():
            value = perplexity(*form, 32)
            self.note(
                name, {"Perplexity": value, "Perplexity, % above bf16": 100 * (value / exact - 1)}
            )

    async def kernels(self):
        self.kernel_tables = kernel_table.report(self.options.model, self.options.tiers)

    async def run(self):
        with contextlib.ExitStack() as running:
            for name in self.options.only:
                if name in SIDE_BY_SIDE and not self.servers:
                    await self._start_servers(running)
                print(name)
                if name in SELF_CONTAINED:
                    async for server, figures in SELF_CONTAINED[name](self.options):
                        self.note(server, figures)
                else:
                    await getattr(self, name)()
                self._save()

    async def _start_servers(self, running):
        model = self.options.model
        self.servers = [
            ours(OURS, model),
            *self.options.peer,
            ours(UNSHARED, model, f"{SMALL_POOL} --no-borrow-cores"),
            ours(COLOCATED, model, SMALL_POOL, prefill=0),
            ours(INT8, model, f"{SMALL_POOL} --weights-dtype int8"),
        ]
        for server in self.servers:
            print(f"starting {server.name}")
            async with running.enter_context(server).turn() as client:
                await works.warm_up(client)

    def _save(self):
        options, figures = self.options, self.figures
        model, targets, bounds = options.model, tables.TARGETS, tables.BOUNDS
        if options.shape:
            model = options.weights or f"A {options.shape} Llama in {options.precision}"
            targets, bounds = tables.HEADLINE_TARGETS, tables.HEADLINE_BOUNDS
        parts = [
            f"# {model} on {usable_cores()} CPU cores, {choose_backend()} kernels",
            tables.targets_table(figures, targets),
            tables.bounds_table(figures, bounds),
            tables.figures_table(figures),
        ]
        (self.options.out / "report.md").write_text("\n\n".join([*parts, self.kernel_tables]))
        saved = {"version": 1, "figures": self.figures}
        (self.options.out / "figures.json").write_text(json.dumps(saved, indent=1))


SELF_CONTAINED = (
    reuse.PARTS
    | thrift.PARTS
    | checkpoints.PARTS
    | {"sizes": sizes.shares_of_the_limits, "hybrid": hybrid.beside_peers}
    | {"large": large.beside_peers, "sparse": large.sparse_beside_dense}
    | {"latent": latent_forms.side_by_side}
)
SIDE_BY_SIDE = ("prefill", "stream", "long", "batch", "mixed", "split", "goodput")
PARTS = ("start", "gateway", "input", "tracing", "perplexity", "kernels")
PARTS += (*SELF_CONTAINED, *SIDE_BY_SIDE)
SELF_CONTAINED["headline"] = headline.beside_peers  # --shape asks for it, and for nothing else.
PEER_HELP = """NAME=URL, or NAME=COMMAND with {port} in it. For the targets, a name starts with vllm
or llama, and has "small" in it for small chunks or "q8" for q8_0. The best of each kind counts."""


def peer(text):
    name, _, source = text.partition("=")
    if not source.startswith(("http://", "https://")) and "{port}" not in source:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=URL, or NAME=COMMAND with {{port}}")
    return Server(name, source)


def main():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    add, tiers = parser.add_argument, kernel_table.c_tiers()
    add("--shape", choices=["1b", "8b"], help="run the headline works on a Llama of this size")
    add("--precision", choices=["int4", "int8", "bf16"], default="int4", help="for --shape")
    add("--weights", help="a peer's GGUF, to serve for --shape, or to compare in perplexity")
    add("--works", nargs="+", choices=headline.WORKS, help="for --shape: only these")
    add("--steady-seconds", type=float, default=120, help="for --shape: each load for goodput")
    add("--model", default=DEFAULT_MODEL)
    add(
        "--larger-model",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="to draft for, and to quantize",
    )
    add("--peer", type=peer, action="append", default=[], help=PEER_HELP)
    shapes = tables.HYBRID, *tables.LARGE
    for shape in shapes:
        add(f"--{shape}-peer", type=peer, action="append", default=[], dest=shape, metavar="PEER")
    add("--rounds", type=int, default=3, help="the quick works run twice as many, and one more")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--tiers", nargs="+", choices=tiers, default=tiers, help="for the kernel table")
    add("--trace", type=Path, help="an Azure or Mooncake trace, for goodput")
    add("--requests", type=int, default=60, help="how many of the trace's to replay")
    add("--length-scale", type=float, default=1)
    add("--mooncake", type=Path, help="Mooncake's conversation trace, for routing by prefix")
    add("--searches", type=int, default=1, help="rounds of the goodput search")
    add("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    options.only = ["headline"] if options.shape else options.only
    options.peers_on = {shape: getattr(options, shape) for shape in shapes}
    if not tiers:
        parser.error("it needs the C kernels: install a compiler, then `make clean bench`")
    names = [OURS, UNSHARED, COLOCATED, INT8, *(server.name for server in options.peer)]
    if len(set(names)) < len(names):
        parser.error(f"two servers have one name, among {', '.join(names)}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Frozen servers must be thawed and stopped.
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        trace = read_trace(options.trace)[: options.requests] if options.trace else []
        options.shapes = workload.scaled(trace, length=options.length_scale)
        options.out.mkdir(parents=True, exist_ok=True)
        uvloop.run(Comparison(options).run())
    except StartupError as error:
        parser.exit(1, f"{error}\n")
    print((options.out / "report.md").read_text())


if __name__ == "__main__":
    main()
