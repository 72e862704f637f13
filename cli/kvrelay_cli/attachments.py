"""Reads the images and videos that `kvrelay chat` attaches to a message."""

import contextlib
import os
import shlex
from typing import Any

import click

from kvrelay.media.limits import MAX_FILE_BYTES

KINDS = ("image", "video")


def read_attachment(kind: str, name: str) -> dict[str, Any]:
    """Returns a message's part. Only the gateway judges what is in the file."""
    if not name:
        raise click.ClickException(f"no {kind} is named: give the path of a file")
    try:
        with open(_path_of(name), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise click.ClickException(f"cannot read the {kind} {name}: {reason}") from error
    if not data:
        raise click.ClickException(f"the {kind} {name} is empty")
    if len(data) > MAX_FILE_BYTES:
        raise click.ClickException(
            f"the {kind} {name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
        )
    return {"type": kind, kind: data}


def _path_of(name: str) -> str:
    """A terminal quotes or escapes the path of a file that is dropped on it."""
    if not os.path.exists(name):
        with contextlib.suppress(ValueError):  # It is not one word, as a shell reads it.
            [name] = shlex.split(name)
    return os.path.expanduser(name)
