"""The comparison as Markdown. `figures[name][server]` holds a value for each round."""

import statistics

OURS, UNSHARED, COLOCATED, INT8 = "kvrelay", "no borrowing", "colocated", "int8"
LOWER_IS_BETTER = (", ms", ", µs", ", s", ", MB")


def kind_of(server):
    """Peers of one kind are other settings of one server, and only the best of them counts."""
    if server.startswith("vllm"):
        return "vLLM with small chunks" if "small" in server else "vLLM"
    if server.startswith("llama"):
        return "llama.cpp q8_0" if "q8" in server else "llama.cpp"
    return server


def merit(figure, values):
    return statistics.median(values) * (-1 if figure.endswith(LOWER_IS_BETTER) else 1)


ANY_VLLM = ("vLLM", "vLLM with small chunks")
GAP, TTFT = "4 streams while prompts arrive: gap p99, ms", "Those prompts' TTFT, ms"
# The figure, our form, the kinds that it is held against, and the least "times better".
TARGETS = [
    ("Prefill of 512, tokens/s", OURS, ANY_VLLM, 1.25),
    ("Prefill of 4,096, tokens/s", OURS, (*ANY_VLLM, "llama.cpp"), 1.25),
    ("Stream at 4,096, tokens/s", OURS, (*ANY_VLLM, "llama.cpp"), 1.25),
    ("Lone stream, tokens/s", OURS, ANY_VLLM, 2),
    ("Lone stream, tokens/s", OURS, ("llama.cpp",), 1.25),
    ("16 streams, tokens/s", OURS, ANY_VLLM, 2),
    (GAP, OURS, ("vLLM",), 15),
    (TTFT, OURS, ("vLLM",), 1 / 1.33),
    (GAP, OURS, ("vLLM with small chunks",), 4),
    (TTFT, OURS, ("vLLM with small chunks",), 1),
    ("Goodput, requests/s", OURS, ANY_VLLM, 2),
    ("Lone stream, tokens/s", INT8, (OURS,), 1.5),
    ("Lone stream, tokens/s", INT8, ("llama.cpp q8_0",), 1.25),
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
    return [a / b if b else float("inf") for a, b in pairs if a or b]


def targets_table(figures):
    rows = []
    for figure, form, kinds, least in TARGETS:
        by_server = figures.get(figure, {})
        peers = [server for server in by_server if kind_of(server) in kinds]
        best = max(peers, key=lambda server: merit(figure, by_server[server]), default=None)
        ratios = times_better(figure, by_server.get(form, ()), by_server.get(best, ()))
        verdict = ["unavailable", ""]
        if ratios:
            verdict = [with_range(ratios), "yes" if statistics.median(ratios) >= least else "no"]
        rows.append([figure, form, best or " or ".join(kinds), f"{least:.3g}", *verdict])
    return table(["Figure", "Form", "Against", "Target", "Times better", "Met"], rows)


def figures_table(figures):
    rows = [
        [figure if index == 0 else "", server, with_range(values), str(len(values))]
        for figure, by_server in figures.items()
        for index, (server, values) in enumerate(by_server.items())
    ]
    return table(["Figure", "Server", "Median (range)", "Rounds"], rows)
