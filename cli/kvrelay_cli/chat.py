"""`kvrelay chat`: a conversation with a server, in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from kvrelay.runtime.flags import flag
from kvrelay_cli.http_client import AccessSettings

if TYPE_CHECKING:
    from kvrelay.client import Stream

_COMMANDS_A_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(AccessSettings):
    address: str = flag("127.0.0.1:50051", "The gateway's gRPC address.")
    tls: bool = flag(False, "Connect with TLS. --tls-ca implies it.")
    system: str | None = flag(None, "A system message.", kind=str)
    temperature: float | None = flag(
        None,
        "0 always picks the likeliest token. [default: the model's]",
        kind=float,
        low=0,
        high=100,
    )
    max_tokens: int | None = flag(None, "For each answer. [default: the server's]", kind=int, low=1)


def run_chat(settings: ChatSettings) -> None:
    """Talk to a server. Each line is a message; /reset starts afresh, and Ctrl-D ends it."""
    from kvrelay.client import AuthenticationError, Client, InvalidRequestError, KvrelayError

    opening = [{"role": "system", "content": settings.system}] if settings.system else []
    history: list[dict[str, Any]] = list(opening)
    options: Any = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    tls = settings.tls_ca or settings.tls
    try:
        with Client(settings.address, api_key=settings.api_key, tls=tls) as client:
            for line in _lines():
                if line == "/reset":
                    history = list(opening)
                    continue
                question = {"role": "user", "content": line}
                try:
                    with client.chat([*history, question], **options) as stream:
                        history += [question, {"role": "assistant", "content": _show(stream)}]
                except KvrelayError as error:
                    if isinstance(error, AuthenticationError) or not sys.stdin.isatty():
                        raise
                    too_much = isinstance(error, InvalidRequestError)
                    hint = "/reset forgets the conversation" if too_much else "Try again"
                    click.secho(f"{settings.address}: {error}. {hint}.", fg="red", err=True)
    except AuthenticationError as error:
        raise click.ClickException(
            f"{settings.address} needs a valid --api-key: {error}"
        ) from error
    except KvrelayError as error:
        raise click.ClickException(f"{settings.address}: {error}") from error


def show_piece(reasoning: str, text: str) -> None:
    if reasoning:
        click.secho(_COMMANDS_A_TERMINAL.sub("", reasoning), dim=True, nl=False, err=True)
    click.echo(_COMMANDS_A_TERMINAL.sub("", text), nl=False)


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)

    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip():
                yield line
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            click.echo("\nCtrl-D ends the conversation.", err=True)


def _show(stream: "Stream") -> str:
    """Returns the answer, or as much as there was of it before Ctrl-C."""
    texts: list[str] = []
    with contextlib.suppress(KeyboardInterrupt):
        for piece in stream:
            show_piece(piece.reasoning, piece.text)
            texts.append(piece.text)
    click.echo()
    return "".join(texts)
