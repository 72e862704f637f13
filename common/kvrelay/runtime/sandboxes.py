"""Child processes for work on callers' input that may crash, hang or take much memory.

A thread could not be stopped, and would compete with every stream for the interpreter's lock.
`sandboxed.py` is the child's side.
"""

import contextlib
import fcntl
import os
import queue
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator

from kvrelay.runtime.sandboxed import DRAFT

IDLE_PROCESSES = 2
PIPE_BYTES = 1 << 20  # A long chat passes in one write, so neither side waits for the other.
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE
WAIT_SECONDS = 0.1  # For a process to become idle. Starting another takes about as long.


class Sandboxes:
    """For use from any thread. It has at most one process for each thread that is running a job."""

    def __init__(self, module: str, *arguments: str, **variables: str) -> None:
        """`variables` are added to the processes' environment."""
        self._variables = variables
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._idle = queue.Queue[_Process](IDLE_PROCESSES)
        self._processes = weakref.WeakSet[_Process]()

    def run(self, job: bytes, given: bytes) -> tuple[str, bytes]:
        """Returns the outcome and its data. For a job that passed a limit, those are "exceeded"
        and the limit's name. One that "crashed" has no data. If the process ended in any other
        way, which is not the input's fault, it raises ChildProcessError.
        """
        with self.running(job, given) as result:
            return result()

    @contextlib.contextmanager
    def running(self, job: bytes, given: bytes) -> Iterator[Callable[[], tuple[str, bytes]]]:
        """Starts a job, and gives a function that waits for its next answer."""
        process = self._take()
        try:
            process.start(job, given)
            yield process.result
        finally:
            self._give_back(process)

    def _give_back(self, process: "_Process") -> None:
        if process.is_idle:
            with contextlib.suppress(queue.Full):
                self._idle.put_nowait(process)
                return
        process.close()

    def _take(self) -> "_Process":
        wait = WAIT_SECONDS if len(self._processes) >= IDLE_PROCESSES else 0
        with contextlib.suppress(queue.Empty):
            while not (process := self._idle.get(timeout=wait)).alive:
                process.close()
            return process
        self._processes.add(process := _Process(self._command, self._variables))
        return process


class _Process:
    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self._child = child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables},
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, child)
        self.is_idle = True
        """Whether it can take another job. One that has passed a limit is not used again."""
        for pipe in filter(None, (child.stdin, child.stdout)):
            # Only Linux can, and only while the user's pipes are within their quota.
            with contextlib.suppress(AttributeError, PermissionError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def start(self, *values: bytes) -> None:
        assert self._child.stdin
        self.is_idle = False
        with contextlib.suppress(BrokenPipeError):
            for value in values:
                self._child.stdin.writelines((b"%d\n" % len(value), value))
            self._child.stdin.flush()

    def result(self) -> tuple[str, bytes]:
        child = self._child
        assert child.stdout
        if (line := child.stdout.readline()).endswith(b"\n"):
            outcome, size = line.split()
            if len(data := child.stdout.read(int(size))) == int(size):
                self.is_idle = outcome.decode() not in (DRAFT, "exceeded")
                return outcome.decode(), data
        if child.wait() == -signal.SIGPROF:
            return "exceeded", b"seconds"
        if -child.returncode in _CRASHES:
            return "crashed", b""
        raise ChildProcessError(f"a sandbox process ended with status {child.returncode}")


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # Closes its pipes, and waits for it.
        child.kill()
