"""All that the benchmark prints. Text from servers and files is never taken as markup."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvrelay_cli.bench.report import Report
from kvrelay_cli.bench.results import Run, Target
from kvrelay_cli.bench.summary import Summary, Turns
from kvrelay_cli.terminal import printable

UNAVAILABLE = "unavailable"
_COLUMNS_A_TABLE = 3
_ROWS: dict[str, Callable[[Summary], float | None]] = {
    "Completed": lambda s: s.completed,
    "Errors": lambda s: s.errors,
    "Seconds": lambda s: s.seconds,
    "Requests/s": lambda s: s.requests_per_second,
    "Prompt tokens/s": lambda s: s.prompt_tokens_per_second,
    "Output tokens/s": lambda s: s.output_tokens_per_second,
    "TTFT p50, ms": lambda s: s.ttft_ms.p50 if s.ttft_ms else None,
    "TTFT p90, ms": lambda s: s.ttft_ms.p90 if s.ttft_ms else None,
    "TTFT p99, ms": lambda s: s.ttft_ms.p99 if s.ttft_ms else None,
    "Token gap p50, ms": lambda s: s.gap_ms.p50 if s.gap_ms else None,
    "Token gap p99, ms": lambda s: s.gap_ms.p99 if s.gap_ms else None,
    "Token gap max, ms": lambda s: s.gap_ms.max if s.gap_ms else None,
    "Mean gap p50, ms": lambda s: s.mean_gap_ms.p50 if s.mean_gap_ms else None,
    "Mean gap p90, ms": lambda s: s.mean_gap_ms.p90 if s.mean_gap_ms else None,
    "Met the target, %": lambda s: s.attainment and 100 * s.attainment,
    "Goodput, requests/s": lambda s: s.goodput,
}
_TURN_ROWS: dict[str, Callable[[Turns], float | None]] = {
    "First turns' TTFT p50, ms": lambda t: t.first_ttft_ms.p50 if t.first_ttft_ms else None,
    "Later turns' TTFT p50, ms": lambda t: t.later_ttft_ms.p50 if t.later_ttft_ms else None,
    "Later turns' TTFT p90, ms": lambda t: t.later_ttft_ms.p90 if t.later_ttft_ms else None,
    "Later turns' TTFT p99, ms": lambda t: t.later_ttft_ms.p99 if t.later_ttft_ms else None,
    "Later turns cached, %": lambda t: t.later_cached_share and 100 * t.later_cached_share,
}


async def show_progress(title: str, run: Run) -> None:
    """Runs until cancelled. It draws from the event loop, so no thread competes for the GIL."""
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as progress:
        task = progress.add_task(title, total=None)
        while True:
            await asyncio.sleep(0.5)
            if not progress.disable:
                ended = sum(result.ended is not None for result in run.results)
                progress.update(task, total=run.planned, completed=ended, refresh=True)


def print_probe(rate: float, summary: Summary) -> None:
    verdict = "met" if summary.passed else "missed"
    print(f"{rate:.4g} requests/s {verdict} the target ({summary.seconds:.1f} s)", file=sys.stderr)


def print_report(report: Report) -> None:
    about = "{requests} requests of {mean_prompt_tokens:g} + {mean_output_tokens:g} tokens"
    about += ", in conversations of {turns} turns" if "turns" in report.workload else ""
    _say(f"{report.label}: {about.format_map(report.workload)}")
    runs = report.main_runs()
    for start in range(0, len(runs), _COLUMNS_A_TABLE):
        _print_table([(run.load, run.summary) for run in runs[start : start + _COLUMNS_A_TABLE]])
    if report.target is None:
        _say("Goodput needs --max-ttft-ms or --max-mean-gap-ms.")
    if report.search:
        _say(str(report.search))
    for warning in _warnings(report):
        _say(f"Warning: {warning}")


def print_comparison(reports: Mapping[str, Report]) -> None:
    runs = {label: report.main_runs() for label, report in reports.items()}
    if all(len(own) == 1 for own in runs.values()):
        _print_table([(f"{name}\n{run.load}", run.summary) for name, [run] in runs.items()], True)
    else:
        by_load = {label: {run.load: run.summary for run in own} for label, own in runs.items()}
        for load in dict.fromkeys(load for own in by_load.values() for load in own):
            _print_table(
                [(f"{name}\n{load}", own.get(load)) for name, own in by_load.items()], True
            )
    first = next(iter(reports.values())).search
    for label, report in reports.items():
        if search := report.search:
            ratio = _ratio(search.highest_passed, first.highest_passed if first else None)
            _say(f"{label}: {search}{ratio if search is not first else ''}")
        for warning in _warnings(report):
            _say(f"Warning: {label}: {warning}")
    facts = list(map(_facts, reports.values()))
    for name in dict.fromkeys(name for own in facts for name in own):
        values = [str(own.get(name, UNAVAILABLE)) for own in facts]
        if len(set(values)) > 1:
            _say(f"Warning: the workloads differ in {name}: {' against '.join(values)}")


def _facts(report: Report) -> dict[str, object]:
    load = "a search" if report.search else ", ".join(run.load for run in report.runs)
    return report.workload | {"load": load, "target": _describe(report.target)}


def _describe(target: Target | None) -> str:
    if target is None:
        return "none"
    limits = (("TTFT", target.max_ttft_ms), ("mean gap", target.max_mean_gap_ms))
    within = " and ".join(f"{name} {limit:g} ms" for name, limit in limits if limit)
    return f"{target.attainment:.0%} within {within}"


def _warnings(report: Report) -> Iterator[str]:
    yield from report.warnings
    main_runs = report.main_runs()
    for run in report.runs:
        # A failed probe also affects the search's result, so its warnings are shown too.
        if run.summary.passed is False or any(run is main for main in main_runs):
            yield from (f"at {run.load}: {warning}" for warning in run.summary.warnings)
    for run in main_runs:
        if run.summary.stopped_early:
            yield f"at {run.load}: The run stopped early, so its slowest requests are not counted."


def _print_table(columns: Sequence[tuple[str, Summary | None]], ratios: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(overflow="fold")
    for title, _ in columns:
        heading = Text("\n".join(map(printable, title.split("\n"))))
        table.add_column(heading, justify="right", overflow="fold")
    summaries = [summary for _, summary in columns]
    rows = {name: [of(s) if s else None for s in summaries] for name, of in _ROWS.items()}
    if any(turns := [summary.turns if summary else None for summary in summaries]):
        rows |= {name: [of(t) if t else None for t in turns] for name, of in _TURN_ROWS.items()}
    for name, (first, *rest) in rows.items():
        cells = [_figure(value) + (_ratio(value, first) if ratios else "") for value in rest]
        table.add_row(name, _figure(first), *cells)
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


def _figure(value: float | None) -> str:
    if value is None:
        return UNAVAILABLE
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(value: float | None, base: float | None) -> str:
    return f" ({value / base:.2f}x)" if value is not None and base else ""


def _say(text: str) -> None:
    print(printable(text))
