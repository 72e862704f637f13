"""The JSON report. A change that an older reader would misread needs a new VERSION."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import decoded
from kvrelay_cli.bench.results import Result, Run, Target
from kvrelay_cli.bench.search import Bracket
from kvrelay_cli.bench.summary import Summary
from kvrelay_cli.terminal import printable

VERSION = 1


class Measurement(BaseModel):
    """One run. Its requests' times are in seconds from its start."""

    model_config = ConfigDict(allow_inf_nan=False)

    rate: float | None
    concurrency: int | None
    summary: Summary
    requests: list[Result]

    @property
    def load(self) -> str:
        return describe_load(self.rate, self.concurrency)


class Report(BaseModel):
    version: int = VERSION
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    label: str
    settings: dict[str, Any]
    workload: dict[str, Any]
    """What must be equal, besides the load, for a comparison to be fair."""
    target: Target | None
    runs: list[Measurement]
    search: Bracket | None = None
    warnings: list[str] = []

    def main_runs(self) -> list[Measurement]:
        """A search is represented by its best probe, or else its last."""
        if self.search is None:
            return self.runs
        best = [run for run in self.runs if run.rate == self.search.highest_passed]
        return best or self.runs[-1:]

    def save(self, path: Path) -> None:
        path.write_bytes(self.model_dump_json().encode() + b"\n")


def describe_load(rate: float | None, concurrency: int | None) -> str:
    if concurrency:
        return f"concurrency {concurrency}"
    return f"rate {rate:.4g}/s" if rate else "one burst"


def relative_results(run: Run) -> list[Result]:
    def since(moment: float) -> float:
        return round(moment - run.started, 5)

    return [
        replace(
            result,
            due=since(result.due),
            sent=result.sent and since(result.sent),
            events=list(map(since, result.events)),
            ended=result.ended and since(result.ended),
        )
        for result in run.results
    ]


def load_report(path: Path) -> Report:
    try:
        content = orjson.loads(decoded(path.read_bytes()))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is damaged, or not a report: {error}") from error
    if not isinstance(content, dict) or "version" not in content:
        raise StartupError(f"{path} is not a report: it has no version")
    if content["version"] != VERSION:
        raise StartupError(
            f"{path} has version {content['version']!r:.20}, and this kvrelay reads only {VERSION}"
        )
    try:
        report = Report.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = printable(".".join(map(str, first["loc"])))
        raise StartupError(f"{path} is damaged: {where}: {first['msg']}") from error
    if not report.runs or report.search == Bracket(None, None):
        raise StartupError(f"{path} is damaged: it has no results")
    return report


def load_reports(paths: Sequence[Path]) -> dict[str, Report]:
    """Keys the reports by label, or by file name if labels repeat."""
    reports = list(map(load_report, paths))
    labels = [report.label for report in reports]
    if len(set(labels)) < len(labels):
        labels = [path.stem for path in paths]
    if len(set(labels)) < len(labels):
        labels = [f"{number}: {label}" for number, label in enumerate(labels, 1)]
    return dict(zip(labels, reports, strict=True))
