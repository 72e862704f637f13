"""Finds the GPUs, and refuses those that the kernels cannot run on."""

from typing import Any

import torch

from kvrelay_kernels.cuda.attention import MAX_HEAD_DIM
from kvrelay_kernels.cuda.language import INTERPRETED
from kvrelay_kernels.cuda.launch import Gpu
from kvrelay_kernels.errors import BackendUnavailableError
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.memory import HOST

LEAST_CAPABILITY = 80  # For BF16, and for asynchronous copies.


def describe(device: torch.device) -> Gpu:
    if device == HOST:
        return Gpu(90, 99 << 10, 2)
    about: Any = torch.cuda.get_device_properties(device)
    capability = 10 * about.major + about.minor
    return Gpu(capability, about.shared_memory_per_block_optin, about.multi_processor_count)


def suitable_devices(first: int, count: int, layout: KvLayout) -> list[torch.device]:
    if (dims := max(layout.dims)) > MAX_HEAD_DIM:
        raise BackendUnavailableError(
            f"the model's head_dim is {dims}, above {MAX_HEAD_DIM} on a GPU"
        )
    if INTERPRETED:
        return [HOST] * count
    if torch.version.cuda is None:
        raise BackendUnavailableError(
            f"--device cuda needs a CUDA build of torch, but this is {torch.__version__}"
        )
    if (present := torch.cuda.device_count()) < first + count:
        wanted = f"GPU {first}" if count == 1 else f"GPUs {first} to {first + count - 1}"
        raise BackendUnavailableError(
            f"--device and this host's ranks ask for {wanted}, but {present} are visible"
        )
    devices = [torch.device("cuda", index) for index in range(first, first + count)]
    capabilities = {describe(device).capability for device in devices}
    names = " and ".join(sorted(set(map(torch.cuda.get_device_name, devices))))
    if min(capabilities) < LEAST_CAPABILITY:
        raise BackendUnavailableError(
            f"{names}: compute capability {min(capabilities) / 10} lacks BF16, "
            f"and the kernels need {LEAST_CAPABILITY / 10} or newer"
        )
    if len(capabilities) > 1:
        raise BackendUnavailableError(f"one worker's GPUs must be of one generation, not {names}")
    return devices
