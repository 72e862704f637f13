"""Chooses the kernel backend. For a CPU it imports no torch, so a bad choice fails at once."""

from __future__ import annotations

import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu.library import installed_library, runnable_backends
from kvrelay_kernels.errors import BackendUnavailableError

if TYPE_CHECKING:
    import torch

    from kvrelay_kernels.kv_cache import KvCache
    from kvrelay_kernels.kv_layout import KvLayout
    from kvrelay_kernels.ops import Kernels

log = logging.getLogger(__name__)

REFERENCE, CUDA = "reference", "cuda"


def available_backends() -> list[str]:
    """The backends that run on this machine's CPU, best first."""
    return [*runnable_backends(installed_library()), REFERENCE]


def choose_backend(device: str | None = None) -> str:
    """The backend that KVRELAY_KERNELS names, or else the best one for `--device`."""
    available, on_gpu = available_backends(), device and device.startswith(CUDA)
    backend = os.environ.get("KVRELAY_KERNELS", "").strip().lower()
    backend = backend or (CUDA if on_gpu else available[0])
    if device and on_gpu != (backend == CUDA):
        raise BackendUnavailableError(f"KVRELAY_KERNELS is {backend!r}, but --device is {device}")
    if backend == CUDA:
        if not importlib.util.find_spec("triton"):
            raise BackendUnavailableError("the cuda kernels need Triton: install kvrelay[cuda]")
        from kvrelay_kernels.cuda.driver import check_driver

        check_driver()
        return backend
    if backend not in available:
        raise BackendUnavailableError(
            f"KVRELAY_KERNELS is {backend!r}, but this machine runs only: {', '.join(available)}"
        )
    return backend


def devices_for(backend: str, first: int, count: int, layout: KvLayout) -> list[torch.device]:
    """A device for each rank."""
    if backend == CUDA:
        from kvrelay_kernels.cuda.devices import suitable_devices

        return suitable_devices(first, count, layout)

    from kvrelay_kernels.memory import HOST

    return [HOST] * count


def cache_type(backend: str) -> type[KvCache]:
    if backend == CUDA:
        from kvrelay_kernels.cuda.kv import CudaKvCache

        return CudaKvCache

    from kvrelay_kernels.kv_cache import KvCache

    return KvCache


def open_kernels(backend: str, cores: Cores, device: torch.device | None = None) -> Kernels:
    if backend == CUDA:
        from kvrelay_kernels.cuda.backend import CudaKernels

        return CudaKernels(device)

    if backend != REFERENCE:
        from kvrelay_kernels.cpu.backend import CpuKernels

        return CpuKernels(backend, cores, installed_library())

    from kvrelay_kernels.reference.backend import ReferenceKernels

    log.warning(
        "USING THE REFERENCE KERNELS: they are SLOW, and their output can change with the batch.%s",
        "" if installed_library() else " Install a C compiler, then reinstall kvrelay.",
    )
    return ReferenceKernels(cores.own)
