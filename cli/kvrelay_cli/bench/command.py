"""The bench commands. Each imports its libraries only after its flags are validated."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from kvrelay_cli.bench.settings import BenchSettings, CompareSettings
from kvrelay_cli.options import INTERRUPTED, SettingsCommand, SettingsGroup
from kvrelay_cli.outputs import check_writable, writing


def run_bench(settings: BenchSettings) -> None:
    """Load a server and report its latency and throughput."""
    _check_outputs(settings)
    import uvloop

    from kvrelay_cli.bench.experiment import Experiment
    from kvrelay_cli.bench.tables import print_report

    experiment = Experiment(settings)
    report, interrupted = experiment.report, False
    try:
        uvloop.run(experiment.run())
    except KeyboardInterrupt:
        interrupted = True
        report.warnings.append("Interrupted, so the results are partial.")
    if report.runs:
        print_report(report)
        if settings.report:
            with writing("--report", settings.report):
                report.save(Path(settings.report))
        _plot({report.label: report}, settings.plots)
    if interrupted:
        raise click.exceptions.Exit(INTERRUPTED)
    if all(run.summary.errors and not run.summary.completed for run in report.runs):
        raise click.ClickException("no request was completed")


def run_compare(settings: CompareSettings) -> None:
    """Show REPORTS side by side, with ratios to the first."""
    from kvrelay_cli.bench.report import load_reports
    from kvrelay_cli.bench.tables import print_comparison

    reports = load_reports(list(map(Path, settings.reports)))
    print_comparison(reports)
    _plot(reports, settings.plots)


def _plot(reports: Mapping[str, Any], folder: str | None) -> None:
    if folder:
        from kvrelay_cli.bench.plots import plot_reports

        with writing("--plots", folder):
            plot_reports(reports, Path(folder))


def _check_outputs(settings: BenchSettings) -> None:
    """Checks before a long run that its outputs can be written, without truncating them."""
    if settings.plots:
        with writing("--plots", settings.plots):
            os.makedirs(settings.plots, exist_ok=True)
            tempfile.TemporaryFile(dir=settings.plots).close()
    if settings.report:
        check_writable("--report", settings.report, filter(None, [settings.trace]))


BENCH = SettingsGroup(
    "bench", BenchSettings, run_bench, SettingsCommand("compare", CompareSettings, run_compare)
)
