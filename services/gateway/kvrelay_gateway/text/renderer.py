"""Renders chat templates in sandbox processes, within limits on time, memory and output."""

import marshal
from typing import Any

from kvrelay.runtime.sandboxes import Sandboxes

# Each limit is a base, and a share that grows with the chat.
SECONDS, SECONDS_PER_MESSAGE, SECONDS_PER_BYTE = 2, 0.015, 1e-6
MAX_SECONDS = 30
CHARACTERS, CHARACTERS_PER_BYTE = 1 << 20, 8
MEMORY, MEMORY_PER_BYTE = 256 << 20, 32

# The version of marshal's format that writes a repeated value in full, as JSON would, so that its
# size is the chat's. JSON itself takes ten times as long. Only the sandbox ever reads this format.
UNSHARED = 2


class TemplateRefusedError(Exception):
    """The template raised an error for this chat."""


class TemplateBrokenError(Exception):
    """The template is malformed or passed a limit. The message follows the template's name."""


class Renderer:
    """For use from any thread."""

    def __init__(self) -> None:
        self._sandboxes = Sandboxes("kvrelay_gateway.text.sandbox")

    def render(self, source: str, variables: dict[str, Any]) -> str:
        given = marshal.dumps(variables, UNSHARED)
        size, messages = len(given), len(variables["messages"])
        seconds = SECONDS + SECONDS_PER_MESSAGE * messages + SECONDS_PER_BYTE * size
        job = {
            "source": source,
            "seconds": min(seconds, MAX_SECONDS),
            "characters": CHARACTERS + CHARACTERS_PER_BYTE * size,
            "memory": MEMORY + MEMORY_PER_BYTE * size,
        }
        outcome, data = self._sandboxes.run(marshal.dumps(job), given)
        match outcome, data.decode(errors="surrogatepass"):
            case "text", text:
                return text
            case "raised", reason:
                raise TemplateRefusedError(reason)
            case "malformed", complaint:
                raise TemplateBrokenError(complaint)
            case "crashed", _:
                raise TemplateBrokenError("crashed its process")
            case "exceeded", "characters":
                limit = f"{job['characters']} characters of output"
            case "exceeded", "memory":
                limit = f"{job['memory']} bytes of memory"
            case _:
                limit = f"{job['seconds']:.1f} s of processor time"
        raise TemplateBrokenError(f"passed its limit of {limit}")
