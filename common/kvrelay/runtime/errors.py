from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class StartupError(Exception):
    """A service cannot start. The message is for the operator, and needs no traceback."""


def first_reason(error: "ValidationError") -> str:
    """Describes the first error that pydantic found, naming the field and its value."""
    first = error.errors()[0]
    name = next(part for part in reversed(first["loc"]) if isinstance(part, str))
    if first["type"] == "missing":
        return f"{name} is missing"
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    return f"{name} is {first['input']!r} ({first['msg'][:1].lower() + first['msg'][1:]})"
