import json
from dataclasses import dataclass
from typing import Any

import click

from kvrelay.flags import flag
from kvrelay_cli.http_client import AccessSettings, call, error_of, trusting

_COLUMNS = ("id", "role", "state", "kernels", "transport", "running", "waiting", "kv_blocks_held")


@dataclass(frozen=True, kw_only=True)
class ClientSettings(AccessSettings):
    url: str = flag("http://127.0.0.1:8000", "The gateway's HTTP address.")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    json: bool = flag(False, "Print /status as it is.")


def fetch_status(settings: ClientSettings) -> Any:
    scheme = "" if "://" in settings.url else "https://" if settings.tls_ca else "http://"
    url = scheme + settings.url
    tls = trusting(settings.tls_ca, "--tls-ca") if settings.tls_ca else None
    try:
        with call(f"{url.rstrip('/')}/status", api_key=settings.api_key, tls=tls) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        reason = error_of(error)["message"] if isinstance(error, OSError) else error
        raise click.ClickException(f"no status from {url}: {reason}") from error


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
    for worker in status["workers"]:
        if worker["connection_error"]:
            click.echo(f"{worker['address']}: {worker['connection_error']}")
