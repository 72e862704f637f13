"""What every kernel is written with, and where the interpreter differs from a GPU."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_ONE_AT_A_TIME = threading.Lock()  # The interpreter keeps its state in globals.


def kernel(function: Callable[..., Any]) -> Any:
    """No value of an `int` argument is special, or a request could wait for the compiler."""
    ints = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=ints)


def launch(
    function: Any, grid: tuple[int, ...], /, *arguments: object, **constants: object
) -> None:
    """Only what the source fuses is fused, so that one expression has the same bits anywhere."""
    with contextlib.ExitStack() as held:
        if INTERPRETED:
            held.enter_context(_ONE_AT_A_TIME)
            held.enter_context(np.errstate(all="ignore"))
        function[grid](*arguments, **constants, enable_fp_fusion=False)


def sendable(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """In memory that the device can copy from while the host goes on."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    return sendable(array, device).to(device, non_blocking=True)


def on_stream(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@kernel
def widen(x: Block) -> Block:
    if INTERPRETED and x.dtype == tl.bfloat16:  # NumPy has no BF16.
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@kernel
def narrow(x: Block, DTYPE: tl.constexpr) -> Block:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter would truncate.
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return x.to(DTYPE)


@kernel
def dot(left: Block, right: Block, sums: Block) -> Block:
    if INTERPRETED:
        left, right = widen(left), widen(right)
    return tl.dot(left, right, sums, input_precision="ieee")
