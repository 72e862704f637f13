"""The main loop of a process that `Sandboxes` has started.

It reads a job and its input. It answers with a line that has the outcome and a length, and then
plain data, so nothing else comes back from where the job ran. The kernel enforces a job's limits on
time and memory, so they hold even inside one operation such as `9 ** (9 ** 9)`.
"""

import contextlib
import gc
import marshal
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

DRAFT = "draft"
"""The outcome of an answer that another will follow. Each has the job's limits to itself."""

Answers = Iterator[tuple[str, bytes]]


def serve(run: Callable[[dict[str, Any], bytes], Answers]) -> None:
    """A job is a marshalled dict, whose `seconds` of processor time and `memory` are its limits."""
    # A signal that is sent to the whole service is for the parent, which may still be draining.
    # This process ends when its input does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    def answer(described: bytes, given: bytes) -> None:
        job = marshal.loads(described)
        answers, outcome = run(job, given), DRAFT
        while outcome == DRAFT:
            try:
                with _limited(job["seconds"], job["memory"]):
                    outcome, data = next(answers)
            except MemoryError:
                outcome, data = "exceeded", b"memory"
            sys.stdout.buffer.writelines((f"{outcome} {len(data)}\n".encode(), data))
            sys.stdout.buffer.flush()

    values = (sys.stdin.buffer.read(int(size)) for size in sys.stdin.buffer)
    gc.freeze()
    for described in values:
        answer(described, next(values))
        # A cycle may hold a job's input, which would count against the next job's memory.
        gc.collect()
        gc.freeze()  # What is left stays for good, and need not be scanned again.


@contextlib.contextmanager
def _limited(seconds: float, memory: int) -> Iterator[None]:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    memory = memory if most == resource.RLIM_INFINITY else min(memory, most)
    resource.setrlimit(resource.RLIMIT_AS, (memory, most))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
