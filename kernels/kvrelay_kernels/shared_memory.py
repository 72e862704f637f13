"""Memory that a child process on the same host can open."""

import mmap
import os
import tempfile
from typing import Any, NamedTuple

import torch


class Ticket(NamedTuple):
    """It survives JSON. The child must also inherit the descriptors."""

    descriptors: list[int]
    cuda_handle: list[Any]


def shared_zeros(size: int, device: torch.device) -> tuple[torch.Tensor, Ticket]:
    if device.type == "cuda":
        memory = torch.zeros(size, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)
        # torch.multiprocessing does the same, but only through pickle.
        handle = memory.untyped_storage()._share_cuda_()
        return memory, Ticket([], [x.hex() if isinstance(x, bytes) else x for x in handle])
    if hasattr(os, "memfd_create"):  # A container's /dev/shm is too small.
        descriptor = os.memfd_create("kvrelay-pool")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    ticket = Ticket([descriptor], [])
    return open_shared(ticket).zero_(), ticket


def open_shared(ticket: Ticket) -> torch.Tensor:
    if ticket.descriptors:
        return torch.frombuffer(mmap.mmap(ticket.descriptors[0], 0), dtype=torch.uint8)
    torch.cuda.init()
    handle = [bytes.fromhex(x) if isinstance(x, str) else x for x in ticket.cuda_handle]
    storage = torch.UntypedStorage._new_shared_cuda(*handle)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
