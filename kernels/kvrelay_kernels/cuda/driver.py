"""Asks NVIDIA's driver whether it can run this build of torch, before torch or UCX tries to."""

import ctypes

import torch
import triton

from kvrelay_kernels.errors import BackendUnavailableError

_FIRST_DRIVER = {12: 525, 13: 580}  # For each major version of CUDA.


def check_driver() -> None:
    """A driver runs any build for its own major version of CUDA, or for an earlier one."""
    if triton.knobs.runtime.interpret or (built_for := torch.version.cuda) is None:
        return  # No driver is used. `suitable_devices` refuses a build for CPUs.
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BackendUnavailableError(
            "--device cuda needs NVIDIA's driver, but libcuda.so.1 was not found: install the "
            "driver, give the container a GPU, or add the library's folder to LD_LIBRARY_PATH"
        ) from error
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    major, minor, needed = version.value // 1000, version.value % 1000 // 10, _major(built_for)
    if 0 < major < needed:
        first = f"{_FIRST_DRIVER[needed]} or newer" if needed in _FIRST_DRIVER else "a newer one"
        raise BackendUnavailableError(
            f"NVIDIA's driver supports CUDA {major}.{minor}, but torch was built for CUDA "
            f"{built_for}: upgrade the driver to {first}, or install a torch for CUDA {major}"
        )
    if status := driver.cuInit(0):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.pointer(text))
        reason = (text.value or b"unknown error").decode()
        raise BackendUnavailableError(
            f"NVIDIA's driver did not start ({reason}, CUDA error {status}): see that nvidia-smi "
            "shows a GPU here, and that CUDA_VISIBLE_DEVICES allows it"
        )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
