"""The little of JSON that the readers of calls need."""

import orjson

from kvrelay_gateway.text.scanner import Add, Reading, Scanner


def read_json(scanner: Scanner, add: Add) -> Reading[bool]:
    """Passes on one JSON value, by its quotes and brackets alone. Returns whether it ended."""
    depth, quoted, after_backslash = 0, False, False
    while character := (yield from scanner.peek()):
        if not quoted and (character == "<" or (not depth and character in ",}]")):
            break
        add(scanner.skip(1))
        if quoted:
            quoted, after_backslash = (
                after_backslash or character != '"',
                not after_backslash and character == "\\",
            )
        else:
            quoted = character == '"'
            depth += (character in "{[") - (character in "}]")
        if not depth and not quoted and character in '"}]':
            return True
    return False


def json_value(text: str) -> object:
    """What the JSON stands for, or NotImplemented if it is broken."""
    try:
        return orjson.loads(text)
    except ValueError:
        return NotImplemented


def escaped(text: str) -> str:
    """As it stands between the quotes of a string."""
    return orjson.dumps(text).decode()[1:-1]
