"""The comparison as Markdown. `figures[name][server]` holds a value for each round."""

import statistics
from typing import NamedTuple

OURS, UNSHARED, COLOCATED, INT8 = "kvrelay", "no borrowing", "colocated", "int8"
VLLM, SMALL_CHUNKS, LLAMA, Q8 = "vLLM", "vLLM with small chunks", "llama.cpp", "llama.cpp q8_0"
LOWER_IS_BETTER = (", ms", ", µs", ", s", ", MB")


def kind_of(server):
    """Peers of one kind are other settings of one server, and only the best of them counts."""
    if (name := server.lower()).startswith("vllm"):
        return SMALL_CHUNKS if "small" in name else VLLM
    if name.startswith("llama"):
        return Q8 if "q8" in name else LLAMA
    return server


def merit(figure, values):
    return statistics.median(values) * (-1 if figure.endswith(LOWER_IS_BETTER) else 1)


class ShapeFigures(NamedTuple):
    prefill: str = "prefill of 2,048, tokens/s"
    stream: str = "lone stream, tokens/s"
    read: str = "lone stream, % of bandwidth"


def figures_of(shape):
    return ShapeFigures(*(f"{shape}: {name}" for name in ShapeFigures()))


GAP, TTFT = "4 streams while prompts arrive: gap p99, ms", "Those prompts' TTFT, ms"
HYBRID, LARGE = "qwen3.5-1b", ("gpt-oss-20b", "deepseek-v2-lite")
HYBRID_PEAK = f"{HYBRID}: prefill, % of peak"
HYBRID_LONG = f"{HYBRID}: stream at 32,000, % of a short one's speed"
SPARSE_STEP = "Sparse attention at 64,000, % of dense attention's time"
# The figure, our form, the kinds whose best it is held against, and the least "times better".
TARGETS = [
    ("Prefill of 512, tokens/s", OURS, (VLLM, SMALL_CHUNKS), 1.25),
    ("Prefill of 4,096, tokens/s", OURS, (VLLM,), 1.25),
    ("Prefill of 4,096, tokens/s", OURS, (LLAMA,), 1.25),
    ("Stream at 4,096, tokens/s", OURS, (VLLM,), 1.25),
    ("Stream at 4,096, tokens/s", OURS, (LLAMA,), 1.25),
    ("Lone stream, tokens/s", OURS, (VLLM,), 2),
    ("Lone stream, tokens/s", OURS, (LLAMA,), 1.25),
    ("16 streams, tokens/s", OURS, (VLLM,), 2),
    (GAP, OURS, (VLLM,), 15),
    (TTFT, OURS, (VLLM,), 1 / 1.33),
    (GAP, OURS, (SMALL_CHUNKS,), 4),
    (TTFT, OURS, (SMALL_CHUNKS,), 1),
    ("Goodput, requests/s", OURS, (VLLM, SMALL_CHUNKS), 2),
    ("Lone stream, tokens/s", INT8, (OURS,), 1.5),
    ("Lone stream, tokens/s", INT8, (Q8,), 1.25),
    (figures_of(HYBRID).prefill, OURS, (VLLM, LLAMA), 1.25),
    (figures_of(HYBRID).stream, OURS, (VLLM, LLAMA), 1.25),
    *((figures_of(shape).prefill, OURS, (LLAMA,), 1.25) for shape in LARGE),
]
READ, LATENCY_SCALES, ANY_PEER = "Lone stream, % of bandwidth", (3, 10), ()


def streams(count):
    return f"{count} streams, tokens/s"


def stream_at(context):
    return f"Stream at {context:,}, tokens/s"


def steady_goodput(scale):
    return f"Steady goodput within {scale} times the best lone latencies, requests/s"


