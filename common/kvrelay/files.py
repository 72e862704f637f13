"""Text files as people save them."""

import codecs
from pathlib import Path

from kvrelay.errors import StartupError

MAX_BYTES = 16 << 20


def decoded(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte order mark."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig")


def read_text(path: str, flag: str) -> str:
    """Lines come back ended by a newline alone."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(f"cannot read {flag} {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise StartupError(f"{flag} {path} is above the limit of {MAX_BYTES} bytes")
    try:
        text = decoded(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise StartupError(f"{flag} {path} is not text in UTF-8: save it in that encoding")
    return text.replace("\r\n", "\n").replace("\r", "\n")
