"""Chooses the kernel tier. Imports no torch until one is opened, so a bad choice fails at once."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu import abi

if TYPE_CHECKING:
    from kvrelay_kernels.ops import Kernels

log = logging.getLogger(__name__)

REFERENCE = "reference"


class TierUnavailableError(ValueError):
    """The tier that was asked for cannot run here."""


def available_tiers() -> list[str]:
    """The tiers that run on this machine, best first."""
    return [*abi.runnable_tiers(abi.installed_library()), REFERENCE]


def choose_tier() -> str:
    """The tier that KVRELAY_KERNELS names, or else the best one."""
    available = available_tiers()
    tier = os.environ.get("KVRELAY_KERNELS", "").strip().lower() or available[0]
    if tier not in available:
        raise TierUnavailableError(
            f"KVRELAY_KERNELS is {tier!r}, but this machine runs only: {', '.join(available)}"
        )
    return tier


def open_kernels(tier: str, cores: Cores) -> Kernels:
    if tier != REFERENCE:
        from kvrelay_kernels.cpu.backend import CpuKernels

        return CpuKernels(tier, cores, abi.installed_library())

    from kvrelay_kernels.reference import ReferenceKernels

    log.warning(
        "USING THE REFERENCE KERNELS: they are SLOW, and their output can change with the batch.%s",
        "" if abi.installed_library() else " Install a C compiler, then reinstall kvrelay.",
    )
    return ReferenceKernels(cores.own)
