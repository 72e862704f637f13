"""Renders and checks chats in sandbox processes, within limits on time, memory and output."""

import contextlib
import marshal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvrelay.runtime import sandboxed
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


class TemplateRefusedError(Exception):
    """The template raised an error for this chat, or would lose a part of it."""


class TemplateBrokenError(Exception):
    """The template is malformed or passed a limit. The message follows the template's name."""


class Renderer:
    """For use from any thread."""

    def __init__(self) -> None:
        module = "kvrelay_gateway.text.template.sandbox"
        self._sandboxes = Sandboxes(module, MALLOC_TOP_PAD_=str(SPARE_BYTES))
        self._waiters = ThreadPoolExecutor(MOST_AT_ONCE, "check")

    @contextlib.contextmanager
    def rendered(
        self, recipe: Recipe, messages: Messages, tools: Tools, variables: dict[str, Any]
    ) -> Iterator[str]:
        """Gives the prompt at once, and checks it while the block runs. If a part of the chat is
        missing, leaving the block raises TemplateRefusedError, in place of any other error.
        """
        given = marshal.dumps((messages, tools, variables), UNSHARED)
        size = len(given)
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(messages) + SECONDS_PER_BYTE * size
        limits = {
            "seconds": min(seconds, MAX_SECONDS),
            "characters": CHARACTERS + CHARACTERS_PER_BYTE * size,
            "memory": MEMORY + MEMORY_PER_BYTE * size,
        }
        job = marshal.dumps({"recipe": tuple(recipe), **limits})
        with contextlib.ExitStack() as running:
            answer = running.enter_context(self._sandboxes.running(job, given))
            text = _text_of(*answer(), limits)
            # The block may take seconds, so another thread frees the process as soon as it is done.
            verdict = self._waiters.submit(_last_answer, answer, running.pop_all())
        try:
            yield text
        finally:
            _text_of(*verdict.result(), limits)


def _last_answer(
    answer: Callable[[], tuple[str, bytes]], running: contextlib.ExitStack
) -> tuple[str, bytes]:
    with running:
        return answer()


def _text_of(outcome: str, data: bytes, limits: dict[str, float]) -> str:
    match outcome, data.decode(errors="surrogatepass"):
        case sandboxed.DRAFT | "whole", text:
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
