"""Cache groups and capacities, to and from their protobuf form."""

import functools
from collections.abc import Sequence

from kvrelay.cache.specs import FULL, CacheSpec, Capacity
from kvrelay_proto.v1.kv_pb2 import CacheGroup
from kvrelay_proto.v1.worker_pb2 import WorkerInfo


def describe_groups(specs: Sequence[CacheSpec], state_floats: int = 0) -> list[CacheGroup]:
    """One group of full attention is described as none, as by a worker that knows no groups."""
    groups = [CacheGroup(window=spec.window, takes_turns=specs.count(spec) > 1) for spec in specs]
    if state_floats:
        return [*groups, CacheGroup(state_floats=state_floats)]
    return [] if list(specs) == [FULL] else groups


def describe_capacity(capacity: Capacity, state_floats: int) -> WorkerInfo:
    """The fields that `capacity_of` reads."""
    return WorkerInfo(
        max_context=capacity.max_context,
        max_sequences=capacity.max_sequences,
        block_size=capacity.block_size,
        kv_blocks_total=capacity.blocks,
        cache_groups=describe_groups(capacity.groups, state_floats),
        state_blocks=capacity.state_blocks,
        chunk_tokens=capacity.chunk_tokens,
    )


def capacity_of(info: WorkerInfo) -> Capacity:
    sizes = info.kv_blocks_total, info.block_size, info.max_context, info.max_sequences
    windows = tuple(each.window for each in info.cache_groups if not each.state_floats)
    return _capacity(
        (*sizes, info.chunk_tokens), windows if info.cache_groups else (0,), info.state_blocks
    )


@functools.lru_cache(1024)
def _capacity(
    sizes: tuple[int, int, int, int, int], windows: tuple[int, ...], state_blocks: int
) -> Capacity:
    return Capacity(*sizes, tuple(map(CacheSpec, windows)), state_blocks)
