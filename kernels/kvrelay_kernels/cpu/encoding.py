"""Fills the C library's structs from Python objects, matching their fields by name."""

from typing import Any

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import FLOAT_DTYPES, require
from kvrelay_kernels.cpu import quantized_kv
from kvrelay_kernels.cpu.library import ffi, pointer
from kvrelay_kernels.cpu.packing import PANEL, packed_shape
from kvrelay_kernels.low_rank import LowRankTable
from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.quantized import WeightQuant

DTYPES = (*FLOAT_DTYPES, *WeightQuant)  # As in csrc/api.h.


def encode(op: ops.Compute) -> Any:
    """The struct holds only addresses, so the op must outlive it."""
    require(op.batch.cache.memory.is_cpu, "the CPU kernels need host memory")
    kind = ffi().typeof(f"struct {op.name} *")
    return ffi().new(kind, _initializer(kind.item, op, op.batch))


def _initializer(kind: Any, value: Any, batch: Batch) -> Any:
    if kind.kind == "struct":
        fields = _computed_fields(kind, value, batch)
        for name, field in kind.fields if value else ():
            if name not in fields:
                fields[name] = _initializer(field.type, getattr(value, name), batch)
        return fields
    if kind.kind == "array":
        return [_initializer(kind.item, each, batch) for each in value or ()]
    if kind.kind == "pointer":
        return ffi().NULL if value is None else pointer(value)
    return value


def _computed_fields(kind: Any, value: object, batch: Batch) -> dict[str, Any]:
    """Those of a struct's fields that are not simply an attribute of the value."""
    match value:
        case ops.Compute():
            return dict(value.sizes)
        case None if kind.cname == "struct routes":
            return {"experts": 1, "top_k": 1}
        case Batch():
            return {"rows": pointer(value.count)}
        case Matrix():
            ours = value.data.shape == packed_shape(value)
            require(ours, "the matrix was not packed by these kernels")
            return {
                "dtype": DTYPES.index(value.dtype),
                "panels": value.columns(PANEL) // PANEL,
                "runs": value.run and -(-value.inputs // value.run),
            }
        case LowRankTable():
            return {"dtype": DTYPES.index(value.dtype)}
        case ops.CacheLayer(group, index, heads):
            layout, tables = batch.cache.layout, batch.tables
            require(not layout.by_token, "the CPU kernels cannot read KV that lies by token")
            sizes = "block_bytes", "block_size", "slots", "head_dim", "value_dim"
            return {name: getattr(layout, name) for name in sizes} | {
                "data": pointer(batch.cache.memory[0].view(layout.layers, -1)[index]),
                "dtype": DTYPES.index(layout.floats),
                "heads": layout.heads * heads,
                "layer_bytes": layout.block_bytes // layout.layers,
                "tables": pointer(tables.blocks[group * tables.width :]),
                "table_stride": tables.groups * tables.width,
                "codes": [quantized_kv.describe(code) for code in layout.codes],
            }
        case ops.StateLayer():
            layout, tables = batch.cache.layout, batch.tables
            return {
                "data": pointer(batch.cache.memory),
                "layers": layout.layers,
                "heads": layout.heads,
                "piece_floats": layout.layer_floats,
                "tables": pointer(tables.blocks[(tables.groups - 1) * tables.width :]),
                "table_stride": tables.groups * tables.width,
                "state_blocks": tables.state_blocks,
            }
    return {}
