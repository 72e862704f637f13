"""Reads text files in UTF-8 or UTF-16, with or without a byte order mark."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from kvrelay.runtime.errors import StartupError

MAX_BYTES = 16 << 20
UNICODE = ("utf_8", "utf_16")  # No file is valid as both, since UTF-16 needs its byte order mark.


def decoded(data: bytes, encodings: Sequence[str] = UNICODE) -> str:
    """The text in the likeliest of these encodings. Raises ValueError if it is in none of them."""
    from charset_normalizer import from_bytes  # Slow to import, and most commands read no file.

    # By default the library refuses text that looks untidy, as keys and templates do, and obeys
    # words such as "encoding=..." in the text itself.
    match = from_bytes(
        data, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise ValueError("it is not text in UTF-8; save it in that encoding")
    return str(match)


def read_text(path: str, flag: str) -> str:
    """Converts line endings to "\\n". `flag` names the file in errors."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise StartupError(f"{flag} {path} is above the limit of {MAX_BYTES} bytes")
        return decoded(data).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot read {flag} {path}: {reason}") from error


def path_of(file: IO[bytes]) -> Path:
    """For a library that takes only a path, when the file has no name."""
    return Path(f"/dev/fd/{file.fileno()}")
