"""What every layer says about itself, and what it has to work with while its ops are recorded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from kvrelay.cache.specs import CacheSpec
from kvrelay.distributed.collectives import Sharded
from kvrelay.distributed.rank import Rank
from kvrelay.layers.rope import Rope, Rotations
from kvrelay.layers.weights import Linear, LoadedWeights, NormWeights, WeightSpec
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import AddNormed, CacheLayer, Matmul, Op, SelectRows

T = TypeVar("T")


class UnsupportedLayerError(Exception):
    """The config asks for something that the kernels lack, so transformers' own code must run."""


class ModelPart:
    """What a part of a model needs: weights, buffers, and its place in the cache."""

    weights: Sequence[WeightSpec]
    floats_per_row: int
    """The size of its buffers, for each row of a step."""
    cache_spec: CacheSpec | None = None
    state_floats = 0
    """The size of its recurrent state, in each KV head's share."""


class Layer(ModelPart, ABC):
    """A mixer, such as attention, or a feed-forward."""

    rope: Rope | None = None

    @abstractmethod
    def ops(self, forward: "Forward", residual: "ResidualLayer") -> Iterator[Op]:
        """Reads `forward.hidden`, and adds its output to it."""


class ResidualLayer(NamedTuple):
    """A layer in its place: hidden += scale * output_norm(layer(input_norm(hidden)))."""

    layer: Layer
    input_norm: NormWeights | None
    output_norm: NormWeights | None
    scale: float


class CachePlaces(NamedTuple):
    """Where each layer's KV is, and the offset of each one's recurrent state."""

    kv: Mapping[ModelPart, CacheLayer]
    states: Mapping[ModelPart, int]
    last: ModelPart | None
    """The last layer that must see every row, or None if a later part of the model must."""


class Forward:
    """One rank's forward pass, while it is being recorded. Layers share its buffers by name."""

    def __init__(
        self,
        rank: Rank,
        weights: LoadedWeights,
        rotations: Rotations,
        places: CachePlaces,
        batch: Batch,
        outputs: Batch,
        width: int,
    ) -> None:
        """`outputs` holds those rows of `batch` whose logits are wanted."""
        self.rank, self.weights, self.rotations = rank, weights, rotations
        self.places = places
        self.batch = batch
        self._outputs, self._width = outputs, width
        self._shared: dict[Hashable, Any] = {}
        self.hidden = self.sharded("hidden", width)

    def another(self) -> "Forward":
        """A pass over the same rows, with a hidden state and buffers of its own."""
        parts = self.rank, self.weights, self.rotations, self.places
        return Forward(*parts, self.batch, self._outputs, self._width)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes a thing once for the current batch, and gives it to every layer that asks."""
        if (self.batch, key) not in self._shared:
            self._shared[self.batch, key] = make()
        found: T = self._shared[self.batch, key]
        return found

    def buffer(self, name: str, width: int, per_row: int = 1) -> torch.Tensor:
        shape, device = (per_row * self.batch.max_rows, width), self.batch.device
        return self.once((name, shape), lambda: resident_zeros(shape, torch.float32, device))

    def sharded(self, name: str, width: int | Callable[[Rank], range], per_row: int = 1) -> Sharded:
        """A buffer whose columns the ranks divide: evenly, or as a function of the rank says."""
        columns = tuple(
            r.share(width) if isinstance(width, int) else width(r) for r in self.rank.all()
        )
        return self.once(
            (name, columns, per_row),
            lambda: Sharded(self.batch, self.rank, columns, per_row=per_row),
        )

    def project(
        self, linear: Linear, residual: ResidualLayer, out: torch.Tensor, **options: Any
    ) -> Matmul:
        """Multiplies the layer's normed input by one of its matrices."""
        matrix, norm = self.weights.matrices[linear], self.weights.norm(residual.input_norm)
        return Matmul(self.batch, self.hidden.whole, matrix, out, norm, **options)

    def add_output(self, inner: Sharded, linear: Linear, residual: ResidualLayer) -> Iterator[Op]:
        """A layer's last projection, which is added to the hidden state."""
        yield from inner.gather
        yield from self.add_gathered(inner.whole, linear, residual)

    def add_gathered(
        self, inner: torch.Tensor, linear: Linear, residual: ResidualLayer
    ) -> Iterator[Op]:
        matrix, norm = self.weights.matrices[linear], self.weights.norm(residual.output_norm)
        out = self.sharded("unnormed", self._width) if norm else self.hidden
        yield Matmul(self.batch, inner, matrix, out.own, accumulate=not norm, scale=residual.scale)
        yield from out.gather
        if norm:
            yield AddNormed(self.batch, out.whole, norm, self.hidden.whole)

    def after_cache_write(
        self, layer: Layer, x: torch.Tensor, into: Callable[[], torch.Tensor]
    ) -> Generator[Op, None, torch.Tensor]:
        """Returns `x`, unless this is the last layer with a cache.

        After that one only the rows that need logits go on, so `batch`, `hidden` and what is
        returned are narrowed to those. `into` then gives the buffer for those rows of `x`.
        """
        if layer is not self.places.last:
            return x
        yield from self.narrow()
        yield SelectRows(self.batch, x, selected := into())
        return selected

    def narrow(self) -> Iterator[Op]:
        """Leaves only the rows that need logits in `batch` and `hidden`."""
        every, self.batch = self.hidden, self._outputs
        self.hidden = self.sharded("selected hidden", self._width)
        yield SelectRows(self.batch, every.whole, self.hidden.whole)
        if every.own is not every.whole:
            yield SelectRows(self.batch, every.own, self.hidden.own)
