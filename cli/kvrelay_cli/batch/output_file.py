"""The file of results, which is also the only record of what has been done.

Results are only ever appended, by the one process that holds the file's lock. So a kill can damage
only the last line, and the next run removes that line and sends its request again.
"""

import codecs
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from pydantic_core import to_json

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.batch.input_file import InputFile
from kvrelay_cli.batch.lines import shown


class OutputFile:
    """Opening it changes nothing unless every line in it is a result of `requests`."""

    def __init__(self, name: str, requests: InputFile) -> None:
        self._name, self._requests = name, requests
        self.missing = set(requests.ids)
        self._errors = 0
        self._first_error = ""
        self._write_failure: OSError | None = None
        path = Path(os.path.expanduser(name))
        with self._writing():
            if path.exists() and not path.is_file():
                raise StartupError(f"-o {name} must be a regular file, since it is read back")
            self._file = path.open("a+b", buffering=0)
            try:
                self._claim()
                self._read_results()
            except BaseException:
                self._file.close()
                raise
        self._found = len(requests.ids) - len(self.missing)

    def add(self, result: dict[str, Any]) -> None:
        with self._writing():
            if self._write_failure:  # Nothing may follow a line that was written only in part.
                raise self._write_failure
            rest = memoryview(to_json(result) + b"\n")
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError as error:
                self._write_failure = error
                raise
        self._count(result)

    def close(self) -> None:
        with self._writing(), self._file:
            os.fsync(self._file)

    def summary(self) -> str:
        total = len(self._requests.ids)
        text = f"{self._name} has results for {total - len(self.missing)} of {total} lines"
        text += f", {self._found} from earlier runs." if self._found else "."
        if self._errors:
            text += f" Errors: {self._errors}. The first: {self._first_error}"
        return text

    def _claim(self) -> None:
        if os.path.samestat(os.fstat(self._file.fileno()), self._requests.stat):
            raise StartupError(f"-o {self._name} is the same file as -i {self._requests.name}")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another kvrelay batch is writing -o {self._name}") from None

    def _read_results(self) -> None:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            line = b"\n"
            for number, line in enumerate(reader, 1):
                try:
                    if text := line.removeprefix(codecs.BOM_UTF8).strip():
                        self._accept(number, orjson.loads(text))
                except orjson.JSONDecodeError:
                    if line.endswith(b"\n") or not self._starts_a_missing_result(line):
                        raise self._foreign(number, "is not JSON") from None
                    self._file.truncate(reader.tell() - len(line))
                    return
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def _accept(self, number: int, result: Any) -> None:
        if not (isinstance(result, dict) and isinstance(result.get("id"), str)):
            raise self._foreign(number, "is not a batch result")
        if result["id"] not in self._requests.ids:
            whose = f"custom_id {shown(result.get('custom_id'))}"
            problem = f"({whose}) answers a request that -i {self._requests.name} does not have"
            raise self._foreign(number, problem)
        self._count(result)

    def _starts_a_missing_result(self, torn: bytes) -> bool:
        starts = (b'{"id":"%b"' % each.encode() for each in self.missing)
        return any(start.startswith(torn[: len(start)]) for start in starts)

    def _count(self, result: dict[str, Any]) -> None:
        self.missing.discard(result["id"])
        if isinstance(error := result.get("error"), dict):
            self._errors += 1
            self._first_error = self._first_error or repr(str(error.get("message"))[:300])

    def _foreign(self, number: int, problem: str) -> StartupError:
        return StartupError(
            f"line {number} of -o {self._name} {problem}. Nothing was changed. "
            "Give another -o, or delete that line if you have edited its request"
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"cannot write -o {self._name}: {error.strerror}") from error
