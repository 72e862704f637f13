"""Plots of labelled series, one for each server. The path's suffix chooses the file format."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kvrelay_cli.bench.report import Report
from kvrelay_cli.bench.results import Result, Target
from kvrelay_cli.bench.summary import Summary
from kvrelay_cli.terminal import printable

STYLE: Any = {
    "text.parse_math": False,  # A label may have dollar signs in it.
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "savefig.dpi": 130,
}
_style = functools.partial(matplotlib.rc_context, STYLE)


def plot_latency_against_rate(
    series: Mapping[str, Sequence[tuple[float, Summary]]], path: Path, target: Target | None = None
) -> None:
    """Each point is a rate and its run's summary."""
    limits = target or Target()
    panels = (
        ("TTFT p90, ms", "ttft_ms", "p90", limits.max_ttft_ms),
        ("Mean gap p90, ms", "mean_gap_ms", "p90", limits.max_mean_gap_ms),
        ("Token gap p99, ms", "gap_ms", "p99", None),
    )
    keys = [Line2D([], [], color=f"C{n}", marker="o") for n in range(len(series))]
    labels = list(map(printable, series))
    if any(summary.stopped_early for points in series.values() for _, summary in points):
        keys.append(Line2D([], [], color="grey", marker="x", linestyle=""))
        labels.append("stopped early")
    if limits.max_ttft_ms or limits.max_mean_gap_ms:
        keys.append(Line2D([], [], color="grey", linestyle="--"))
        labels.append("target")
    with _style():
        figure = Figure(figsize=(11, 3.8))
        for axes, (title, name, rank, limit) in zip(figure.subplots(1, 3), panels, strict=True):
            for number, points in enumerate(series.values()):
                for partial, marks in ((False, "o-"), (True, "x")):
                    drawn = sorted(
                        (rate, getattr(spread, rank))
                        for rate, summary in points
                        if summary.stopped_early == partial and (spread := getattr(summary, name))
                    )
                    axes.plot([x for x, _ in drawn], [y for _, y in drawn], f"C{number}{marks}")
            if not any(len(line.get_xdata()) for line in axes.lines):
                axes.text(0.5, 0.5, "unavailable", ha="center", transform=axes.transAxes)
            if limit:
                axes.axhline(limit, color="grey", linestyle="--")
            axes.update_datalim([(0, 0)])
            axes.autoscale()
            axes.set(title=title, xlabel="Requests/s", xlim=(0, None), ylim=(0, None))
        figure.legend(keys, labels, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path)


def plot_gap_timeline(
    series: Mapping[str, Sequence[Result]],
    path: Path,
    arrivals: Mapping[str, Sequence[float]] | None = None,
) -> None:
    """One panel for each series. Ticks mark `arrivals`, or by default the requests' due times."""
    with _style():
        figure = Figure(figsize=(11, 1 + 1.9 * len(series)))
        panels = figure.subplots(len(series), sharex=True, sharey=True, squeeze=False)[:, 0]
        for number, (axes, (label, results)) in enumerate(zip(panels, series.items(), strict=True)):
            start = min((result.due for result in results), default=0)
            pairs = [pair for result in results for pair in itertools.pairwise(result.events)]
            times, gaps = [b - start for _, b in pairs], [1000 * (b - a) for a, b in pairs]
            axes.plot(times, gaps, f"C{number}.", markersize=4, alpha=0.6, rasterized=True)
            if not pairs:
                axes.text(0.5, 0.5, "unavailable", ha="center", transform=axes.transAxes)
            dues = (arrivals or {}).get(label, [result.due for result in results])
            ticks = [due - start for due in dues]
            axes.plot(ticks, [0.97] * len(ticks), "k|", transform=axes.get_xaxis_transform())
            axes.set_title(printable(label), loc="left")
            axes.set_ylabel("Token gap, ms")
        panels[-1].set_ylim(0, 1.1 * panels[-1].get_ylim()[1])
        panels[-1].set_xlabel("Seconds (ticks at the top mark arrivals)")
        figure.savefig(path)


def plot_reports(reports: Mapping[str, Report], folder: Path) -> None:
    """A run at fixed concurrency is drawn at the rate that it reached."""
    folder.mkdir(parents=True, exist_ok=True)
    curves = {
        label: [
            (rate, run.summary)
            for run in report.runs
            if (rate := run.rate or run.summary.requests_per_second)
        ]
        for label, report in reports.items()
    }
    targets = {report.target for report in reports.values()}
    shared_target = targets.pop() if len(targets) == 1 else None
    plot_latency_against_rate(curves, folder / "latency.png", shared_target)
    timelines = {
        f"{label}, {run.load}": run.requests
        for label, report in reports.items()
        for run in report.main_runs()
    }
    plot_gap_timeline(timelines, folder / "gaps.png")
