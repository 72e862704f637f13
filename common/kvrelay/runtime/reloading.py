"""A value that is read from files, and read again whenever they change."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.keepalive import PERIOD_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reloaded(Generic[T]):
    """`read` raises StartupError for bad files. After the start, the last good value then stays."""

    def __init__(self, paths: Iterable[str | None], read: Callable[[], T]) -> None:
        self._paths, self._read = [os.path.expanduser(path) for path in paths if path], read
        self._seen = self._loaded = self._state()
        self.value = read()
        self.error = ""
        """Why the files as they are now were not taken."""
        if self._paths:
            threading.Thread(target=_follow, args=[weakref.ref(self)], daemon=True).start()

    def check(self) -> None:
        """It waits until they are the same twice in a row, since an edit may be half written."""
        earlier, self._seen = self._seen, self._state()
        if self._seen != earlier or self._seen == self._loaded:
            return
        self._loaded = self._seen
        try:
            self.value, self.error = self._read(), ""
            log.info("read again: %s", ", ".join(self._paths))
        except StartupError as error:
            self.error = str(error)
            log.error("%s; the last good version stays in use", error)

    def _state(self) -> list[object]:
        """Links are followed, since Kubernetes changes a Secret's files by moving one."""
        return list(map(_identity, self._paths))


def _identity(path: str) -> object:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    # A pipe, as from <(command), can be read only once.
    return os.path.isfile(path) and (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _follow(reference: "weakref.ref[Reloaded[Any]]") -> None:
    """A thread, so that neither a large file nor a slow disk holds up the event loop."""
    while files := reference():
        files.check()
        del files
        time.sleep(PERIOD_SECONDS)
