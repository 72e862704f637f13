"""A pool's layout, to and from its protobuf form."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from kvrelay.cache.specs import CacheSpec
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.engine.settings import MAX_BLOCK_SIZE
from kvrelay.loader.source import DTYPE_NAMES, KV_DTYPES
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_proto.v1 import kv_pb2

MAX_BLOCK_BYTES = 2 << 30


def describe_layout(layout: KvLayout, groups: Sequence[kv_pb2.CacheGroup]) -> kv_pb2.KvLayout:
    return kv_pb2.KvLayout(
        layers=layout.layers,
        heads=layout.heads,
        head_dim=layout.head_dim,
        block_size=layout.block_size,
        dtype=DTYPE_NAMES[layout.dtype],
        by_token=layout.by_token,
        groups=groups,
        value_dim=0 if layout.value_dim == layout.head_dim else layout.value_dim,
    )


def convertible_layout(
    offer: kv_pb2.Offer, ours: KvLayout, groups: Sequence[kv_pb2.CacheGroup]
) -> KvLayout:
    """Returns the source's layout, if it has the same groups, layers, heads and dims as ours."""
    theirs, heads = offer.layout, [each.heads for each in offer.slices]
    if not all(heads) or sum(heads) != theirs.heads:
        raise TransferError(f"the source's slices have {heads[:64]} of {theirs.heads} heads")
    shape = (ours.layers, ours.heads, ours.head_dim)
    same_shape = (theirs.layers, theirs.heads, theirs.head_dim) == shape
    same_shape &= (theirs.value_dim or theirs.head_dim) == ours.value_dim
    same_shape &= list(theirs.groups) == list(groups)
    if same_shape and 0 < theirs.block_size <= MAX_BLOCK_SIZE and theirs.dtype in KV_DTYPES:
        with suppress(ValueError):  # A quantized dtype does not suit every head_dim.
            layout = replace(
                ours,
                block_size=theirs.block_size,
                dtype=KV_DTYPES[theirs.dtype],
                by_token=theirs.by_token,
            )
            if layout.block_bytes <= MAX_BLOCK_BYTES:
                return layout
    raise TransferError(f"cannot convert KV of {' '.join(str(theirs).split())} into {ours}")


def first_sent(spec: CacheSpec, positions: range, block_size: int) -> int:
    """The first position that a group sends: the start of the first block that is needed."""
    first = max(positions.start, spec.first_needed(positions.stop))
    return first - first % block_size
