"""The files that a command writes."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvrelay.runtime.errors import StartupError


def check_writable(flag: str, path: str, inputs: Iterable[str] = ()) -> None:
    """For before a long run. It truncates nothing."""
    for each in inputs:
        if Path(path).resolve() == Path(each).resolve():
            raise StartupError(f"{flag} would overwrite {each}, which is an input")
    with writing(flag, path):
        if Path(path).exists():
            Path(path).open("ab").close()
        else:
            tempfile.TemporaryFile(dir=Path(path).parent).close()


@contextlib.contextmanager
def writing(flag: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {flag} {path}: {error.strerror}") from error
