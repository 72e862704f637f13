"""`kvrelay status`: a cluster's workers and pairs, as its gateway sees them."""

import contextlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

from kvrelay.runtime.flags import flag
from kvrelay_cli.http_client import ClientSettings, NoAnswerError, ask_gateway
from kvrelay_cli.kinds import describe, encoder_kinds_among, kinds_among, unusable_encoders

WATCH_SECONDS = 1.0
_COLUMNS = ("id", "role", "state", "kernels", "transport", "running", "waiting", "queued_tokens")


@dataclass(frozen=True, kw_only=True)
class StatusSettings(ClientSettings):
    json: bool = flag(False, "Print /status as it is.")
    watch: bool = flag(False, "Show it again every second, until Ctrl-C.")


def run_status(settings: StatusSettings) -> None:
    """Show each worker's state, and how KV travels between them."""
    if not settings.watch:
        click.echo(_report(settings))
        return
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                report = _report(settings)
            except NoAnswerError as error:  # A gateway that is restarting will be back.
                report = error.message
            click.clear()
            click.echo(report + "\n")
            time.sleep(WATCH_SECONDS)


def speed_of(pair: dict[str, Any]) -> str:
    return f"{pair['bytes_per_second'] / 1e6:,.1f} MB/s"


def _report(settings: StatusSettings) -> str:
    status = ask_gateway(settings)
    if settings.json:
        return json.dumps(status, indent=2)
    takes_images = any(worker.get("max_image_tokens") for worker in status["workers"])
    columns = (*_COLUMNS, "media_encoded") if takes_images else _COLUMNS
    workers = [
        [
            *(worker[name] for name in columns),
            "{kv_blocks_held}/{kv_blocks_total}".format(**worker),
        ]
        for worker in status["workers"]
    ]
    lines = _table([*columns, "kv_blocks"], workers)
    if pairs := [[p["prefill"], p["decode"], p["lane"], speed_of(p)] for p in status["pairs"]]:
        lines += ["", *_table(["from", "to", "lane", "speed"], pairs)]
    for group, who, what in (
        (kinds_among, "workers", "answers"),
        (encoder_kinds_among, "encode workers", "embeddings"),
    ):
        if len(kinds := group(status["workers"])) > 1:
            lines += ["", f"The {who} are of {len(kinds)} kinds, whose {what} differ:"]
            lines += [f"  {line}" for line in describe(kinds)]
    lines += unusable_encoders(status["workers"])
    lines += [f"KV does not get from {pair[0]} to {pair[1]}" for pair in status["broken_pairs"]]
    lines += [f"Not ready: {status['not_ready']}"] if status["not_ready"] else []
    lost = (worker for worker in status["workers"] if worker["connection_error"])
    return "\n".join([*lines, *("{address}: {connection_error}".format(**each) for each in lost)])


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [heading, *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
