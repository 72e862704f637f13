"""What this machine, or this container, offers."""

import ctypes
import os
import sys
from pathlib import Path

import psutil


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return psutil.cpu_count(logical=False) or 1


def memory_bytes() -> tuple[int, int]:
    """Total and free memory, within the container's limit if there is one."""
    memory = psutil.virtual_memory()
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # No cgroup, or "max".
        return memory.total, memory.available
    used = psutil.Process().memory_info().rss
    return min(memory.total, limit), min(memory.available, limit - used)


def return_freed_memory() -> None:
    """glibc keeps freed buffers for reuse. After loading a model that is 100 MB or more."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
