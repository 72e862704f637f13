"""The cores and memory that this process may use, within its cgroup's limits."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")


def usable_cores() -> int:
    """A CPU limit is rounded down, since threads beyond it would all be throttled together."""
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    quotas = (*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min([len(os.sched_getaffinity(0)), *(max(time // period, 1) for time, period in quotas)])


def processor_name() -> str:
    described = CPU_INFO.read_text() if CPU_INFO.exists() else ""
    found = re.search(r"^model name\s*: (.+)", described, re.MULTILINE)
    return found[1] if found else platform.machine()


def memory_bytes() -> tuple[int, int]:
    """Total and free memory, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    limits = (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))
    limit = min([memory.total, *(each for [each] in limits)])
    return limit, min(memory.available, limit - psutil.Process().memory_info().rss)


def return_freed_memory() -> None:
    """glibc keeps freed buffers for reuse. After loading a model that is 100 MB or more."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yields the files' numbers in our cgroup and each ancestor. Cgroup v2 has no `controller`."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controller in controllers.split(","):
            for group in (PurePosixPath(own), *PurePosixPath(own).parents):
                folder = CGROUPS / controller / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # Not mounted here, or "max".
                    numbers = [int(n) for f in files for n in (folder / f).read_text().split()]
                    if min(numbers) > 0:
                        yield numbers
