"""Chooses the kernel tier. For a CPU it imports no torch, so a bad choice fails at once."""

from __future__ import annotations

import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu import abi

if TYPE_CHECKING:
    import torch

    from kvrelay_kernels.kv_cache import KvCache
    from kvrelay_kernels.kv_layout import KvLayout
    from kvrelay_kernels.ops import Kernels

log = logging.getLogger(__name__)

REFERENCE, CUDA = "reference", "cuda"


class TierUnavailableError(ValueError):
    """The tier that was asked for cannot run here."""


def available_tiers() -> list[str]:
    """The tiers that run on this machine's CPU, best first."""
    return [*abi.runnable_tiers(abi.installed_library()), REFERENCE]


def choose_tier(device: str | None = None) -> str:
    """The tier that KVRELAY_KERNELS names, or else the best one for `--device`."""
    available, on_gpu = available_tiers(), device and device.startswith(CUDA)
    tier = os.environ.get("KVRELAY_KERNELS", "").strip().lower()
    tier = tier or (CUDA if on_gpu else available[0])
    if device and on_gpu != (tier == CUDA):
        raise TierUnavailableError(f"KVRELAY_KERNELS is {tier!r}, but --device is {device}")
    if tier == CUDA:
        if not importlib.util.find_spec("triton"):
            raise TierUnavailableError("the cuda kernels need Triton: install kvrelay[cuda]")
        from kvrelay_kernels.cuda.driver import check_driver

        check_driver()
        return tier
    if tier not in available:
        raise TierUnavailableError(
            f"KVRELAY_KERNELS is {tier!r}, but this machine runs only: {', '.join(available)}"
        )
    return tier


def devices_for(
    tier: str, first: int, count: int, layout: KvLayout, group: int
) -> list[torch.device]:
    """One for each rank. `group` is how many query heads share a KV head."""
    if tier == CUDA:
        from kvrelay_kernels.cuda.devices import suitable_devices

        return suitable_devices(first, count, layout, group)

    from kvrelay_kernels.memory import HOST

    return [HOST] * count


def cache_type(tier: str) -> type[KvCache]:
    if tier == CUDA:
        from kvrelay_kernels.cuda.kv import CudaKvCache

        return CudaKvCache

    from kvrelay_kernels.kv_cache import KvCache

    return KvCache


def open_kernels(tier: str, cores: Cores, device: torch.device | None = None) -> Kernels:
    if tier == CUDA:
        from kvrelay_kernels.cuda.backend import CudaKernels

        return CudaKernels(device)

    if tier != REFERENCE:
        from kvrelay_kernels.cpu.backend import CpuKernels

        return CpuKernels(tier, cores, abi.installed_library())

    from kvrelay_kernels.reference import ReferenceKernels

    log.warning(
        "USING THE REFERENCE KERNELS: they are SLOW, and their output can change with the batch.%s",
        "" if abi.installed_library() else " Install a C compiler, then reinstall kvrelay.",
    )
    return ReferenceKernels(cores.own)
