"""What the writers of grammars share: llguidance's Lark syntax, its errors, and their bounds."""

import json
import marshal
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from kvrelay.runtime.sandboxes import Sandboxes
from kvrelay.runtime.threads import STACK_BYTES

T = TypeVar("T", bound=Hashable)

MAX_GRAMMAR_BYTES = 1 << 20
SECONDS, MEMORY = 10, 512 << 20  # For llguidance to compile one grammar.
_SANDBOXES = Sandboxes("kvrelay_gateway.text.grammar_sandbox")

_NOISE = re.compile(
    r"^((at )?\d+\(\d+\): )+|failed to compile JSON schema: |\n +while processing .*"
    r"|regex parse error:\n(?: .*\n)+error: |: json-schema:///\S*",
    re.MULTILINE,
)


class FormatError(Exception):
    """Its message is written to follow the name of the field that holds the format."""


def unenforceable(reason: str) -> FormatError:
    return FormatError(f"cannot be enforced: {reason}")


def check_limit(value: int, limit: int, because: str, *, of: str) -> None:
    if value > limit:
        raise FormatError(f"{of} {value}, above the limit of {limit} ({because})")


def check_size(size: int) -> None:
    check_limit(size, MAX_GRAMMAR_BYTES, "a grammar's size", of="has a size in bytes of")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def complaint_about(body: str) -> str:
    """Why llguidance refuses a rule with this body. Empty if it does not."""
    return error_in(f"start: {body}")


def error_in(grammar: str, first_byte_id: int | None = None) -> str:
    """The same for a whole grammar. With the id of a `byte_tokenizer`, it builds a matcher too."""
    job = {"seconds": SECONDS, "memory": MEMORY + STACK_BYTES, "first_byte_id": first_byte_id}
    outcome, error = _SANDBOXES.run(marshal.dumps(job), grammar.encode())
    if outcome != "done":  # When llguidance runs out of memory, its process crashes.
        limit = f"the limit of {SECONDS} s or {MEMORY >> 20} MiB"
        raise unenforceable(f"compiling it takes more than {limit}; combine fewer patterns")
    return _reason_in(error.decode())


def _reason_in(error: str) -> str:
    """Removes positions in the generated grammar, which mean nothing to the caller."""
    return " ".join(_NOISE.sub("", re.split(r"\n +\d+ \|", error)[0]).split())[:500]


def derivable(productions: Sequence[tuple[T, Sequence[T]]]) -> dict[T, None]:
    """Returns the symbols that can derive a finite text, each after those that it needs."""
    missing = [len(needed) for _, needed in productions]
    users = defaultdict[T, list[int]](list)
    for index, (_, needed) in enumerate(productions):
        for symbol in needed:
            users[symbol].append(index)
    found, pending = dict[T, None](), [head for head, needed in productions if not needed]
    while pending:
        found[symbol := pending.pop()] = None
        for index in users.pop(symbol, ()):
            missing[index] -= 1
            if not missing[index]:
                pending.append(productions[index][0])
    return found
