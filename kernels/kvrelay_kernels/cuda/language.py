"""Helpers for writing kernels, and the places where Triton's interpreter differs from a GPU."""

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
HOPPER = tl.constexpr(90)  # From this capability on, there is TMA, and kernels can overlap.


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit` without specializing on ints, so that no request waits for a recompile."""
    ints = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=ints)


@kernel
def count_rows(counts: Pointer) -> Block:
    """Waits for the previous kernel, which one that takes `counts` overlaps. Call it first."""
    if not INTERPRETED:  # noqa: SIM102 (the interpreter has no target)
        if tl.target_info.cuda_capability_geq(HOPPER // 10):
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
    return tl.load(counts)


@kernel
def activate(x: Block, ACTIVATION: tl.constexpr) -> Block:
    if ACTIVATION == "SILU":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "GELU":
        x /= 1 + tl.exp(-x * (1.5957691216 + 0.0713548163 * x * x))
    elif ACTIVATION == "EXACT_GELU":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif ACTIVATION == "QUICK_GELU":
        x /= 1 + tl.exp(-1.702 * x)
    elif ACTIVATION == "SIGMOID":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "SQUARED_RELU":
        x = tl.where(x < 0, 0.0, x * x)
    return x


@kernel
def softplus(x: Block) -> Block:
    """Dividing by what 1 + small was rounded to keeps the digits of a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)


@kernel
def token_of(tokens: Pointer, sampled: Pointer, row: Block) -> Block:
    """Token ~i stands for the i-th sample of the step before."""
    token = tl.load(tokens + row)
    return tl.load(sampled - 1 - token, token < 0, token).to(tl.int64)


@kernel
def capped(x: Block, CAP: tl.constexpr) -> Block:
    """CAP * tanh(x / CAP), or x itself if CAP is 0."""
    if CAP > 0:
        x = CAP - 2 * CAP / (1 + tl.exp(x * (2 / CAP)))
    return x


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
    if INTERPRETED:  # NumPy's order of summation depends on the shape, which float32 would show.
        product = tl.dot(
            widen(left).to(tl.float64), widen(right).to(tl.float64), out_dtype=tl.float64
        )
        sums += product.to(tl.float32)
    else:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums
