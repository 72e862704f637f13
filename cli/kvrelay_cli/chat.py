"""`kvrelay chat`: a conversation with a server, in the terminal."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from kvrelay.runtime.flags import flag
from kvrelay_cli.attachments import KINDS, read_attachment
from kvrelay_cli.http_client import AccessSettings

if TYPE_CHECKING:
    from kvrelay.client import Client, Stream

_COMMANDS_A_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True, kw_only=True)
class ChatSettings(AccessSettings):
    address: str = flag("127.0.0.1:50051", "The gateway's gRPC address.")
    tls: bool = flag(False, "Connect with TLS. --tls-ca implies it.")
    system: str | None = flag(None, "A system message.", kind=str)
    # Scripts often use KVRELAY_IMAGE for a container's image, so these two have no variable.
    image: str | None = flag(
        None, "A PNG, JPEG, WebP or GIF file for the first message.", kind=str, from_variable=False
    )
    video: str | None = flag(
        None, "An MP4 or WebM file for the first message.", kind=str, from_variable=False
    )
    temperature: float | None = flag(
        None,
        "0 always picks the likeliest token. [default: the model's]",
        kind=float,
        low=0,
        high=100,
    )
    max_tokens: int | None = flag(None, "For each answer. [default: the server's]", kind=int, low=1)


class _Conversation:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._opening = [{"role": "system", "content": settings.system}] if settings.system else []
        self._history: list[dict[str, Any]] = list(self._opening)
        named = {kind: getattr(settings, kind) for kind in KINDS}
        self.attached = [
            read_attachment(kind, name) for kind, name in named.items() if name is not None
        ]
        """The parts that go with the next message."""

    def take(self, line: str, client: "Client") -> None:
        command, *rest = line.split(maxsplit=1)
        if line == "/reset":
            self._history, self.attached = list(self._opening), []
        elif command.startswith("/") and command[1:] in KINDS:
            self.attached.append(read_attachment(command[1:], "".join(rest)))
            if sys.stdin.isatty():
                click.secho("It goes with your next message.", dim=True, err=True)
        else:
            self._ask(line, client)

    def _ask(self, text: str, client: "Client") -> None:
        from kvrelay.client import AuthenticationError, InvalidRequestError, KvrelayError

        settings = self._settings
        options: Any = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
        question = {"role": "user", "content": [*self.attached, {"type": "text", "text": text}]}
        try:
            with client.chat([*self._history, question], **options) as stream:
                self._history += [question, {"role": "assistant", "content": _show(stream)}]
            self.attached = []
        except KvrelayError as error:
            if isinstance(error, AuthenticationError) or not sys.stdin.isatty():
                raise
            refused = isinstance(error, InvalidRequestError)
            hint = "/reset forgets the conversation" if refused else "Try again"
            if refused and self.attached:  # Otherwise a bad file would fail each later message.
                self.attached, hint = [], f"The message's files are dropped, and {hint}"
            raise click.ClickException(f"{settings.address}: {error}. {hint}.") from error


def run_chat(settings: ChatSettings) -> None:
    """Talk to a server. Each line is a message; /reset starts afresh, and Ctrl-D ends it.

    /image FILE and /video FILE attach a file to the next message.
    """
    from kvrelay.client import AuthenticationError, Client, KvrelayError

    conversation, tls = _Conversation(settings), settings.tls_ca or settings.tls
    try:
        with Client(settings.address, api_key=settings.api_key, tls=tls) as client:
            for line in _lines():
                try:
                    conversation.take(line, client)
                except click.ClickException as error:
                    if not sys.stdin.isatty():
                        raise
                    click.secho(error.message, fg="red", err=True)
        if conversation.attached and not sys.stdin.isatty():
            raise click.ClickException("a file was attached, but no message came after it")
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
