"""Renders and checks chats in sandbox processes, within limits on time, memory and output."""

import contextlib
import marshal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from kvrelay.runtime.sandboxes import Sandboxes
from kvrelay_gateway.text.template.fitting import Messages, Recipe, Tools

# Each limit is a base, and a share that grows with the chat.
SECONDS, SECONDS_PER_MESSAGE, SECONDS_PER_BYTE = 2, 0.015, 1e-6
MAX_SECONDS = 30
CHARACTERS, CHARACTERS_PER_BYTE = 1 << 20, 8
MEMORY, MEMORY_PER_BYTE = 256 << 20, 32
SPARE_BYTES = 8 << 20  # Freed memory that a process keeps, or each chat would fault it in again.
MOST_AT_ONCE = 32  # Chats that are being checked. The gateway has fewer threads that render.

# The version of marshal's format that writes a repeated value in full, as JSON would, so that its
# size is the chat's. JSON itself takes ten times as long. Only the sandbox ever reads this format.
UNSHARED = 2

_SANDBOXES = Sandboxes("kvrelay_gateway.text.template.sandbox", MALLOC_TOP_PAD_=str(SPARE_BYTES))
_CHECKERS = ThreadPoolExecutor(MOST_AT_ONCE, "check")


class TemplateRefusedError(Exception):
    """The template raised an error for this chat, or would lose a part of it."""


class TemplateBrokenError(Exception):
    """The template is malformed or passed a limit. The message follows the template's name."""


@contextlib.contextmanager
def rendered(
    recipe: Recipe, messages: Messages, tools: Tools, variables: dict[str, Any]
) -> Iterator[str]:
    """Gives the prompt, while a second process checks it. If a part of the chat is missing,
    leaving the block raises TemplateRefusedError, in place of any error of the block's own.
    """
    given = marshal.dumps((messages, tools, variables), UNSHARED)
    size = len(given)
    seconds = SECONDS + SECONDS_PER_MESSAGE * len(messages) + SECONDS_PER_BYTE * size
    limits = {
        "seconds": min(seconds, MAX_SECONDS),
        "characters": CHARACTERS + CHARACTERS_PER_BYTE * size,
        "memory": MEMORY + MEMORY_PER_BYTE * size,
    }

    def run(*, checks: bool) -> str:
        job = marshal.dumps({"recipe": tuple(recipe), "checks": checks, **limits})
        return _text_of(*_SANDBOXES.run(job, given), limits)

    check = _CHECKERS.submit(run, checks=True)
    try:
        text = run(checks=False)
    except Exception:
        wait([check])  # Or a caller could start checks faster than they end.
        raise
    try:
        yield text
    finally:
        check.result()


def _text_of(outcome: str, data: bytes, limits: dict[str, float]) -> str:
    match outcome, data.decode(errors="surrogatepass"):
        case "done", text:
            return text
        case "lost", field:
            raise TemplateRefusedError(f"it would drop or move text of {field}")
        case "raised", reason:
            raise TemplateRefusedError(reason)
        case "malformed", complaint:
            raise TemplateBrokenError(complaint)
        case "crashed", _:
            raise TemplateBrokenError("crashed its process")
        case "exceeded", "characters":
            limit = f"{limits['characters']} characters of output"
        case "exceeded", "memory":
            limit = f"{limits['memory']} bytes of memory"
        case _:
            limit = f"{limits['seconds']:.1f} s of processor time"
    raise TemplateBrokenError(f"passed its limit of {limit}")
