"""The batch command. It imports its libraries only after its flags are validated."""

import contextlib

import click

from kvrelay_cli.batch.settings import BatchSettings
from kvrelay_cli.options import INTERRUPTED, SettingsCommand

_RESUME = "Run the same command again to go on."


def run_batch(settings: BatchSettings) -> None:
    """Run an OpenAI batch file at low priority. Run it again to go on after an interruption."""
    try:
        _run(settings)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. {_RESUME}", err=True)
        raise click.exceptions.Exit(INTERRUPTED) from None


def _run(settings: BatchSettings) -> None:
    import uvloop

    from kvrelay_cli.batch.input_file import InputFile
    from kvrelay_cli.batch.output_file import OutputFile
    from kvrelay_cli.batch.runner import Runner

    with (
        contextlib.closing(InputFile(settings.input_file)) as requests,
        contextlib.closing(OutputFile(settings.output_file, requests)) as results,
    ):
        runner = Runner(settings, requests, results)
        try:
            uvloop.run(runner.run())
        finally:
            click.echo(results.summary(), err=True)
        if results.missing:
            raise click.ClickException(f"{runner.why_unfinished}. {_RESUME}")


BATCH = SettingsCommand(
    "batch", BatchSettings, run_batch, short={"input_file": "-i", "output_file": "-o"}
)
