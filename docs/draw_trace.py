"""Draws plots/trace.png from one request to a real cluster: `python -m docs.draw_trace`."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tests.support.cluster import up
from tests.support.collector import Collector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "In a relay race, each runner hands a baton to the next. " * 50
COLORS = {"kvrelay-gateway": "#4a6fa5", "kvrelay-prefill": "#d9822b", "kvrelay-decode": "#3d8b5f"}


def trace_one_request():
    """Returns the answer, and its spans by their start, with a parent before its children."""
    with Collector() as collector, up(MODEL, env=collector.variables("grpc")) as client:
        answer = client.complete(PROMPT, max_tokens=24, ignore_eos=True, return_timing=True)
        trace_id = answer["timing"]["trace_id"]
        collector.trace(trace_id, f"text_completion {MODEL}", "prefill", "decode")
        return answer, sorted(collector.spans(trace_id), key=lambda span: (span.start_ns, -span.ms))


def draw(answer, spans):
    figure = Figure(figsize=(9, 0.27 * len(spans) + 1.3), layout="constrained")
    axes = figure.subplots()
    for row, span in enumerate(spans):
        start_ms, color = (span.start_ns - spans[0].start_ns) / 1e6, COLORS[span.service]
        axes.barh(row, span.ms, left=start_ms, height=0.6, color=color, edgecolor=color)
        axes.annotate(f"  {span.ms:,.1f} ms", (start_ms + span.ms, row), va="center", size=8)
    axes.axvline(answer["timing"]["ttft_ms"], color="gray", linestyle=":", label="first token")
    axes.set_yticks(range(len(spans)), [span.name.removesuffix(f" {MODEL}") for span in spans])
    axes.set_xlim(-0.01 * spans[0].ms, 1.12 * spans[0].ms)
    axes.set_xlabel("Milliseconds since the request arrived")
    title = "One request: {prompt_tokens} tokens in, {completion_tokens} out"
    axes.set_title(title.format(**answer["usage"]))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    services = [Patch(color=color, label=service) for service, color in COLORS.items()]
    figure.legend(handles=[*services, *axes.lines], loc="outside lower center", ncols=4)
    return figure


if __name__ == "__main__":
    draw(*trace_one_request()).savefig(Path(__file__).parent / "plots/trace.png", dpi=110)
