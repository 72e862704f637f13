"""Renders chat templates in sandbox processes, within limits on time, memory and output.

A thread could not be stopped, and would compete with every stream for the interpreter's lock.
"""

import contextlib
import marshal
import queue
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

# Each limit is a base, and a share that grows with the chat.
SECONDS, SECONDS_PER_MESSAGE, SECONDS_PER_BYTE = 2, 0.015, 1e-6
MAX_SECONDS = 30
CHARACTERS, CHARACTERS_PER_BYTE = 1 << 20, 8
MEMORY, MEMORY_PER_BYTE = 256 << 20, 32

# The version of marshal's format that writes a repeated value in full, as JSON would, so that its
# size is the chat's. JSON itself takes ten times as long. Only the sandbox ever reads this format.
UNSHARED = 2

IDLE_PROCESSES = 2
WAIT_SECONDS = 0.1  # For a process to become idle. Starting another takes about as long.


class TemplateRefusedError(Exception):
    """The template raised an error for this chat."""


class TemplateBrokenError(Exception):
    """The template is malformed or passed a limit. The message follows the template's name."""


class Renderer:
    """For use from any thread. It has at most one process for each thread that is rendering."""

    def __init__(self) -> None:
        self._idle = queue.Queue[_Process](IDLE_PROCESSES)
        self._processes = weakref.WeakSet[_Process]()

    def render(self, source: str, variables: dict[str, Any]) -> str:
        given = marshal.dumps(variables, UNSHARED)
        size, messages = len(given), len(variables["messages"])
        seconds = SECONDS + SECONDS_PER_MESSAGE * messages + SECONDS_PER_BYTE * size
        job = {
            "source": source,
            "seconds": min(seconds, MAX_SECONDS),
            "characters": CHARACTERS + CHARACTERS_PER_BYTE * size,
            "memory": MEMORY + MEMORY_PER_BYTE * size,
        }
        match self._run(marshal.dumps(job), given):
            case "text", text:
                return text
            case "raised", reason:
                raise TemplateRefusedError(reason)
            case "malformed", complaint:
                raise TemplateBrokenError(complaint)
            case "exceeded", "characters":
                limit = f"{job['characters']} characters of output"
            case "exceeded", "memory":
                limit = f"{job['memory']} bytes of memory"
            case _:
                limit = f"{job['seconds']:.1f} s of processor time"
        raise TemplateBrokenError(f"passed its limit of {limit}")

    def _run(self, *values: bytes) -> tuple[str, str]:
        process = self._take()
        result = process.run(*values)
        if result[0] != "exceeded":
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
        self._processes.add(process := _Process())
        return process


class _Process:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
        self._child = child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.close = weakref.finalize(self, _end, child)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def run(self, *values: bytes) -> tuple[str, str]:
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
                return outcome.decode(), data.decode(errors="surrogatepass")
        if child.wait() == -signal.SIGPROF:
            return "exceeded", "seconds"
        raise ChildProcessError(f"the chat template's process ended with status {child.returncode}")


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # Closes its pipes, and waits for it.
        child.kill()
