"""Tells which ops are alike, such as the same op of each layer."""

from torch import Tensor

from kvrelay_kernels import ops
from kvrelay_kernels.low_rank import LowRankTable
from kvrelay_kernels.matrix import Matrix


def signature_of(op: ops.Compute) -> str:
    """Equal for ops that differ only in their data, and in their place in the cache."""
    operands = (_form_of(getattr(op, name)) for name in op.operands if name != "batch")
    return repr((op.name, op.batch.cache.layout, *operands))


def _form_of(operand: object) -> object:
    match operand:
        case Tensor():
            return tuple(operand.shape[1:])  # The first is mostly the most rows of a batch.
        case Matrix() | ops.Norm():
            return tuple(map(_form_of, vars(operand).values()))
        case ops.Routes():
            return operand.experts, operand.top_k
        case LowRankTable():
            return operand.inputs, operand.widths, operand.dtype
        case ops.CacheLayer():
            return operand._replace(group=0, index=0)
        case ops.StateLayer():
            return operand.per_share
        case tuple():
            return tuple(map(_form_of, operand))
    return operand
