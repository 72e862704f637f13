"""Memory that a child process on the same host can open."""

import mmap
import os
import tempfile
from typing import Any, NamedTuple

import torch


class MemoryHandle(NamedTuple):
    """A handle that can be sent as JSON. The child must also inherit the descriptors."""

    descriptors: list[int]
    cuda_handle: list[Any]


def shared_zeros(size: int, device: torch.device) -> tuple[torch.Tensor, MemoryHandle]:
    """Host pages are left untouched, so that they come from the child's NUMA node."""
    if device.type == "cuda":
        memory = torch.zeros(size, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)
        # torch.multiprocessing does the same, but only through pickle.
        parts = memory.untyped_storage()._share_cuda_()
        return memory, MemoryHandle([], [x.hex() if isinstance(x, bytes) else x for x in parts])
    if hasattr(os, "memfd_create"):  # A container's /dev/shm is too small.
        descriptor = os.memfd_create("kvrelay-pool")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    handle = MemoryHandle([descriptor], [])
    return open_shared(handle), handle


def open_shared(handle: MemoryHandle) -> torch.Tensor:
    if handle.descriptors:
        return torch.frombuffer(mmap.mmap(handle.descriptors[0], 0), dtype=torch.uint8)
    torch.cuda.init()
    parts = [bytes.fromhex(x) if isinstance(x, str) else x for x in handle.cuda_handle]
    storage = torch.UntypedStorage._new_shared_cuda(*parts)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
