"""Turns an op into the C library's structure for it, which holds only addresses."""

import ctypes
from typing import assert_never

import torch

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import FLOAT_DTYPES, require
from kvrelay_kernels.cpu import abi, compact
from kvrelay_kernels.cpu.packing import PANEL, packed_shape
from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.quantized import Coding

DTYPES = (*FLOAT_DTYPES, *Coding)  # As in csrc/api.h.


def encode(op: ops.Compute) -> ctypes.Structure:
    require(op.batch.cache.memory.is_cpu, "the CPU kernels need host memory")
    batch = _batch(op.batch)
    match op:
        case ops.Embed():
            table, rows = _matrix(op.table), _addresses(op.out, op.positions)
            return abi.Embed(batch, table, *rows, op.first_token, op.scale)
        case ops.SelectRows():
            return abi.SelectRows(batch, *_addresses(op.x, op.out), op.x.shape[1])
        case ops.Matmul():
            parts = _matrix(op.weights), _norm(op.norm), _routes(op.routes)
            ending = op.trips_per_input, op.accumulate, op.activation, op.cap
            return abi.Matmul(batch, *parts, *_addresses(op.x, op.out), *ending)
        case ops.AddNormed():
            return abi.AddNormed(batch, _norm(op.norm), *_addresses(op.x, op.out), op.x.shape[1])
        case ops.Route():
            return abi.Route(batch, _routes(op.routes), op.scores.data_ptr(), op.among_picks)
        case ops.Combine():
            return abi.Combine(batch, _routes(op.routes), *_addresses(op.x, op.out), op.x.shape[1])
        case ops.RopeStore():
            rows, norms = _addresses(op.qkv, op.rotations), tuple(map(_norm, op.norms or ()))
            rotation_rows = op.batch.rotation_rows.ctypes.data
            return abi.RopeStore(batch, _kv(op), *rows, op.query_heads, norms, rotation_rows)
        case ops.Attend():
            rows = _addresses(op.qkv, op.out)
            return abi.Attend(batch, _kv(op), *rows, op.query_heads, op.window, op.scale, op.cap)
        case _:
            assert_never(op)


def _addresses(*tensors: torch.Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _norm(norm: ops.Norm | None) -> abi.Norm:
    return abi.Norm(*_addresses(norm.weight, norm.bias), norm.epsilon) if norm else abi.Norm()


def _routes(routes: ops.Routes | None) -> abi.Routes:
    if routes is None:
        return abi.Routes(experts=1, picks=1)
    arrays = _addresses(routes.chosen, routes.order, routes.starts, routes.weights)
    return abi.Routes(*arrays, routes.experts, routes.picks)


def _matrix(matrix: Matrix) -> abi.Matrix:
    require(matrix.data.shape == packed_shape(matrix), "the matrix was not packed by these kernels")
    return abi.Matrix(
        *_addresses(matrix.data, matrix.bias, matrix.order),
        dtype=DTYPES.index(matrix.dtype),
        experts=matrix.experts,
        panels=matrix.columns(PANEL) // PANEL,
        depth=matrix.inputs,
        outputs=matrix.outputs,
        gated=matrix.gated,
        run=matrix.run,
        runs=matrix.run and -(-matrix.inputs // matrix.run),
        has_zeros=matrix.has_zeros,
    )


def _batch(batch: Batch) -> abi.Batch:
    arrays = batch.count, batch.tokens, batch.positions, batch.table_starts, batch.blocks
    addresses = [array.ctypes.data for array in (*arrays, batch.sources)]
    return abi.Batch(*addresses, batch.max_rows, batch.max_context)


def _kv(op: ops.RopeStore | ops.Attend) -> abi.KvLayer:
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
