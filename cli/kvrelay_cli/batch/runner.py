"""Sends the lines that have no result yet, a bounded number at a time."""

import asyncio
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.batch.gateway import Gateway, UnansweredError
from kvrelay_cli.batch.input_file import InputFile
from kvrelay_cli.batch.lines import BadLineError, Line, Response, result_of
from kvrelay_cli.batch.output_file import OutputFile
from kvrelay_cli.batch.settings import BatchSettings


class Runner:
    def __init__(self, settings: BatchSettings, requests: InputFile, results: OutputFile) -> None:
        self._settings, self._requests, self._results = settings, requests, results
        console = Console(stderr=True)
        self._gateway = Gateway(settings, tell=lambda text: console.out(text, highlight=False))
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self._progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        total = len(requests.ids)
        self._bar = self._progress.add_task("", total=total, completed=total - len(results.missing))
        self._unanswered_in_a_row = 0
        self.why_unfinished = f"-i {requests.name} changed during the run"
        """Why lines still have no result after `run`, if any do."""

    async def run(self) -> None:
        if not self._results.missing:
            return
        lines = (line for line in self._requests.lines() if line.id in self._results.missing)
        try:
            async with self._gateway.open(), asyncio.TaskGroup() as senders:
                self._progress.start()
                for _ in range(self._settings.concurrency):
                    senders.create_task(self._send_each(lines))
        except* UnansweredError as errors:
            self.why_unfinished = str(errors.exceptions[0])
        except* StartupError as errors:
            raise errors.exceptions[0] from None
        finally:
            if not self._progress.disable:
                self._progress.stop()

    async def _send_each(self, lines: Iterator[Line]) -> None:
        for line in lines:
            try:
                outcome = await self._outcome_of(line)
            except UnansweredError as error:
                # The open requests may be at fault themselves, so others get a chance. If the
                # next one fails too, the gateway is at fault, and the run ends.
                self.why_unfinished = str(error)
                self._unanswered_in_a_row += 1
                if self._unanswered_in_a_row > self._settings.concurrency:
                    raise
            else:
                self._results.add(result_of(line, outcome))
                self._progress.advance(self._bar)
            await asyncio.sleep(0)  # Many bad lines in a row must not hold up Ctrl-C or answers.

    async def _outcome_of(self, line: Line) -> Response | BadLineError:
        if isinstance(line.content, BadLineError):
            return line.content
        try:
            body = line.content.encode(self._settings.priority)
        except BadLineError as error:
            return error
        response = await self._gateway.send(line.content.route, body)
        self._unanswered_in_a_row = 0
        return response
