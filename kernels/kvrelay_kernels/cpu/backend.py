"""Packs weights for the C library, and turns recorded ops into its structures."""

import ctypes
import itertools
import weakref
from array import array
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import torch
from torch.nn import functional

from kvrelay_kernels import int8, ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import FLOAT_DTYPES, pair_of, require
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu import abi, compact
from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.memory import HOST, Arena

NUMERICS_VERSION = 2
GROUP, PANEL = 16, 64  # As in csrc/tile.h.
DTYPES = (*FLOAT_DTYPES, torch.int8)  # As in csrc/api.h.
ARENA_BYTES = 64 << 20


class CpuKernels:
    numerics = f"cpu-{NUMERICS_VERSION}"
    device = HOST

    def __init__(self, tier: str, cores: Cores, library: ctypes.CDLL | None) -> None:
        if library is None or tier not in abi.runnable_tiers(library):
            raise ValueError(f"the {tier} kernels cannot run on this machine")
        require(0 < cores.own <= cores.most, f"cannot run {cores.own} to {cores.most} threads")
        self.tier = tier
        self._library = library
        sharing = abi.Sharing(own_threads=cores.own, most_threads=cores.most)
        if cores.seat:
            sharing.board, sharing.seat = cores.seat.board_address, cores.seat.number
        self._runtime = library.kvk_open(tier.encode(), sharing)
        if not self._runtime:
            raise MemoryError(f"cannot start {cores.most} kernel threads")
        # At exit another thread may still be inside a step.
        weakref.finalize(self, _close, library, self._runtime, cores).atexit = False
        self._arena: Arena | None = None

    def pack(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        dtype: torch.dtype | None = None,
    ) -> ops.Matrix:
        inputs, outputs = ops.matrix_shape(weight, bias, gated)
        dtype = dtype or weight.dtype
        steps = _in_steps(_in_panels(weight, gated), dtype)
        groups = steps.unflatten(0, (-1, PANEL // GROUP, GROUP)).permute(1, 0, 3, 2)
        if self._arena is None or self._arena.bytes_left < groups.nbytes:
            self._arena = Arena(max(ARENA_BYTES, groups.nbytes))
        data = self._arena.take(groups.shape, groups.dtype).copy_(groups).view(dtype)
        if bias is not None:
            bias = _in_panels(bias[:, None], gated).to(torch.float32, copy=True).flatten()
        return ops.Matrix(data, bias, inputs, outputs, gated)

    def record(self, recorded: Sequence[ops.Op], /) -> Callable[[], None]:
        segments: list[Callable[[], None]] = []
        for exchanges, run in itertools.groupby(recorded, lambda op: isinstance(op, ops.Exchange)):
            together: list[Any] = list(run)
            segments += together if exchanges else [_Segment(self, together)]

        def step() -> None:
            for segment in segments:
                segment()

        return step

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Pick | None]:
        ops.check_draws(logits, HOST, draws)
        vocabulary = logits.shape[1]
        encoded = (abi.Draw * len(draws))()
        buffers = []  # Holds what `encoded` points at until the call is over.
        for draw, target in zip(draws, encoded, strict=True):
            target.logits = logits.data_ptr() + 4 * draw.row * vocabulary
            buffers.append(_encode_draw(draw, target))
        self._call("kvk_sample", encoded, len(draws), vocabulary)
        return [_decode_pick(draw) for draw in encoded]

    def rest(self) -> None:
        self._library.kvk_rest(self._runtime)

    def progress(self) -> int:
        return int(self._library.kvk_progress(self._runtime))

    def threads(self) -> int:
        return int(self._library.kvk_threads(self._runtime))

    def probe_multiply_add(self, rounds: int, integers: bool = False) -> float:
        """Keeps one core's multiply-add units full; returns the operations done."""
        return float(self._library.kvk_probe_multiply_add(self._runtime, rounds, integers))

    def probe_read(self, data: torch.Tensor, streams: int) -> float:
        """Reads `data` once on one core; returns the bytes read."""
        require(data.is_cpu and data.is_contiguous() and streams > 0, "cannot read that")
        read = self._library.kvk_probe_read
        return float(read(self._runtime, data.data_ptr(), data.nbytes, streams))

    def _call(self, function: str, *arguments: object) -> None:
        if getattr(self._library, function)(self._runtime, *arguments):
            raise MemoryError("no memory left for the kernels' scratch space")


class _Segment:
    """Runs its ops in one native call, so that the GIL changes hands once."""

    def __init__(self, kernels: CpuKernels, recorded: Sequence[ops.Compute]) -> None:
        self._kernels = kernels
        self._owners = [(op, _encode(op)) for op in recorded]  # C holds only their addresses.
        self._ops = (abi.Op * len(recorded))()
        for target, (_, arguments) in zip(self._ops, self._owners, strict=True):
            target.kind = abi.OP_KINDS.index(type(arguments))
            target.arguments = ctypes.addressof(arguments)

    def __call__(self) -> None:
        self._kernels._call("kvk_run", self._ops, len(self._ops))


def _close(library: ctypes.CDLL, runtime: int, cores: Cores) -> None:
    """Holds `cores` until now, since the threads read its board."""
    library.kvk_close(runtime)


def _in_panels(rows: torch.Tensor, gated: bool) -> torch.Tensor:
    """Pads to whole panels. A gated panel is half gate rows and half the rows that they gate."""
    parts = rows.unflatten(0, (2 if gated else 1, -1))
    share = PANEL // len(parts)
    if missing := -parts.shape[1] % share:
        parts = functional.pad(parts, (0, 0, 0, missing))
    return torch.unflatten(parts, 1, (-1, share)).transpose(0, 1).flatten(0, 2)


def _in_steps(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each row as the steps that csrc/api.h describes. A step is one integer, quick to move."""
    if dtype == torch.int8:
        values, scales = int8.quantize(rows)
        runs = [values.view(torch.int16), scales.view(torch.int16)[..., None]]
        return torch.cat(runs, dim=-1).flatten(1)
    rows = rows.to(dtype).contiguous()
    if rows.shape[1] % pair_of(dtype):
        rows = functional.pad(rows, (0, 1))
    return rows.view(torch.int16 if dtype == torch.float16 else torch.int32)


def _step_count(dtype: torch.dtype, inputs: int) -> int:
    if dtype == torch.int8:
        return -(-inputs // int8.RUN) * (int8.RUN // 2 + 1)
    return -(-inputs // pair_of(dtype))


def _encode(op: ops.Compute) -> ctypes.Structure:
    require(op.batch.cache.memory.is_cpu, "the CPU kernels need host memory")
    batch = _encode_batch(op.batch)
    match op:
        case ops.Embed():
            table, out = _encode_matrix(op.table), op.out.data_ptr()
            return abi.Embed(batch, table, out, op.first_token, op.table.outputs)
        case ops.SelectRows():
            return abi.SelectRows(batch, op.x.data_ptr(), op.out.data_ptr(), op.x.shape[1])
        case ops.Matmul():
            plain = abi.Epilogue.ADD if op.accumulate else abi.Epilogue.STORE
            return abi.Matmul(
                batch,
                _encode_matrix(op.weights),
                x=op.x.data_ptr(),
                norm=op.norm.weight.data_ptr() if op.norm else None,
                bias=None if op.weights.bias is None else op.weights.bias.data_ptr(),
                out=op.out.data_ptr(),
                out_width=op.weights.outputs,
                epilogue=abi.Epilogue.SWIGLU if op.weights.gated else plain,
                epsilon=op.norm.epsilon if op.norm else 0,
            )
        case ops.RopeStore():
            rotations = op.rotations.data_ptr()
            return abi.RopeStore(
                batch, _encode_kv(op), op.qkv.data_ptr(), rotations, op.query_heads
            )
        case ops.Attend():
            qkv, out = op.qkv.data_ptr(), op.out.data_ptr()
            return abi.Attend(batch, _encode_kv(op), qkv, out, op.query_heads, op.scale)
        case _:
            assert_never(op)


def _encode_batch(batch: Batch) -> abi.Batch:
    arrays = batch.count, batch.tokens, batch.positions, batch.table_starts, batch.blocks
    addresses = [array.ctypes.data for array in (*arrays, batch.sources)]
    return abi.Batch(*addresses, batch.max_rows, batch.max_context)


def _encode_matrix(matrix: ops.Matrix) -> abi.Matrix:
    data, dtype = matrix.data, matrix.data.dtype
    pair = 2 if dtype == torch.int8 else pair_of(dtype)
    panels = -(-matrix.outputs * (2 if matrix.gated else 1) // PANEL)
    packed_shape = (PANEL // GROUP, panels, _step_count(dtype, matrix.inputs), GROUP * pair)
    require(data.shape == packed_shape, "the matrix was not packed by the CPU kernels")
    return abi.Matrix(data.data_ptr(), DTYPES.index(dtype), panels * PANEL, matrix.inputs)


def _encode_kv(op: ops.RopeStore | ops.Attend) -> abi.KvLayer:
    cache, layout = op.batch.cache, op.batch.cache.layout
    require(not layout.by_token, "the CPU kernels cannot read KV that lies by token")
    return abi.KvLayer(
        cache.memory.data_ptr() + op.layer * layout.block_bytes // layout.layers,
        DTYPES.index(layout.floats),
        layout.block_bytes,
        layout.block_size,
        layout.slots,
        layout.heads,
        layout.head_dim,
        tuple(ctypes.pointer(compact.describe(code)) for code in layout.codes),
    )


def _encode_draw(draw: Draw, target: abi.Draw) -> object:
    """Fills `target`, and returns the buffers that it now points at."""
    penalized, shifted = array("i", draw.penalized), array("i", draw.shifts)
    shifts = array("f", draw.shifts.values())
    target.penalized, target.penalized_count = penalized.buffer_info()
    target.shifted, target.shifted_count = shifted.buffer_info()
    target.shifts = shifts.buffer_info()[0]
    allowed = array("B", draw.allowed or ())
    given = array("i", () if draw.given is None else [draw.given])
    target.allowed, target.given = (a.buffer_info()[0] if a else None for a in (allowed, given))
    target.uniform, target.temperature = draw.uniform, draw.temperature
    target.top_k, target.top_p, target.min_p = draw.top_k, draw.top_p, draw.min_p
    target.repetition_penalty = draw.repetition_penalty
    target.top_count = -1 if draw.top_logprobs is None else draw.top_logprobs
    if draw.top_logprobs:
        target.top_tokens = (ctypes.c_int32 * draw.top_logprobs)()
        target.top_logprobs = (ctypes.c_float * draw.top_logprobs)()
    return penalized, shifted, shifts, allowed, given


def _decode_pick(draw: abi.Draw) -> Pick | None:
    if draw.token < 0:
        return None
    if draw.top_count < 0:
        return Pick(draw.token)
    top = tuple((draw.top_tokens[i], draw.top_logprobs[i]) for i in range(draw.top_count))
    return Pick(draw.token, draw.logprob, top, draw.rank)
