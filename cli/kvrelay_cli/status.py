import json
from dataclasses import dataclass
from typing import Any

import click

from kvrelay.flags import flag
from kvrelay_cli.http_client import call

_COLUMNS = ("id", "role", "state", "kernels", "transport", "running", "waiting", "kv_blocks_held")


@dataclass(frozen=True, kw_only=True)
class ClientSettings:
    url: str = flag("http://127.0.0.1:8000", "The gateway's HTTP address.")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    json: bool = flag(False, "Print /status as it is.")


def fetch_status(settings: ClientSettings) -> Any:
    url = settings.url if "://" in settings.url else f"http://{settings.url}"
    try:
        with call(f"{url.rstrip('/')}/status") as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"no status from {url}: {error}") from error


def run_status(settings: StatusSettings) -> None:
    """Show each worker's state."""
    status = fetch_status(settings)
    if settings.json:
        click.echo(json.dumps(status, indent=2))
        return
    rows = [_COLUMNS, *([str(worker[name]) for name in _COLUMNS] for worker in status["workers"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
