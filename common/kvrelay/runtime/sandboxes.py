"""Child processes for work on callers' input that may crash, hang or take much memory.

A thread could not be stopped, and would compete with every stream for the interpreter's lock.
`sandboxed.py` is the child's side.
"""

import contextlib
import queue
import signal
import subprocess
import sys
import weakref

IDLE_PROCESSES = 2
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE
WAIT_SECONDS = 0.1  # For a process to become idle. Starting another takes about as long.


class Sandboxes:
    """For use from any thread. It has at most one process for each thread that is running a job."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._idle = queue.Queue[_Process](IDLE_PROCESSES)
        self._processes = weakref.WeakSet[_Process]()

    def run(self, job: bytes, given: bytes) -> tuple[str, bytes]:
        """Returns the outcome and its data. For a job that passed a limit, those are "exceeded"
        and the limit's name. One that "crashed" has no data. If the process ended in any other
        way, which is not the input's fault, it raises ChildProcessError.
        """
        process = self._take()
        result = process.run(job, given)
        if result[0] not in ("exceeded", "crashed"):
            with contextlib.suppress(queue.Full):
                self._idle.put_nowait(process)
                return result
        process.close()
        return result

    def _take(self) -> "_Process":
        wait = WAIT_SECONDS if len(self._processes) >= IDLE_PROCESSES else 0
        with contextlib.suppress(queue.Empty):
            while not (process := self._idle.get(timeout=wait)).alive:
                process.close()
            return process
        self._processes.add(process := _Process(self._command))
        return process


class _Process:
    def __init__(self, command: list[str]) -> None:
        self._child = child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.close = weakref.finalize(self, _end, child)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def run(self, *values: bytes) -> tuple[str, bytes]:
        child = self._child
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError):
            for value in values:
                child.stdin.writelines((b"%d\n" % len(value), value))
            child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            outcome, size = line.split()
            if len(data := child.stdout.read(int(size))) == int(size):
                return outcome.decode(), data
        if child.wait() == -signal.SIGPROF:
            return "exceeded", b"seconds"
        if -child.returncode in _CRASHES:
            return "crashed", b""
        raise ChildProcessError(f"a sandbox process ended with status {child.returncode}")


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # Closes its pipes, and waits for it.
        child.kill()
