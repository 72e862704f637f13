"""Compressed caches, which keep one entry for every few tokens.

A block has a slot for every token, of which a layer that compresses `rate` tokens fills only one in
`rate`. So several such layers share one layer of the pool. Each stores its entry a different number
of slots before the last of the entry's tokens, and that number is its lane.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.cache.specs import FULL
from kvrelay.layers.layer import Forward, ModelPart
from kvrelay.layers.shape import shape_of
from kvrelay.layers.weights import FloatTensor
from kvrelay_kernels.ops import CacheLayer, Compress, CopyColumns, Op, RopeStore, StateLayer

MOST_LANES = 16  # The default block size, which the lanes in use must divide.


class _Lanes(ModelPart):
    """One layer of the pool, which up to `room` compressed layers share."""

    cache_spec = FULL

    def __init__(self, pieces: int, room: int) -> None:
        self.cache_multiples, self.room, self.used = (1, pieces), room, 0

    def take(self) -> int:
        self.used += 1
        self.block_multiple = min(n for n in range(self.used, self.room + 1) if not self.room % n)
        return self.used - 1


class Entries(ModelPart):
    """A layer's place for one vector for each `rate` tokens. It is cached as a value."""

    def __init__(self, lanes: _Lanes, rate: int, dims: int, key_dims: int, lead: int) -> None:
        self.parts, self.rate, self.dims, self.lead = [lanes], rate, dims, lead
        self.lane: int = lanes.take()
        self._key_dims = key_dims

    def place(self, forward: Forward) -> CacheLayer:
        shared = forward.places.kv[self.parts[0]]
        return shared._replace(rate=self.rate, lane=self.lane, lead=self.lead)

    def store(self, forward: Forward, x: torch.Tensor) -> Iterator[Op]:
        """Of each `rate` tokens, only the last one's row of x is stored."""
        yield from store_as_value(forward, self.place(forward), x, self._key_dims)


def store_as_value(
    forward: Forward, place: CacheLayer, x: torch.Tensor, key_dims: int
) -> Iterator[Op]:
    """Caches each row of x beside a key of zeros."""
    stored = forward.buffer("to store", key_dims + x.shape[1])
    yield CopyColumns(forward.batch, x, stored, 0, x.shape[1], key_dims)
    yield RopeStore(forward.batch, place, 0, stored, None)


class EntryPlaces:
    """Gives each compressed layer the next free lane among those of its kind and rate."""

    def __init__(self, config: Any) -> None:
        self._shape, self._open = shape_of(config), dict[tuple[str, int], _Lanes]()

    def take(self, kind: str, rate: int, dims: int, *, first_alone: bool = False) -> Entries:
        """If `first_alone`, the groups start at position 1. A group may then end on a block's first
        slot, before which there is no lane, so the layer shares none.
        """
        if rate < 1:
            raise ValueError(f"it has one {kind} for every {rate} tokens")
        pieces, lanes = dims // self._shape.value_dim, self._open.get((kind, rate))
        if first_alone:
            lanes = _Lanes(pieces, 1)
        elif not lanes or lanes.used == lanes.room:
            lanes = self._open[kind, rate] = _Lanes(pieces, math.gcd(rate, MOST_LANES))
        return Entries(lanes, rate, dims, pieces * self._shape.head_dim, (rate - 1) * first_alone)


class Compressor(ModelPart):
    """Makes the entries, as `Compress` describes. The one that is under way is recurrent state."""

    def __init__(
        self, bias: str, rate: int, dims: int, *, overlaps: bool = False, lead: int = 0
    ) -> None:
        self._dims, self.width, self._lead = dims, dims * (1 + overlaps), lead
        self._bias = FloatTensor(bias, (rate, self.width))
        self.weights, self.state_floats = [self._bias], 3 * self.width

    def op(self, forward: Forward, x: torch.Tensor, gates: torch.Tensor, out: torch.Tensor) -> Op:
        state = StateLayer(forward.places.states[self], self._dims)
        bias = forward.weights.tensors[self._bias]
        return Compress(forward.batch, state, x, gates, bias, out, self._lead)