HEADLINE_TARGETS = [
    (figure, OURS, ANY_PEER, least)
    for figure, least in {
        "Prefill of 512, tokens/s": 1.25,
        "Prefill of 4,096, tokens/s": 1.25,
        "Lone stream, tokens/s": 1.1,
        **dict.fromkeys((streams(4), streams(16), stream_at(16_384)), 1.5),
        GAP: 10,
        TTFT: 1 / 1.25,
        **dict.fromkeys(map(steady_goodput, LATENCY_SCALES), 2),
    }.items()
]
HEADLINE_BOUNDS = [(READ, OURS, "at least", 90)]
NEXT_TURN, FROM_DISK = "A chat's next turn, % of cold", "The same after a restart, % of cold"
HITS, UPKEEP = "Hits, % of one cache's", "Time that the cache adds with no reuse, %"
ROUTING = "Routing over 1,000 workers, ms"
BOUNDS = [
    ("Prefill of 512, % of the cores' peak", OURS, "at least", 70),
    ("TTFT of 8 beyond colocated, ms", OURS, "at most", 5),
    ("TTFT of 2,000 beyond colocated, ms", OURS, "at most", 5),
    ("Second gap beyond a normal one, ms", OURS, "at most", 5),
    *((f"Gateway CPU a token, with {n:,} open, µs", OURS, "at most", 100) for n in (1, 16, 1000)),
    ("Streams running at once, of 1,000", OURS, "at least", 1000),
    ("Ready after, s", OURS, "at most", 10),
    ("A worker beyond its weights and pool, MB", OURS, "at most", 500),
    ("Perplexity, % above bf16", INT8, "at most", 1),
    ("Perplexity by KV dtype, % above bf16", "fp8 KV", "at most", 1),
    ("Perplexity by KV dtype, % above bf16", "turbo4 KV", "at most", 5),
    *(
        ("Stream at 4,000, times bf16 KV", f"{kv} KV", "at least", 1)
        for kv in ("fp8", "turbo4", "turbo3")
    ),
    ("Weights in memory, % of bf16", "4-bit, table too", "at most", 33.3),
    ("Lone stream by weights, times bf16", "4-bit, table too", "at least", 2),
    *(
        ("Peak while loading, times the weights", form, "at most", 1.3)
        for form in ("4-bit", "4-bit, table too")
    ),
    (NEXT_TURN, OURS, "at most", 10),
    (FROM_DISK, "from disk", "at most", 25),
    (HITS, OURS, "at least", 90),
    (UPKEEP, OURS, "at most", 2),
    (ROUTING, OURS, "at most", 1),
    (HYBRID_PEAK, OURS, "at least", 60),
    (figures_of(HYBRID).read, OURS, "at least", 80),
    (HYBRID_LONG, OURS, "at least", 60),
    *((figures_of(shape).read, OURS, "at least", 75) for shape in LARGE),
    (SPARSE_STEP, OURS, "at most", 33.3),
]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_range(values):
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(statistics.median(values)) + spread


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def times_better(figure, ours, theirs):
    """A ratio for each round that both ran, since the machine's speed drifts between rounds."""
    pairs = zip(ours, theirs, strict=False)
    if figure.endswith(LOWER_IS_BETTER):
        pairs = ((b, a) for a, b in pairs)
    return [a / b for a, b in pairs]


def targets_table(figures, targets=TARGETS):
    rows = []
    for figure, form, kinds, least in targets:
        by_server = figures.get(figure, {})
        peers = [s for s in by_server if (kind_of(s) in kinds if kinds else s != form)]
        best = max(peers, key=lambda server: merit(figure, by_server[server]), default=None)
        ratios = times_better(figure, by_server.get(form, ()), by_server.get(best, ()))
        verdict = ["unavailable", ""]
        if ratios:
            verdict = [with_range(ratios), "yes" if statistics.median(ratios) >= least else "no"]
        rows.append(
            [figure, form, best or " or ".join(kinds) or "any peer", f"{least:.3g}", *verdict]
        )
    return table(["Figure", "Form", "Against", "Target", "Times better", "Met"], rows)


def bounds_table(figures, bounds=BOUNDS):
    rows = []
    for figure, form, word, bound in bounds:
        verdict = ["unavailable", ""]
        if values := figures.get(figure, {}).get(form):
            value = statistics.median(values)
            met = value >= bound if word == "at least" else value <= bound
            verdict = [with_range(values), "yes" if met else "no"]
        rows.append([figure, form, f"{word} {bound:,}", *verdict])
    return table(["Figure", "Form", "Target", "Measured", "Met"], rows)


def figures_table(figures):
    rows = [
        [figure if index == 0 else "", server, with_range(values), str(len(values))]
        for figure, by_server in figures.items()
        for index, (server, values) in enumerate(by_server.items())
    ]
    return table(["Figure", "Server", "Median (range)", "Rounds"], rows)
