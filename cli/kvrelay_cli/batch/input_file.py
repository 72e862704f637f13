"""Reads a batch file one line at a time. Only a few hashes of each line stay in memory."""

import codecs
import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.batch.lines import (
    ID_PREFIX,
    BadLineError,
    Line,
    Request,
    custom_id_of,
    parse_object,
    request_of,
    shown,
)

MAX_LINE_CHARACTERS = 128 << 20  # Twice the largest body that a gateway takes, with images.
_ONE_A_LINE = "a batch file has one whole request on each line"


class InputFile:
    """Opening it reads it through once, and refuses a file that is not a batch file at all."""

    def __init__(self, name: str) -> None:
        self.name, path = name, Path(os.path.expanduser(name))
        try:
            if path.exists() and not path.is_file():
                raise StartupError(f"-i {name} must be a regular file, since it is read again")
            data = path.open("rb")
        except OSError as error:
            raise StartupError(f"cannot read -i {name}: {error.strerror}") from error
        self.stat = os.fstat(data.fileno())
        # An undecodable character is kept as a surrogate, so that it spoils only its own line.
        if data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self._file = io.TextIOWrapper(data, "utf-16", errors="surrogatepass")
        else:
            self._file = io.TextIOWrapper(data, "utf-8", errors="surrogateescape")
        try:
            self._check_form()
            self.ids = {line.id for line in self.lines()}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def lines(self) -> Iterator[Line]:
        """A line's id hashes its text, and how many earlier lines have its custom_id.

        So it survives new line endings, another encoding, and added or reordered requests.
        """
        earlier: dict[bytes, tuple[int, int]] = {}  # The first line's number, and how many so far.
        for number, text in self._texts():
            custom_id, content = _parse(text)
            key = _hash(f"id {custom_id}" if custom_id else f"text {text}")
            first, count = earlier.get(key, (number, 0))
            earlier[key] = first, count + 1
            if custom_id and count:
                # Its result has no custom_id, or it could be taken for the first line's result.
                message = f"custom_id is {shown(custom_id)}, as on line {first}, and must be unique"
                custom_id, content = None, BadLineError("duplicate_custom_id", message)
            yield Line(ID_PREFIX + _hash(f"{count} {text}").hex(), number, custom_id, content)

    def _texts(self) -> Iterator[tuple[int, str]]:
        """The lines that are not blank. A line above the limit is cut one character beyond it."""
        self._file.seek(0)
        number = 0
        try:
            while text := self._file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
                    while (rest := self._file.readline(1 << 20)) and not rest.endswith("\n"):
                        pass
                    yield number, text
                elif text := text.lstrip("\ufeff").strip():  # Joined files have several BOMs.
                    yield number, text
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read -i {self.name}: {error}") from error

    def _check_form(self) -> None:
        first = last = ""
        has_object = False
        for _, last in self._texts():
            first = first or last
            has_object = has_object or (last[0], last[-1]) == ("{", "}")
        if not first:
            problem = "has no requests"
        elif first[0] == "[" and (last[-1] == "]" or not has_object):
            problem = f"is a JSON array, but {_ONE_A_LINE}; `jq -c '.[]'` converts it"
        elif (first, last) == ("{", "}"):
            problem = f"is indented JSON, but {_ONE_A_LINE}; `jq -c .` converts it"
        elif "\0" in first and not has_object:
            problem = "is not text in UTF-8; save it in that encoding"
        elif not has_object:
            problem = f"has no line that is a JSON object: it begins with {first[:40]!a}"
        else:
            return
        raise StartupError(f"-i {self.name} {problem}")


def _parse(text: str) -> tuple[str | None, Request | BadLineError]:
    if len(text) > MAX_LINE_CHARACTERS:
        message = f"it is longer than the limit of {MAX_LINE_CHARACTERS} characters"
        return None, BadLineError("line_too_long", message)
    custom_id = None
    try:
        fields = parse_object(text)
        custom_id = custom_id_of(fields)
        return custom_id, request_of(fields)
    except BadLineError as error:
        return custom_id, error


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]
