"""The little of JSON that the readers of calls need."""

import re

import orjson

from kvrelay_gateway.text.scanner import Add, Reading, Scanner

_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')


def read_json(scanner: Scanner, add: Add, as_written: Add | None = None) -> Reading[bool]:
    """Passes on one JSON value, by its quotes and brackets alone. Returns whether it ended.

    Models put code in strings without escaping all of it. `add` gets that mended.
    """
    depth, quoted = 0, False
    while character := (yield from scanner.peek()):
        if not quoted and (character == "<" or (not depth and character in ",}]")):
            break
        if quoted and character == "\\":
            written = scanner.skip((yield from _escape_length(scanner)))
            add(written if len(written) > 1 else escaped(written))
        else:
            written = scanner.skip(1)
            add(escaped(written) if quoted and written < " " else written)
        if as_written:
            as_written(written)
        if character == '"':
            quoted = not quoted
        elif not quoted:
            depth += (character in "{[") - (character in "}]")
        if not depth and not quoted and character in '"}]':
            return True
    return False


def _escape_length(scanner: Scanner) -> Reading[int]:
    """It is 1 if the backslash that comes next begins none of JSON's escapes, as in \\d."""
    if (yield from scanner.peek(1)) == "u":
        yield from scanner.peek(5)
    escape = _ESCAPE.match(scanner.ahead(0, 6))
    return escape.end() if escape else 1


def json_value(text: str) -> object:
    """What the JSON stands for, or NotImplemented if it is broken."""
    try:
        return orjson.loads(text)
    except ValueError:
        return NotImplemented


def escaped(text: str) -> str:
    """As it stands between the quotes of a string."""
    return orjson.dumps(text).decode()[1:-1]
