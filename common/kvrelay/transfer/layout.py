"""A pool's layout, to and from its protobuf form."""

from kvrelay.engine.settings import MAX_BLOCK_SIZE
from kvrelay.engine.weights import DTYPE_NAMES, DTYPES
from kvrelay.transfer.errors import TransferError
from kvrelay_kernels.kv_cache import KvLayout
from kvrelay_proto.v1 import kv_pb2

MAX_BLOCK_BYTES = 2 << 30


def describe_layout(layout: KvLayout) -> kv_pb2.KvLayout:
    return kv_pb2.KvLayout(
        layers=layout.layers,
        heads=layout.heads,
        head_dim=layout.head_dim,
        block_size=layout.block_size,
        dtype=DTYPE_NAMES[layout.dtype],
    )


def convertible_layout(theirs: kv_pb2.KvLayout, ours: KvLayout) -> KvLayout:
    """Their layout, if it differs from ours in no more than block size and dtype."""
    shape = (ours.layers, ours.heads, ours.head_dim)
    same_shape = (theirs.layers, theirs.heads, theirs.head_dim) == shape
    if same_shape and 0 < theirs.block_size <= MAX_BLOCK_SIZE and theirs.dtype in DTYPES:
        layout = KvLayout(*shape, theirs.block_size, DTYPES[theirs.dtype])
        if layout.block_bytes <= MAX_BLOCK_BYTES:
            return layout
    raise TransferError(f"cannot convert KV of {' '.join(str(theirs).split())} into {ours}")
