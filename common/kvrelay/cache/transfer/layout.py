"""A pool's layout and its ranks' shares, to and from their protobuf form."""

from collections.abc import Sequence
from contextlib import suppress

from kvrelay.cache.shares import Run, Share
from kvrelay.cache.specs import CacheSpec
from kvrelay.cache.transfer.pull import TransferError
from kvrelay.engine.settings import MAX_BLOCK_SIZE, MAX_RANKS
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


def layout_from(given: kv_pb2.KvLayout) -> KvLayout:
    sizes = given.layers, given.heads, given.head_dim, given.block_size
    return KvLayout(*sizes, KV_DTYPES[given.dtype], given.by_token, given.value_dim)


def convertible_layout(
    theirs: kv_pb2.KvLayout, ours: KvLayout, groups: Sequence[kv_pb2.CacheGroup]
) -> KvLayout:
    """Returns the source's layout, if it has the same groups, layers, heads and dims as ours."""
    shape = (ours.layers, ours.heads, ours.head_dim)
    same_shape = (theirs.layers, theirs.heads, theirs.head_dim) == shape
    same_shape &= (theirs.value_dim or theirs.head_dim) == ours.value_dim
    same_shape &= list(theirs.groups) == list(groups)
    if same_shape and 0 < theirs.block_size <= MAX_BLOCK_SIZE and theirs.dtype in KV_DTYPES:
        with suppress(ValueError):  # A quantized dtype does not suit every head_dim.
            layout = layout_from(theirs)
            if layout.block_bytes <= MAX_BLOCK_BYTES:
                return layout
    raise TransferError(f"cannot convert KV of {_one_line(theirs)} into {ours}")


def describe_span(span: range) -> kv_pb2.Span:
    return kv_pb2.Span(start=span.start, end=span.stop)


def span_from(given: kv_pb2.Span) -> range:
    return range(given.start, given.end)


def describe_share(share: Share) -> kv_pb2.Share:
    heads, floats = map(describe_span, (share.heads, share.floats))
    described = kv_pb2.Share(heads=heads, depth=share.depth, floats=floats)
    for group, runs in enumerate(share.runs):
        for layers, at, slots, period in runs:
            spans = {"layers": describe_span(layers), "slots": describe_span(slots)}
            described.runs.add(group=group, at=at, period=period, **spans)
    return described


def share_from(given: kv_pb2.Share, whole: Share) -> Share:
    """Raises TransferError unless it is a part of `whole`."""
    runs = [list[Run]() for _ in whole.runs]
    heads, floats = span_from(given.heads), span_from(given.floats)
    fits = 0 < given.depth <= whole.depth and heads.start < heads.stop <= whole.heads.stop
    fits &= floats.start <= floats.stop <= whole.floats.stop
    fits &= len(given.runs) <= len(runs) * given.depth
    for each in given.runs if fits else ():
        layers, slots = span_from(each.layers), span_from(each.slots)
        fits &= layers.start < layers.stop <= whole.depth and each.group < len(runs)
        fits &= slots.start < slots.stop <= each.period <= MAX_BLOCK_SIZE
        if not (fits := fits and each.at + len(layers) <= given.depth):
            break
        runs[each.group].append(Run(layers, each.at, slots, each.period))
    if not fits:
        raise TransferError(f"a rank's share is no part of the pool: {_one_line(given)[:200]}")
    return Share(heads, given.depth, tuple(map(tuple, runs)), floats)


def shares_from(given: Sequence[kv_pb2.Share], whole: Share) -> tuple[Share, ...]:
    if len(given) > MAX_RANKS:
        raise TransferError(f"the other worker has {len(given)} ranks, above {MAX_RANKS}")
    return tuple(share_from(each, whole) for each in given)


def complete_slices(offer: kv_pb2.Offer, whole: Share) -> None:
    """Gives each slice its own share and agent, where the offer only implies them."""
    first = 0
    for each in offer.slices:
        if not each.HasField("share"):
            own = whole._replace(heads=range(first, first + each.heads))
            each.share.CopyFrom(describe_share(own))
        if offer.HasField("ucx"):
            each.ucx.CopyFrom(offer.ucx)
        first += each.heads


def _one_line(message: object) -> str:
    return " ".join(str(message).split())


def first_sent(spec: CacheSpec, positions: range, block_size: int) -> int:
    """The first position that a group sends: the start of the first block that is needed."""
    first = max(positions.start, spec.first_needed(positions.stop))
    return first - first % block_size
